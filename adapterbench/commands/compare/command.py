"""`compare PATH PATH...`: its arms are the base and the adapters that the paths name."""

from dataclasses import replace
from typing import Annotated, Any

import typer

from adapterbench.answers.gates import Limits
from adapterbench.commands.compare.adapters import (
    load_adapters,
    repeated_weights,
    require_equal_work,
    unused_settings,
)
from adapterbench.commands.compare.analysis import CompareOptions, analyse
from adapterbench.commands.compare.view import charts, conclusion, describe
from adapterbench.commands.options import (
    LlamaServerFlag,
    MaxForgetting,
    MinExactMatch,
    MinScore,
    SaveOutputsFlag,
    ScorerFlag,
    VllmArgs,
    VllmFlag,
)
from adapterbench.commands.study import Study, Training, require_threshold, section_document
from adapterbench.data.dataset import reading_data_once
from adapterbench.errors import InputError, raise_all
from adapterbench.experiment.arms import ADAPTER, ArmSpec
from adapterbench.experiment.experiment import Experiment
from adapterbench.experiment.training import as_training
from adapterbench.files import digest, safe_name
from adapterbench.runner.saving import Outcome
from adapterbench.schema.result import Result
from adapterbench.settings.layers import Layer
from adapterbench.settings.scoring import ScoringOptions
from adapterbench.settings.servers import ServerOptions
from adapterbench.stats.samples import BASE
from adapterbench.views.summary import StudyView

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
    llama_server: LlamaServerFlag = None,
    vllm: VllmFlag = None,
    vllm_args: VllmArgs = None,
    training: Training = False,
    min_exact_match: MinExactMatch = None,
    min_score: MinScore = None,
    max_forgetting: MaxForgetting = None,
    answers_only: Annotated[
        bool,
        typer.Option("--answers-only", help="Only score the answers, with no timing or memory."),
    ] = False,
    scorer: ScorerFlag = None,
    save_outputs: SaveOutputsFlag = None,
) -> Experiment:
    """Time several adapters of one base in one lockstep, and say which to choose.

    Each is set against the base, and against the first, which is the reference. With answers in the
    data set, as in --set dataset=eval.jsonl, each is also scored on them. A Trainer's folder stands
    for its final adapter and all its checkpoints.

    It advises the one with the best answers, unless a clearly faster one cannot be told from it.
    Adapters that run the same operators count as equally fast, unless their times clearly differ.
    The intervals of the changes are widened for their number.

    The adapters must do the same work, with the same tokens. Settings that only say how to measure
    are the first one's.

    Exits 1 if one cannot be built, or if a gate fails or could not tell. A gate could not tell if a
    measure is missing, if the reference does not work, if fewer than 3 rows were scored, if over a
    fifth could not be, or if half the data has no answer.
    """
    require_threshold(threshold)
    limits = Limits(min_exact_match, min_score, max_forgetting)
    scoring = ScoringOptions.of(scorer, save_outputs, answers_only)
    for layer in overrides:
        if "adapter_id" in layer.values:
            raise InputError(f"{layer.source}: adapter_id: name each adapter as a PATH instead.")
    server = ServerOptions(program=llama_server, vllm=vllm, vllm_args=vllm_args)
    with reading_data_once():
        given = load_adapters(paths, [*overrides, *server.layers()], trust_remote_code)
    repeated = repeated_weights(given) if len(paths) == 1 else {}
    given = {name: each for name, each in given.items() if name not in repeated}
    loaded = {
        name: replace(each.experiment, name=name) for name, each in given.items() if each.experiment
    }
    if training:
        loaded = {name: as_training(experiment) for name, experiment in loaded.items()}
    if not loaded:
        raise_all(InputError(each.error) for each in given.values())
    if len(given) < 2:
        raise InputError("compare needs two adapters or more, such as: compare out/lora out/dora")
    first, *others = loaded.values()
    warnings = [warning for experiment in loaded.values() for warning in experiment.warnings]
    warnings += (
        f"{name} has the same weights as {twin}, which stands for both."
        for name, twin in repeated.items()
    )
    if any(experiment.chose("arms") for experiment in loaded.values()):
        warnings.append("arms has no effect on compare, which times each adapter unmerged.")
    for other in others:
        require_equal_work(first, other)
        warnings += unused_settings(first, other)
    arms = [
        replace(loaded[name].preset(ADAPTER), name=name, optional=True)
        if name in loaded
        else ArmSpec(name, skipped=each.error)
        for name, each in given.items()
    ]
    suffix = "+answers" if answers_only else ""
    return replace(
        first.scored_with(scoring).changed(
            adapter_id=None, adapter_revision=None, gguf_adapter=None
        ),
        name=_result_name(list(given)) + ("+training" if training else suffix),
        command="compare",
        adapter=None,
        folder=None,
        server=server,
        warnings=warnings,
        study_arms=[first.preset(BASE), *arms],
        options=CompareOptions(
            sources=[each.source for each in given.values()], threshold=threshold, limits=limits
        ),
    )


def _result_name(names: list[str]) -> str:
    if len(names) <= _MOST_NAMES_IN_A_RESULT_NAME:
        return safe_name("-vs-".join(names))
    return safe_name(f"{names[0]}-vs-{len(names) - 1}-others") + f"-{digest(names)[:6]}"


def _document(experiment: Experiment, outcome: Outcome) -> dict[str, Any]:
    found = section_document("comparison", outcome)
    if training := outcome.result.training:
        found["training"] = training.model_dump(mode="json")
    # The saved result hides local paths, but `--json` prints the real ones.
    for arm, source in zip(
        found["candidates"], experiment.options_as(CompareOptions).sources, strict=True
    ):
        arm["source"] = source
    return found


def _passed(result: Result) -> bool:
    return result.comparison is not None and result.comparison.passed is True


STUDY = Study(
    plan=plan,
    analyse=analyse,
    view=StudyView(
        title="Which to choose: {}",
        describe=describe,
        charts=charts,
        conclusion=conclusion,
        has_own_times=True,
    ),
    document=_document,
    passed=_passed,
    runs_the_engines_job=True,
)
