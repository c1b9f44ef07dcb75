"""The worker for a form that does not fit in memory beside the base, and so cannot be timed.

It builds the form over the base's own weights, and weighs and scores it.
"""

import gc
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from adapterbench.experiment import Experiment
from adapterbench.schema.generation import Quality
from adapterbench.schema.messages import Event, MemoryRead, Progress, Report, Scored, Staged
from adapterbench.studies.ship.events import FitsAlone
from adapterbench.studies.ship.passes import with_prompts_to_compare
from adapterbench.worker.passes.answers import measure_answers
from adapterbench.worker.passes.bench import Bench, Loaded, load_base, set_up
from adapterbench.worker.passes.counts import count_steps
from adapterbench.worker.passes.gaps import Gap, measure_rounding
from adapterbench.worker.passes.memory import measure_memory
from adapterbench.worker.passes.untimed import untimed


@dataclass(frozen=True)
class _Reference:
    """What the adapter predicts, kept in RAM while the form takes the card."""

    examples: list[Any]
    rows: list[Tensor]
    rounding: Gap | None


def score_alone(experiment: Experiment, to_parent: Report) -> None:
    """Weighs and scores the form named in the options, and compares it with the adapter."""

    def report(event: Event) -> None:
        """Leaves out the logs of the stages, which are those of the main worker."""
        if not isinstance(event, MemoryRead | Staged):
            to_parent(event)

    [spec] = (arm for arm in experiment.arms if arm.name == experiment.options["form"])
    loaded = load_base(experiment, lambda event: None)
    reference = _predictions_of_the_adapter(experiment, loaded, report)
    gc.collect()
    with set_up(experiment, report, only=spec, loaded=loaded) as bench:
        if not bench.arms:
            # The reason has been reported.
            return
        measure_memory(bench.arms, bench.requests, bench.device, report)
        count_steps(bench, report)
        _compare(bench, reference, report)
        measure_answers(bench, report)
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
        examples = list(workload.evaluation_inputs(with_prompts_to_compare(bench).requests))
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
