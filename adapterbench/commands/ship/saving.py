"""Saves a form with every file that it needs, and records what the written folder must give."""

import json
import pickle
import re
import shutil
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.constants import HF_HUB_CACHE

from adapterbench.answers.marking import Marking
from adapterbench.answers.questions import Generated, row_ids
from adapterbench.commands.ship.analysis import divergence_in
from adapterbench.commands.ship.events import Draft, Saved
from adapterbench.commands.ship.recipe import recipe_for
from adapterbench.engines.transformers.arms.precisions import bitsandbytes_bits, in_dtype
from adapterbench.engines.transformers.arms.sharing import shared_copy
from adapterbench.engines.transformers.passes.answers import questions_of, score_on
from adapterbench.engines.transformers.passes.bench import Bench, set_up
from adapterbench.engines.transformers.passes.gaps import Gap
from adapterbench.engines.transformers.passes.untimed import untimed
from adapterbench.engines.transformers.tasks.answering import AnsweringInText
from adapterbench.engines.transformers.tasks.interface import Answering
from adapterbench.engines.transformers.tensors import unwrapped
from adapterbench.engines.verifying.comparison import paired
from adapterbench.engines.verifying.in_torch import ask_in_torch, by_its_ids
from adapterbench.engines.verifying.probes import Probes, probes_for_generating, text_probes
from adapterbench.engines.verifying.record import Record, distance_between
from adapterbench.engines.verifying.responses import Probe, Response
from adapterbench.experiment.adapter import GENERATION_CONFIG, AdapterSpec
from adapterbench.experiment.arms import ArmSpec
from adapterbench.experiment.paths import require_inside
from adapterbench.files import label
from adapterbench.hub import folder_with, model_config
from adapterbench.schema.events import Event, Report
from adapterbench.worker.timing.turns import in_turns

# A model that reads no text is checked on this many inputs.
_MEDIA_PROBES = 4
# The record lists this many tokens, so that it holds those which the written form lists.
_RECORDED_TOKENS = 40
# A narrower dtype may undo this share of what the adapter did to the predictions.
_SHARE_OF_THE_GAIN = 0.01
_MODULES_FILE = "modules.json"
# Neither a model nor its tokenizer saves these, and some libraries that load the folder need them.
_COMPANIONS = (
    _MODULES_FILE,
    "config_sentence_transformers.json",
    "sentence_*_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "LICENSE*",
    "NOTICE*",
)


def save(draft: Draft, report: Report) -> None:
    """Builds one form again, and saves it in the draft folder. This is a worker's job."""
    experiment = draft.experiment
    [spec] = (arm for arm in experiment.arms if arm.name == draft.form)
    with set_up(experiment, report, only=replace(spec, optional=False, compiled=False)) as bench:
        workload: Any = bench.workload
        [arm] = bench.arms
        probes = _probes(bench)
        # This is a copy, since bitsandbytes may repack the weights of a model that it runs.
        written: Any = arm.copy().model
        dtype = None if hasattr(written, "peft_config") else narrower_dtype(workload, written)
        if dtype:
            narrow = in_dtype(written, dtype)
            written = narrow if _keeps_the_answers(narrow, bench, draft) else written
        save_form(written, spec, workload, probes, draft.folder)
        respond = partial(_responses, spec=spec, workload=workload, probes=probes)
        measured = respond(arm.model)
        noise = 0.0
        # On a CPU, the same model gives the very same output twice.
        if written.dtype != arm.model.dtype or bench.device.kind != "cpu":
            noise = distance_between(paired(measured, respond(written)))
        record = Record(probes, measured, noise)
        report(Saved(recipe_for(written, workload, probes, pickle.dumps(record))))


def _probes(bench: Bench) -> Probes:
    workload: Any = bench.workload
    if isinstance(workload, AnsweringInText):
        return probes_for_generating(workload, bench.experiment.adapter)
    if workload.prompter:
        items = text_probes(bench.experiment, workload.prompter, workload.context, limit=0)
        return Probes(items, workload.prompter.tokenizer)
    requests = in_turns(bench.requests)[:_MEDIA_PROBES]
    inputs = ({key: t.cpu() for key, t in each.payload.inputs.items()} for each in requests)
    return Probes([Probe(str(n), ids=[], limit=0, inputs=each) for n, each in enumerate(inputs)])


