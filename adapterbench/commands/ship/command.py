"""`ship PATH`: its arms are the forms of one adapter."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from adapterbench.commands.options import (
    LlamaServerFlag,
    SaveOutputsFlag,
    ScorerFlag,
    VllmArgs,
    VllmFlag,
)
from adapterbench.commands.ship.analysis import analyse
from adapterbench.commands.ship.conduct import conduct
from adapterbench.commands.ship.events import GGUF_FORMS, IN_A_SERVER, LLAMA_CPP, VLLM, ShipOptions
from adapterbench.commands.ship.view import charts, closing, conclusion, describe
from adapterbench.commands.ship.writing import DRAFT_PREFIX
from adapterbench.commands.study import Folder, Study, adapter_arm, section_document
from adapterbench.engines.vllm import RANKS, highest_rank
from adapterbench.errors import InputError, show, suggest
from adapterbench.experiment.arms import ADAPTER, ArmSpec
from adapterbench.experiment.experiment import Experiment
from adapterbench.experiment.idle import ENERGY
from adapterbench.experiment.loading import load_for_transformers
from adapterbench.files import (
    abandoned_folders,
    cache_folder,
    digest,
    require_writable_place,
    safe_name,
)
from adapterbench.hub import model_config
from adapterbench.runner.saving import Outcome
from adapterbench.schema.commands import arm_name
from adapterbench.schema.result import Result
from adapterbench.settings.forms import QUANTIZING, RANK, form_named
from adapterbench.settings.layers import Layer
from adapterbench.settings.scoring import ScoringOptions
from adapterbench.settings.servers import ServerOptions
from adapterbench.stats.samples import BASE
from adapterbench.views.summary import StudyView

_TASKS = ("text-generation", "seq2seq", "forward")
# This is the time budget for every three forms. It can be short, since forms differ by far more
# than an adapter does from its base.
_BUDGET_S = 6.0
# vLLM's forms take turns by whole requests, which needs more of them.
_BUDGET_IN_VLLM_S = 45.0


def plan(
    overrides: list[Layer],
    trust_remote_code: bool,
    path: Folder,
    memory: Annotated[
        float | None, typer.Option(metavar="GIB", help="Choose among the forms that fit in this.")
    ] = None,
    write: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Save the chosen form, in a new folder.")
    ] = None,
    form: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Measure only this form. It may be given several times."),
    ] = None,
    scorer: ScorerFlag = None,
    save_outputs: SaveOutputsFlag = None,
    llama_server: LlamaServerFlag = None,
    vllm: VllmFlag = None,
    vllm_args: VllmArgs = None,
) -> Experiment:
    """Measure each form in which an adapter can be deployed, and say which to ship.

    Give it data with answers, as in --set dataset=eval.jsonl. For an adapter that was trained on a
    4-bit base, add --set use_4bit=true. With --set engine=vllm or engine=llama.cpp, it measures in
    that server, and ends with the command that serves the choice.

    A form is kept if the interval of its change in right answers lies above -5 points, and if it
    keeps 90% of what the adapter gained in loss. It is LOST if it clearly does worse, and otherwise
    unsure. Without answers it goes by the shift, which is how far the form moves the adapter's
    predictions over how far the adapter moved the base's. A shift of up to 0.1 is kept.

    With over 32 rows, every form first answers 16. Only merged, the forms that you name and those
    that would be advised then answer all. A form that does not fit in memory beside the base is
    scored alone, and is not timed.

    --write saves a merged model in its base's dtype, unless that loses a right answer. The folder
    has the tokenizer, the chat template, the end tokens, any labels and a README. It appears only
    after the README's own code has loaded it in a fresh process and matched the measured form. A
    server's files are written even without --write, to the cache.

    Exits 1 if no form keeps the quality and fits, or if the written one does not.
    """
    if memory is not None and not 0 < memory < math.inf:
        raise InputError(f"--memory {memory:g}: give the GiB that a form may take, such as 24.")
    target = None
    if write:
        target = Path(os.path.realpath(write.expanduser()))
        _require_free(target, str(write))
    # --llama-server only says where the program is, since every engine's forms may need it.
    overrides = [*overrides, *ServerOptions(vllm=vllm, vllm_args=vllm_args).layers()]
    given = load_for_transformers(path, overrides, trust_remote_code)
    experiment = of_experiment(given, named=list(dict.fromkeys(form or ())))
    if write and experiment.settings.untrained:
        raise experiment.error("random_weights", "there is no model to write. Turn it off.")
    experiment = experiment.scored_with(ScoringOptions.of(scorer, save_outputs))
    options = replace(experiment.options_as(ShipOptions), memory_gib=memory, target=target)
    server = ServerOptions(program=llama_server, vllm=vllm, vllm_args=vllm_args)
    engine = experiment.settings.engine
    if engine != "transformers" and not (target or experiment.settings.untrained):
        # The command that serves the choice needs its files.
        name = safe_name(f"{experiment.name}.{engine}.{digest(os.path.realpath(path))[:8]}")
        kept = cache_folder().absolute() / "shipped" / name
        options = replace(options, target=kept, target_is_ours=True)
    if target == experiment.root.resolve():
        # Results are saved below the working directory, and must not land in the written folder.
        experiment = replace(experiment, root=cache_folder().absolute())
    return replace(experiment, options=options, server=server)


def of_experiment(given: Experiment, named: Sequence[str] = ()) -> Experiment:
    """Returns the experiment with the base, the adapter and the adapter's forms as its arms.

    If any forms are `named`, it has only those, and the ones that the setting `arms` adds.
    """
    engine, task = given.settings.engine, given.settings.task
    if engine not in ("transformers", LLAMA_CPP, VLLM):
        raise given.error("engine", f'ship takes "transformers", "{LLAMA_CPP}" or "{VLLM}".')
    tasks = _TASKS if engine == "transformers" else _TASKS[:1]
    if task not in tasks:
        raise given.error("task", f"in {engine}, ship takes {show(list(tasks))}, and no other.")
    experiment = replace(given.changed(energy="off", quality=True), why_no_forms=None)
    if not given.was_given("time_budget_s"):
        experiment = experiment.changed(
            time_budget_s=_BUDGET_IN_VLLM_S if engine == VLLM else _BUDGET_S
        )
    adapter = adapter_arm(experiment, "ship")
    added = [name for name in experiment.settings.arms if form_named(name)]
    # Any rank may be named, and not only those that are tried by default.
    added_or_named = [*added, *(name for name in named if re.fullmatch(RANK, name))]
    in_torch = _forms(experiment, added_or_named)
    served = [adapter.in_form(name) for name in GGUF_FORMS] if task == _TASKS[0] else []
    if engine == LLAMA_CPP:
        in_torch, served = [], [*served, adapter]
    elif engine == VLLM:
        in_torch, served = [], _for_vllm(in_torch, adapter, added_or_named)
    known = list(dict.fromkeys([ADAPTER, *(form.name for form in (*in_torch, *served))]))
    for name in named:
        if name not in known:
            hint = suggest(name, known, f"It has {', '.join(known)}.")
            raise InputError(f"--form {name}: in {engine}, this adapter has no such form. {hint}")
    if named:
        in_torch = [form for form in in_torch if form.name in (*named, *added)]
        served = [form for form in served if form.name in (*named, *added)]
    server = VLLM if engine == VLLM else LLAMA_CPP
    # "merged" is the usual choice. A server's few forms could each be chosen.
    in_full = {ADAPTER, "merged", *named, *added}
    if engine != "transformers":
        in_full |= {arm_name(form.name, server) for form in served}
    return replace(
        experiment,
        command="ship",
        study_arms=[experiment.preset(BASE), adapter, *in_torch],
        options=ShipOptions(server=server, served=served, named=named, in_full=in_full),
    )


def _for_vllm(forms: Sequence[ArmSpec], adapter: ArmSpec, asked: Sequence[str]) -> list[ArmSpec]:
    """Returns the forms that vLLM loads, with the merged one first."""
    assert adapter.adapter
    own_rank = min(highest_rank(adapter.adapter.config), RANKS[-1])

    def is_worth_a_server(form: ArmSpec) -> bool:
        if form.transform == "cut_to_rank" and form.name not in asked:
            # vLLM pads a LoRA's rank, so a cut that it pads back saves nothing.
            return any(form.arguments[0] <= rank < own_rank for rank in RANKS[1:])
        return form.transform not in QUANTIZING

    merged, *others = filter(is_worth_a_server, forms)
    return [merged, adapter, *others]


def _forms(experiment: Experiment, added: Sequence[str]) -> list[ArmSpec]:
    """Returns the forms that run in transformers and apply to this adapter and base."""
    settings, adapter = experiment.settings, experiment.adapter
    assert adapter
    published = model_config(experiment.model, settings.revision).get("quantization_config") or {}
    names = ["merged-8bit", "merged-4bit"]
    if not (settings.use_4bit or published.get("load_in_4bit")):
        names.append("adapter-on-4bit")
    names.append("merged-into-4bit")
    if settings.quantized or published:
        names.append("merged-dequantized")
    if adapter.method != "LORA" or adapter.config.get("use_dora"):
        names.append("lora")
    else:
        rank = adapter.config.get("r") or 8
        names += (f"rank-{cut}" for cut in (rank // 2, rank // 4) if cut)
    names += added
    # In a plain run, "merged" is merged into the base as it is, which may be quantized.
    merged = experiment.preset(ADAPTER).in_form(
        "merged", transform="merged_unquantized", optional=True
    )
    return [merged, *map(experiment.preset, dict.fromkeys(names))]


def _require_free(target: Path, given: str) -> None:
    """Checks that the target is new or an empty folder, in a place that can be written to."""
    # The draft of a run that was killed does not count, and is removed.
    drafts = abandoned_folders(target, DRAFT_PREFIX)
    if target.exists() and (not target.is_dir() or set(target.iterdir()) - set(drafts)):
        raise InputError(f"--write {given}: is there already, and is not empty. Name a new folder.")
    require_writable_place(target / "README.md", f"--write {given}")


def _document(experiment: Experiment, outcome: Outcome) -> dict[str, Any]:
    found = section_document("shipping", outcome)
    if found["written"]:
        # The saved result hides local paths, but `--json` prints the real one.
        found["written"] = str(experiment.options_as(ShipOptions).target)
    return found


def _passed(result: Result) -> bool:
    """Says whether a form is advised, and whether any that was written is fit to be deployed."""
    found = result.shipping
    if not found or not found.choice or found.write_error:
        return False
    written = (form for form in found.forms if form.name == found.written_form)
    return all(False not in (form.keeps_quality, form.fits) for form in written)


STUDY = Study(
    plan=plan,
    analyse=analyse,
    view=StudyView(
        title="How to ship {}",
        describe=describe,
        charts=charts,
        conclusion=conclusion,
        closing=closing,
        has_own_times=True,
    ),
    stages={
        "building": "writing each form's files for the server",
        IN_A_SERVER: "timing in the server",
        "writing": "writing the form",
        "reloading": "running the code of the written README in a fresh process",
    },
    of_experiment=of_experiment,
    document=_document,
    passed=_passed,
    conduct=conduct,
    idle=("adapter_counts", "energy", *ENERGY, "quality"),
)
