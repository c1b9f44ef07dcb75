"""`compare PATH PATH...`: its arms are the candidates."""

from dataclasses import replace
from typing import Annotated, Any

import typer

from adapterbench.comparison.gates import Limits
from adapterbench.errors import InputError, raise_all
from adapterbench.experiment import Experiment
from adapterbench.experiment.arms import ADAPTER, ArmSpec
from adapterbench.experiment.dataset import reading_data_once
from adapterbench.experiment.layers import Layer
from adapterbench.experiment.servers import ServerOptions
from adapterbench.experiment.training import as_training
from adapterbench.files import safe_name
from adapterbench.runner.saving import Outcome
from adapterbench.schema.comparison import Comparison
from adapterbench.schema.result import Result
from adapterbench.stats.samples import BASE
from adapterbench.storage.fingerprint import digest
from adapterbench.studies.compare.analysis import analyse
from adapterbench.studies.compare.candidates import load_candidates
from adapterbench.studies.compare.equal_work import require_equal_work, unused_settings
from adapterbench.studies.compare.view import conclusion, describe
from adapterbench.studies.flags import MaxForgetting, MinExactMatch
from adapterbench.studies.interface import Study, Training, require_threshold, section_document
from adapterbench.views.studies import StudyView

_MOST_NAMES_IN_A_RESULT_NAME = 3


def plan(
    overrides: list[Layer],
    trust_remote_code: bool,
    paths: Annotated[
        list[str],
        typer.Argument(
            metavar="PATH PATH...",
            help="Experiment or checkpoint folders, hub adapters (owner/name) or REF:PATH in git.",
        ),
    ],
    threshold: Annotated[
        float | None,
        typer.Option(
            metavar="PERCENT",
            help="Exit 1 if one is this much slower than the first, or its answers are worse.",
        ),
    ] = None,
    llama_server: Annotated[
        str | None, typer.Option(metavar="PROGRAM", help="Run in this llama-server.")
    ] = None,
    training: Training = False,
    min_exact_match: MinExactMatch = None,
    max_forgetting: MaxForgetting = None,
) -> Experiment:
    """Time several adapters of one base in one lockstep, and say which to choose.

    Each is set against the base and against the first. With answers in the data set, as in
    --set dataset=eval.jsonl, each is also scored on them. Exits 1 if one cannot be built.
    """
    require_threshold(threshold)
    limits = Limits(min_exact_match, max_forgetting)
    for layer in overrides:
        if "adapter_id" in layer.values:
            raise InputError(f"{layer.source}: adapter_id: name each adapter as a PATH instead.")
    server = ServerOptions(llama_server)
    with reading_data_once():
        given = load_candidates(paths, [*overrides, *server.layers()], trust_remote_code)
    loaded = {
        name: replace(candidate.experiment, name=name)
        for name, candidate in given.items()
        if candidate.experiment
    }
    if training:
        loaded = {name: as_training(experiment) for name, experiment in loaded.items()}
    if not loaded:
        raise_all(InputError(candidate.error) for candidate in given.values())
    if len(given) < 2:
        raise InputError("compare needs two adapters or more, such as: compare out/lora out/dora")
    first, *others = loaded.values()
    warnings = [warning for experiment in loaded.values() for warning in experiment.warnings]
    if any(experiment.chose("arms") for experiment in loaded.values()):
        warnings.append("arms has no effect on compare, which times each adapter unmerged.")
    for other in others:
        require_equal_work(first, other)
        warnings += unused_settings(first, other)
    arms = [
        replace(loaded[name].preset(ADAPTER), name=name, optional=True)
        if name in loaded
        else ArmSpec(name, skipped=candidate.error)
        for name, candidate in given.items()
    ]
    return replace(
        first.changed(adapter_id=None, adapter_revision=None, gguf_adapter=None),
        name=_result_name(list(given)) + ("+training" if training else ""),
        command="compare",
        adapter=None,
        folder=None,
        server=server,
        warnings=warnings,
        study_arms=[first.preset(BASE), *arms],
        options={
            "sources": [candidate.source for candidate in given.values()],
            "threshold": threshold,
            "limits": limits,
        },
    )


def _result_name(names: list[str]) -> str:
    if len(names) <= _MOST_NAMES_IN_A_RESULT_NAME:
        return safe_name("-vs-".join(names))
    return safe_name(f"{names[0]}-vs-{len(names) - 1}-others") + f"-{digest(names)[:6]}"


def _document(experiment: Experiment, outcome: Outcome) -> dict[str, Any]:
    found = section_document("comparison", outcome)
    if training := outcome.result.training:
        found["training"] = training.model_dump(mode="json")
    for candidate, source in zip(found["candidates"], experiment.options["sources"], strict=True):
        candidate["source"] = source
    return found


def _passed(result: Result) -> bool:
    found = result.comparison or Comparison()
    # A gate must let through a change that mends the first candidate, so that one may fail.
    is_gate = found.threshold is not None
    judged = found.candidates[1:] if is_gate else found.candidates
    return not any(candidate.error or candidate.regression for candidate in judged)


STUDY = Study(
    plan=plan,
    analyse=analyse,
    view=StudyView(
        title="Which to choose: {}",
        describe=describe,
        charts=f"{__package__}.charts:charts",
        conclusion=conclusion,
        has_own_times=True,
    ),
    document=_document,
    passed=_passed,
    in_any_engine=True,
)
