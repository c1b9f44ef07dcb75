"""The worker that builds one form again and saves it, with what a check of the files needs."""

import json
import pickle
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from adapterbench.answers.marking import Marking
from adapterbench.commands.ship.events import Draft, Saved
from adapterbench.commands.ship.reloading import Checks, last_output
from adapterbench.engines.transformers.arms import Arm
from adapterbench.engines.transformers.arms.methods import call_arguments, virtual_tokens
from adapterbench.engines.transformers.passes.answers import questions_of
from adapterbench.engines.transformers.passes.bench import set_up
from adapterbench.engines.transformers.passes.gaps import rounding_of
from adapterbench.engines.transformers.tensors import unwrapped
from adapterbench.experiment.adapter import GENERATION_CONFIG
from adapterbench.hub import model_config
from adapterbench.schema.events import Report
from adapterbench.worker.timing.turns import in_turns

# The written files are checked on this many inputs, and on this many questions.
_PROBES = 4
_QUESTIONS = 24


def save(draft: Draft, report: Report) -> None:
    """Saves the form in the draft folder, and reports how to load and check it."""
    experiment = draft.experiment
    [spec] = (arm for arm in experiment.arms if arm.name == draft.form)
    with set_up(experiment, report, only=replace(spec, optional=False, compiled=False)) as bench:
        workload: Any = bench.workload
        [arm] = bench.arms
        # Saving comes first, since bitsandbytes may repack the weights of a model that it runs.
        _save_weights(arm.copy(), workload, draft.folder)
        workload.save_reader(draft.folder)
        probes = [request.payload.inputs for request in in_turns(bench.requests)[:_PROBES]]
        extras = [call_arguments(arm.model, next(iter(inputs.values()))) for inputs in probes]
        probes = [inputs | extra for inputs, extra in zip(probes, extras, strict=True)]
        questions = (
            questions_of(workload, virtual_tokens(arm.model), report) if draft.correct else []
        )
        checks = Checks(
            probes=[(inputs, last_output(arm.model, inputs)) for inputs in probes],
            rounding=rounding_of(arm.model),
            questions=questions[:_QUESTIONS],
            correct=draft.measured_marks(questions[:_QUESTIONS]),
            marking=Marking.of(experiment, questions),
            answer_max_tokens=experiment.settings.answer_max_tokens,
        )
        is_adapter = hasattr(arm.model, "peft_config")
        model = unwrapped(arm.model)
        was_resized = is_adapter and workload.has_vocabulary and _is_resized(workload, model)
        report(
            Saved(
                auto_class=workload.auto_class.__name__,
                base=_base_arguments(workload, model) if is_adapter else None,
                vocabulary=len(model.get_input_embeddings().weight) if was_resized else None,
                device=bench.device.first(),
                use_kernels=experiment.settings.use_kernels,
                checks=pickle.dumps(checks),
            )
        )


def _save_weights(arm: Arm, workload: Any, folder: Path) -> None:
    model: Any = arm.model
    adapter = arm.spec.adapter
    assert adapter
    if not hasattr(model, "peft_config"):
        if model.can_generate():
            # The workload replaced the checkpoint's own generation config for the timing.
            model.generation_config = workload.generation_config_of(adapter)
        model.save_pretrained(folder)
        return
    if adapter.weights and (own := adapter.weights.with_name(GENERATION_CONFIG)).is_file():
        shutil.copyfile(own, folder / GENERATION_CONFIG)
    config = model.active_peft_config
    config.base_model_name_or_path = workload.experiment.model
    config.revision = workload.revision
    if adapter.weights and arm.spec.transform in (None, "on_4bit"):
        config.save_pretrained(folder)
        shutil.copyfile(adapter.weights, folder / adapter.weights.name)
    else:
        model.save_pretrained(folder)


def _is_resized(workload: Any, model: Any) -> bool:
    """Returns whether the model's vocabulary has another size than the published base's."""
    published = model_config(workload.experiment.model, workload.revision)
    size = published.get("text_config", published).get("vocab_size")
    return size not in (None, len(model.get_input_embeddings().weight))


def _base_arguments(workload: Any, model: Any) -> dict[str, Any]:
    """Returns the arguments that load the base, as plain values that the README can show."""
    quantization = getattr(model.config, "quantization_config", None)
    published = model_config(workload.experiment.model, workload.revision)
    arguments = {
        "pretrained_model_name_or_path": workload.experiment.model,
        "revision": workload.revision,
        "dtype": str(model.dtype).removeprefix("torch."),
    }
    if quantization and not published.get("quantization_config"):
        described = json.loads(quantization.to_json_string(use_diff=False))
        given = {key: value for key, value in described.items() if value and key[0] != "_"}
        arguments["quantization_config"] = given
    if workload.output == "labels":
        arguments |= {"num_labels": model.config.num_labels, "ignore_mismatched_sizes": True}
        arguments["pad_token_id"] = getattr(model.config, "pad_token_id", None)
    return {key: value for key, value in arguments.items() if value is not None}
