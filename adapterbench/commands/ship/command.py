"""`ship PATH`: its arms are the forms of one adapter."""

import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from adapterbench.commands.options import SaveOutputsFlag, ScorerFlag
from adapterbench.commands.ship.analysis import analyse
from adapterbench.commands.ship.conduct import conduct
from adapterbench.commands.ship.events import GGUF_FORMS, ShipOptions
from adapterbench.commands.ship.view import charts, conclusion, describe
from adapterbench.commands.study import Folder, Study, adapter_arm, section_document
from adapterbench.errors import InputError, show, suggest
from adapterbench.experiment.arms import ADAPTER, ArmSpec
from adapterbench.experiment.engine import engine_of
from adapterbench.experiment.experiment import Experiment
from adapterbench.experiment.idle import ENERGY
from adapterbench.experiment.loading import load_one
from adapterbench.files import require_writable_place
from adapterbench.hub import model_config
from adapterbench.runner.saving import Outcome
from adapterbench.schema.result import Result
from adapterbench.settings.forms import form_named
from adapterbench.settings.layers import Layer
from adapterbench.settings.scoring import ScoringOptions
from adapterbench.settings.servers import ServerOptions
from adapterbench.stats.samples import BASE
from adapterbench.views.summary import StudyView

_TASKS = ("text-generation", "seq2seq", "forward")
# This is the time budget for every three forms. It can be short, since forms differ by far more
# than an adapter does from its base.
_BUDGET_S = 6.0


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
        str | None, typer.Option(metavar="NAME", help="Write this form, whichever is chosen.")
    ] = None,
    scorer: ScorerFlag = None,
    save_outputs: SaveOutputsFlag = None,
    llama_server: Annotated[
        str | None, typer.Option(metavar="PROGRAM", help="The llama-server for the GGUF forms.")
    ] = None,
) -> Experiment:
    """Measure each form in which an adapter can be deployed, and say which to ship.

    Give it data with answers, as in --set dataset=eval.jsonl. For an adapter that was trained on
    a 4-bit base, add --set use_4bit=true.
    """
    if memory is not None and not 0 < memory < math.inf:
        raise InputError(f"--memory {memory:g}: give the GiB that a form may take, such as 24.")
    if form and not write:
        raise InputError(f"--form {form}: names the form to write. Add --write FOLDER.")
    target = None
    if write:
        target = Path(os.path.realpath(write.expanduser()))
        _require_free(target, str(write))
    experiment = of_experiment(load_one(path, overrides, trust_remote_code))
    if write and experiment.settings.untrained:
        raise experiment.error("random_weights", "there is no model to write. Turn it off.")
    experiment = experiment.scored_with(ScoringOptions.of(scorer, save_outputs))
    options = experiment.options_as(ShipOptions)
    known = [*(arm.name for arm in experiment.arms[1:]), *options.gguf_forms]
    if form and form not in known:
        hint = suggest(form, known, f"It has {', '.join(known)}.")
        raise InputError(f"--form {form}: this adapter has no such form. {hint}")
    options = replace(options, memory_gib=memory, target=target, form=form)
    return replace(experiment, options=options, server=ServerOptions(llama_server))


def of_experiment(given: Experiment) -> Experiment:
    """Returns the experiment with the base, the adapter and the adapter's forms as its arms."""
    if not engine_of(given).supports("ship"):
        raise given.error("engine", 'ship needs "transformers", and starts llama.cpp itself.')
    if given.settings.task not in _TASKS:
        raise given.error("task", f"ship takes {show(list(_TASKS))}, and no other.")
    experiment = given.changed(energy="off", quality=True)
    if not given.chose("time_budget_s"):
        experiment = experiment.changed(time_budget_s=_BUDGET_S)
    arms = [experiment.preset(BASE), adapter_arm(experiment, "ship"), *_forms(experiment)]
    gguf = [*GGUF_FORMS] if given.settings.task == "text-generation" else []
    return replace(
        experiment, command="ship", study_arms=arms, options=ShipOptions(gguf_forms=gguf)
    )


def _forms(experiment: Experiment) -> list[ArmSpec]:
    """Returns the forms that run in PyTorch and apply to this adapter and base."""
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
    names += filter(form_named, settings.arms)
    # In a plain run, "merged" is merged into the base as it is, which may be quantized.
    merged = experiment.preset(ADAPTER).in_form(
        "merged", transform="merged_unquantized", optional=True
    )
    return [merged, *map(experiment.preset, dict.fromkeys(names))]


def _require_free(target: Path, given: str) -> None:
    """Checks that the target is new or an empty folder, in a place that can be written to."""
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"--write {given}: is there already, and is not empty. Name a new folder.")
    require_writable_place(target, f"--write {given}")


def _document(experiment: Experiment, outcome: Outcome) -> dict[str, Any]:
    found = section_document("shipping", outcome)
    if found["written"]:
        # The saved result hides local paths, but `--json` prints the real one.
        found["written"] = str(experiment.options_as(ShipOptions).target)
    return found


def _passed(result: Result) -> bool:
    return bool(result.shipping and result.shipping.choice and not result.shipping.write_error)


STUDY = Study(
    plan=plan,
    analyse=analyse,
    view=StudyView(
        title="How to ship {}",
        describe=describe,
        charts=charts,
        conclusion=conclusion,
    ),
    stages={
        "gguf": "converting the merged model for llama.cpp",
        "llama.cpp": "timing in llama.cpp",
        "writing": "writing the form",
        "reloading": "loading the written files in a fresh process",
    },
    of_experiment=of_experiment,
    document=_document,
    passed=_passed,
    conduct=conduct,
    idle=("adapter_counts", "energy", *ENERGY, "quality"),
)
