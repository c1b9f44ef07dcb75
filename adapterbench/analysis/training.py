"""The figures of training steps, for any arms."""

import math
from collections.abc import Sequence
from statistics import stdev

from scipy.special import stdtrit

from adapterbench.experiment.arms import ArmSpec
from adapterbench.experiment.experiment import Experiment
from adapterbench.schema.events import Measurements, OutOfMemory, Skipped, TrainingWeighed
from adapterbench.schema.training import Training, TrainingArm, TrainingPhase
from adapterbench.stats.change import Interval
from adapterbench.stats.estimate import significant
from adapterbench.stats.overhead import paired_times
from adapterbench.stats.samples import Generation


def training_figures(experiment: Experiment, measured: Measurements) -> Training:
    """Returns the training section of a result.

    An arm is compared with full fine-tuning, or without that with the first arm. A control is
    compared with its twin, which is the first arm with the same adapter.
    """
    arms = {spec.name: _untimed(spec, measured) for spec in experiment.arms[1:]}
    steps = measured.generations
    timed = [spec for spec in experiment.arms if steps and spec.name in steps[0].arms]
    for spec in timed:
        twin = next(other for other in timed if other.adapter is spec.adapter)
        reference = next((other for other in timed if not other.adapter), timed[0])
        arm = arms[spec.name]
        against = reference if twin is spec else twin
        _add_times(arm, steps, spec.name, against.name)
        _add_rates(arm, experiment, steps[0])
        arm.losses = [significant(event.outputs[spec.name]) for event in measured.timed()]
    return Training(steps=len(steps), arms=arms)


def _untimed(spec: ArmSpec, measured: Measurements) -> TrainingArm:
    """Returns an arm with only what needs no timing: its memory, or why it is skipped."""
    weighed = measured.last(TrainingWeighed, spec.name)
    skipped = measured.last(Skipped, spec.name)
    memory = dict(weighed.memory) if weighed else {}
    return TrainingArm(
        **memory,
        skipped=skipped.skipped if skipped else spec.skipped,
        out_of_memory=isinstance(skipped, OutOfMemory),
    )


def _add_times(arm: TrainingArm, steps: Sequence[Generation], name: str, reference: str) -> None:
    [paired] = paired_times(steps, name, reference).values()

    for phase, time in paired.times.items():
        raw = [round(sum(map(sum, step.times[phase][name])), 7) for step in steps]
        arm.step_times[phase] = raw
        arm.phases[phase] = TrainingPhase(
            time=significant(time), time_ci=_interval_around(time, raw)
        )
    if name != reference:
        arm.against = reference
        arm.set_change(paired.total.as_change())
        for phase, estimate in paired.phases.items():
            arm.phases[phase].set_change(estimate.as_change())
    arm.step_time = significant(paired.total_time)
    arm.step_time_ci = _interval_around(paired.total_time, [step.total(name) for step in steps])


def _add_rates(arm: TrainingArm, experiment: Experiment, step: Generation) -> None:
    settings = experiment.settings
    seconds = arm.step_time or math.inf
    samples = settings.batch_size * settings.gradient_accumulation_steps
    arm.samples_per_second = significant(samples / seconds)
    arm.tokens_per_second = significant(step.size / seconds) if step.size else None


def _interval_around(time: float, samples: Sequence[float]) -> Interval | None:
    if len(samples) < 2:
        return None
    half = stdtrit(len(samples) - 1, 0.975) * stdev(samples) / math.sqrt(len(samples))
    return significant(max(time - half, 0)), significant(time + half)
