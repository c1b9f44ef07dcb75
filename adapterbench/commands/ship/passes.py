"""The workers that time and score the forms, as many at once as fit in memory."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from adapterbench.answers.questions import Generated
from adapterbench.commands.ship.events import FitsAlone, Glanced, ShipOptions
from adapterbench.commands.ship.first_look import (
    is_in_full,
    limit_of_the_look,
    questions_for_the_look,
)
from adapterbench.commands.ship.served import measure_served_forms, score_served_forms
from adapterbench.engines.transformers.arms.methods import virtual_tokens
from adapterbench.engines.transformers.passes import PASSES, Pass, run_passes
from adapterbench.engines.transformers.passes.answers import measure_answers, questions_of, score_on
from adapterbench.engines.transformers.passes.bench import Bench, Loaded, load_base, set_up
from adapterbench.engines.transformers.passes.gaps import Gap, measure_rounding
from adapterbench.engines.transformers.passes.isolation import load_with_scales
from adapterbench.engines.transformers.passes.memory import measure_memory
from adapterbench.engines.transformers.passes.untimed import untimed
from adapterbench.engines.transformers.tasks.interface import Answering, Workload
from adapterbench.engines.transformers.tensors import count_parameters
from adapterbench.errors import InputError
from adapterbench.experiment.arms import ADAPTER, ArmSpec
from adapterbench.experiment.experiment import Experiment
from adapterbench.schema.events import (
    Event,
    Forecast,
    MemoryRead,
    Note,
    Progress,
    Report,
    Scored,
    Staged,
)
from adapterbench.schema.generation import Answers, Quality
from adapterbench.stats.samples import BASE

# The most memory that a form's own weights take, by its transform (others count as quantized), and
# the most that building a form takes for a moment. All are multiples of the size of the
# unquantized base.
_HELD = {"cut_to_rank": 0.05, "as_lora": 0.05, "merged_unquantized": 1, "merged_dequantized": 1}
_HELD_IF_QUANTIZED = 0.5
_NEEDED_TO_BUILD = 2

_USABLE_SHARE_OF_FREE_MEMORY = 0.8
_FEW_PROMPTS = 3


def ship(experiment: Experiment, to_parent: Report) -> None:
    """Measures the forms in transformers, a group at a time, and then those in a server."""

    def report(event: Event) -> None:
        """Leaves out forecasts: timing is too small a part of this study to predict the wait."""
        if not isinstance(event, Forecast):
            to_parent(event)

    options = experiment.options_as(ShipOptions)
    # For a server, the adapter in transformers is only the reference for the answers.
    is_timed = experiment.settings.engine == "transformers"
    loaded = load_with_scales(experiment, report) if is_timed else load_base(experiment, report)
    if problem := loaded.workload.why_not_as_trained:
        raise InputError(f"Nothing can be shipped: {problem}")
    base, adapter, *forms = experiment.arms
    groups = _groups(forms, loaded.workload)
    if len(groups) > 1:
        cause = "The forms do not fit in memory together"
        report(Note(f"{cause}, so they ran in {len(groups)} groups, each with the base."))
    passes: set[Pass] = PASSES.keys() - {"answers", "energy"} if is_timed else {"outputs"}
    for place, group in enumerate(groups):
        loaded.workload.experiment = replace(experiment, study_arms=[base, adapter, *group])
        with set_up(loaded.workload.experiment, report, loaded=loaded) as bench:
            run_passes(_comparing_few_prompts(bench), passes, report)
            _score(bench if place == 0 else replace(bench, arms=bench.arms[2:]), report)
        del bench
    if options.served:
        # This comes last, so the adapter may be merged into the base's own weights.
        gc.collect()
        loaded.workload.experiment = experiment
        measure_served_forms(loaded, report)


def _score(bench: Bench, report: Report) -> None:
    """Scores some of the arms on all rows, and the others on those of the first look."""
    experiment, workload = bench.experiment, bench.workload
    in_full = [arm for arm in bench.arms if is_in_full(experiment, arm.name)]
    others = [arm for arm in bench.arms if not is_in_full(experiment, arm.name)]
    # The base's loss shows what the training gained, and costs far less than its long answers.
    base = [arm for arm in others if arm.name == BASE]
    # A served form has no loss, and so it is judged by how far its marks are above the base's.
    needs_the_bases_marks = bool(experiment.options_as(ShipOptions).served)
    glanced = [arm for arm in others if arm.name != BASE or needs_the_bases_marks]
    outputs: dict[str, Generated] = {}

    def keeping_outputs(event: Event) -> None:
        if isinstance(event, Generated):
            outputs[event.arm] = event
        report(event)

    if in_full:
        chosen = replace(bench, arms=[*base, *in_full], base_answers=not base)
        measure_answers(chosen, keeping_outputs)
    if not (glanced and isinstance(workload, Answering)):
        return

    def as_glances(event: Event) -> None:
        if isinstance(event, Generated):
            report(Glanced(event))
        elif not isinstance(event, Answers):
            report(event)

    virtual = max(virtual_tokens(arm.model) for arm in bench.arms)
    questions = questions_of(workload, virtual, lambda event: None)
    if few := questions_for_the_look(experiment, questions):
        limit = limit_of_the_look(experiment, outputs.get(ADAPTER))
        workload.experiment = experiment.changed(answer_max_tokens=limit)
        with untimed():
            score_on(replace(bench, arms=glanced), workload, few, as_glances)
        workload.experiment = experiment


def score_in_full(experiment: Experiment, report: Report) -> None:
    """Scores on all rows the models that `in_full` names. This is a worker's job."""
    options = experiment.options_as(ShipOptions)
    for arm in experiment.arms:
        if arm.name in options.in_full:
            with set_up(experiment, lambda event: None, only=arm) as bench:
                if bench.arms:
                    measure_answers(bench, report)
            del bench
            gc.collect()
    score_served_forms(experiment, report)