def _responses(model: Any, spec: ArmSpec, workload: Any, probes: Probes) -> list[Response]:
    model = shared_copy(model)
    if isinstance(workload, AnsweringInText):
        config = workload.generation_config_with(spec.adapter, probes.ends)
        unwrapped(model).generation_config = model.generation_config = config
    with untimed():
        return ask_in_torch(model, probes.tokenizer, by_its_ids, probes.items, _RECORDED_TOKENS)


def published_dtype(workload: Any) -> torch.dtype | None:
    """Returns the dtype of the base's files, if that is half precision."""
    config = model_config(workload.experiment.model, workload.revision)
    name = config.get("dtype") or config.get("torch_dtype")
    return getattr(torch, name) if name in ("bfloat16", "float16") else None


def narrower_dtype(workload: Any, model: Any) -> torch.dtype | None:
    """Returns the base's own dtype, where the model is wider only because it ran on a CPU."""
    is_widened = model.dtype == torch.float32 and workload.experiment.settings.dtype == "auto"
    return published_dtype(workload) if is_widened and not bitsandbytes_bits(model) else None


def _keeps_the_answers(narrow: Any, bench: Bench, draft: Draft) -> bool:
    """Says whether the form loses no right answer in the narrower dtype, and barely moves."""
    workload = bench.workload
    [arm] = bench.arms
    if not (draft.correct and isinstance(workload, Answering)):
        gap = Gap(workload)
        for example in replace(bench, prompts_to_compare=3).inputs_to_compare():
            gap.add(workload.predict(narrow, example), workload.predict(arm.model, example))
        moved = divergence_in(gap.difference())
        gain = draft.adapters_divergence
        return moved is not None and gain is not None and moved <= _SHARE_OF_THE_GAIN * gain
    events: list[Event] = []
    questions = questions_of(workload, 0, lambda event: None)
    score_on(replace(bench, arms=[replace(arm, model=narrow)]), workload, questions, events.append)
    made = next((event for event in events if isinstance(event, Generated)), None)
    if made is None:
        return False
    marking = Marking.of(draft.experiment, questions)
    ids = row_ids(draft.experiment.examples)
    return all(
        marking.mark(question, output).is_right
        for question, output in zip(made.questions, made.outputs, strict=True)
        if draft.correct.get(ids[question.row])
    )


def save_form(model: Any, spec: ArmSpec, workload: Any, probes: Probes, folder: Path) -> None:
    """Saves the weights, the tokenizer, the end tokens and whatever else came with the model."""
    adapter = spec.adapter
    assert adapter
    if not hasattr(model, "peft_config"):
        model.save_pretrained(folder)
    else:
        config = model.active_peft_config
        config.base_model_name_or_path = workload.experiment.model
        config.revision = workload.revision
        if adapter.weights and spec.transform in (None, "on_4bit"):
            config.save_pretrained(folder)
            shutil.copyfile(adapter.weights, folder / adapter.weights.name)
        else:
            model.save_pretrained(folder)
    if isinstance(workload, AnsweringInText):
        # `save_pretrained` would refuse a config that sets a temperature and does not sample.
        generation = workload.generation_config_with(adapter, probes.ends)
        generation.to_json_file(folder / GENERATION_CONFIG)
    workload.save_reader(folder)
    for source, name in _companions(adapter, workload):
        if not (folder / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, folder / name)


def _companions(adapter: AdapterSpec, workload: Any) -> Iterator[tuple[Path, Path]]:
    """Yields each further file with its name in the folder. The adapter's come first."""
    folders = [adapter.weights.parent] if adapter.weights else []
    fetch = partial(folder_with, workload.experiment.model, workload.revision)
    base = fetch(_COMPANIONS)
    patterns = list(_COMPANIONS)
    listed = next(
        (f / _MODULES_FILE for f in (*folders, base) if (f / _MODULES_FILE).is_file()), None
    )
    if listed:
        # sentence-transformers keeps each step after the model, such as pooling, in a subfolder.
        steps = (str(step.get("path", "")) for step in json.loads(listed.read_bytes()))
        patterns += (f"{path}/*" for path in steps if re.fullmatch(r"\w[\w-]*", path))
        fetch(patterns)
    for folder, pattern in product([*folders, base], patterns):
        for file in filter(Path.is_file, folder.glob(pattern)):
            # A link in a stranger's folder must not bring a private file into what is shipped.
            # The hub's cache links to files of its own.
            if not file.resolve().is_relative_to(Path(HF_HUB_CACHE).resolve()):
                require_inside(file, [folder, workload.experiment.root], label(file))
            yield file, file.relative_to(folder)