def _comparing_few_prompts(bench: Bench) -> Bench:
    """Returns a bench that compares outputs on few prompts, if there are answers to judge by.

    A few are enough to see whether an output moved.
    """
    return replace(bench, prompts_to_compare=_FEW_PROMPTS) if bench.experiment.examples else bench


def _groups(forms: Sequence[ArmSpec], workload: Workload) -> list[list[ArmSpec]]:
    """Splits the forms, in order, into groups that should fit in memory beside the base."""
    base = workload.model
    base_bytes = count_parameters(base.parameters()) * next(base.parameters()).element_size()
    usable_bytes = _USABLE_SHARE_OF_FREE_MEMORY * workload.device.free_bytes()
    room = usable_bytes / base_bytes - _NEEDED_TO_BUILD
    groups: list[list[ArmSpec]] = [[]]
    for form in forms:
        held = sum(_HELD.get(f.transform or "", _HELD_IF_QUANTIZED) for f in [*groups[-1], form])
        if groups[-1] and held > room:
            groups.append([])
        groups[-1].append(form)
    return groups


@dataclass(frozen=True)
class _Reference:
    """What the adapter predicts, kept in RAM while the form takes the card."""

    examples: list[Any]
    rows: list[Tensor]
    rounding: Gap | None
    """How far rounding alone moves those predictions."""


def score_alone(experiment: Experiment, to_parent: Report) -> None:
    """Weighs and scores a form that does not fit in memory beside the base. It cannot be timed.

    The form is built over the base's own weights, and compared with the adapter. This is a
    worker's job.
    """

    def report(event: Event) -> None:
        """Leaves out the logs of the stages, which are those of the main worker."""
        if not isinstance(event, MemoryRead | Staged):
            to_parent(event)

    [spec] = (
        arm for arm in experiment.arms if arm.name == experiment.options_as(ShipOptions).alone
    )
    loaded = load_base(experiment, lambda event: None)
    reference = _predictions_of_the_adapter(experiment, loaded, report)
    gc.collect()
    with set_up(experiment, report, only=spec, loaded=loaded) as bench:
        if not bench.arms:
            # The reason has been reported.
            return
        measure_memory(bench.arms, bench.requests, bench.device, report)
        _compare(bench, reference, report)
        run_passes(bench, {"counts", "answers"}, report)
    report(FitsAlone(spec.name))


def _predictions_of_the_adapter(
    experiment: Experiment, loaded: Loaded, report: Report
) -> _Reference:
    report(Progress("quality"))
    workload = loaded.workload
    base_and_adapter = replace(experiment, study_arms=experiment.arms[:2])
    workload.experiment = base_and_adapter
    with set_up(base_and_adapter, lambda event: None, loaded=loaded) as bench, untimed():
        adapter = bench.subject.model
        examples = list(_comparing_few_prompts(bench).inputs_to_compare())
        rows = [workload.predict(adapter, example).cpu() for example in examples]
        rounding = measure_rounding(workload, adapter, examples)
        return _Reference(examples=examples, rows=rows, rounding=rounding)


def _compare(bench: Bench, reference: _Reference, report: Report) -> None:
    """Reports how far the form's predictions are from the adapter's."""
    [arm] = bench.arms
    gap = Gap(bench.workload)
    with untimed():
        for example, rows in zip(reference.examples, reference.rows, strict=True):
            report(Progress("quality"))
            gap.add(bench.workload.predict(arm.model, example), rows)
    difference = gap.difference_given(reference.rounding)
    report(Scored({arm.name: Quality(compared=bench.workload.output, against_adapter=difference)}))
