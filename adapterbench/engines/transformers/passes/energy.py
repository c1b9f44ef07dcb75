"""The energy pass. Counters are too slow for steps, so the arms take turns in blocks of seconds."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from statistics import fmean

from adapterbench.engines.transformers.arms import Arm
from adapterbench.engines.transformers.passes.bench import Bench
from adapterbench.engines.transformers.passes.meters import ESTIMATE, Meter
from adapterbench.engines.transformers.tensors import count_parameters
from adapterbench.errors import InputError
from adapterbench.experiment.arms import ArmSpec
from adapterbench.experiment.sources import Sources
from adapterbench.schema.events import EnergyMeasured, Note, Progress, Report, Timed
from adapterbench.schema.generation import Amount, ArmEnergy, Consumption, Energy
from adapterbench.schema.sections import EstimatedOverhead
from adapterbench.stats.energy import (
    JOULES_PER_KWH,
    SHORTEST_WINDOW_S,
    Round,
    Window,
    energy_overhead,
    mean_joules,
    sound_part,
)
from adapterbench.stats.estimate import significant
from adapterbench.stats.samples import BASE
from adapterbench.worker.timing.goals import Counts, Goal
from adapterbench.worker.timing.loop import Lineup, time_arms
from adapterbench.worker.timing.rule import StoppingRule
from adapterbench.worker.timing.turns import AfterEachStep, Request, StepCallbacks, StopRun

# The name of an extra job among the arms: the subject's run, cut off after its first stage.
_FIRST_STAGE = "first stage"
_TOO_BRIEF = "It was too brief for the counter, and runs only once."
_IN_THE_NOISE = "It is too small a part of a run to tell from noise. Raise max_new_tokens."


@dataclass(frozen=True)
class _RoundsIfCounterWorks(Goal):
    """Asks for `count` rounds, but for no second one if the counter stood still in the first."""

    count: int
    component: str

    def rounds(self, inputs: Counts, timed: Sequence[Timed]) -> Counts:
        windows = [window for event in timed for window in event.outputs.values()]
        counter_works = any(window.sound(self.component) for window in windows)
        return dict.fromkeys(inputs, self.count if counter_works else 1)


def measure_energy(bench: Bench, report: Report) -> None:
    meter = bench.meter
    settings = bench.experiment.settings
    if meter.main in meter.lacking:
        _give_up(meter, report)
        return
    requests = [group[0] for group in bench.requests.values()]

    jobs = {arm.name: (arm, StepCallbacks()) for arm in bench.arms}
    first_stage, *later_stages = bench.workload.stages
    if later_stages:
        last_phase = bench.workload.stages[first_stage][-1]
        cut_short = AfterEachStep(lambda phase: phase == last_phase)
        jobs[_FIRST_STAGE] = bench.subject, cut_short

    def run_block(name: str, _: Request) -> tuple[dict[str, float], Window]:
        arm, callbacks = jobs[name]
        # Each block runs on a new copy, as in timing, so that no accident of memory layout lasts.
        job = partial(_run_all, arm.copy(), requests, callbacks)
        window = _measure_block(meter, job, settings.energy_block_s, runs_in_job=len(requests))
        return {"run": window.seconds / window.runs}, window

    lineup = Lineup.in_blocks(bench.experiment, list(map(ArmSpec, jobs)), run_block, bench.device)
    rule = StoppingRule(_RoundsIfCounterWorks(settings.energy_rounds, meter.main))
    # A block runs every category itself, so the loop gets one request that stands for all.
    placeholder = Request(category="all", index=0, size=1, payload=None)
    timed = time_arms(lineup, {"all": [placeholder]}, rule, report, "energy")
    rounds: list[Round] = [event.outputs for event in timed]
    components, sound = sound_part(rounds)
    windows = [window for by_arm in rounds for window in by_arm.values()]
    for name in {name for window in windows for name in window.joules}:
        if name not in components:
            why = f"The {name} counter stood still or jumped. Check its driver."
            meter.lacking.setdefault(name, why)
    if meter.main not in components or not sound:
        _give_up(meter, report)
        return

    delivered = fmean(request.load.delivers for request in requests)
    arms = {}
    for arm in bench.arms:
        figures = dict(_consumption(meter, mean_joules(sound, arm.name, components), delivered))
        if arm.name != BASE:
            figures |= dict(
                EstimatedOverhead.from_estimate(energy_overhead(sound, arm.name, BASE, components))
            )
        arms[arm.name] = ArmEnergy(**figures)
    left_out = [why for name, why in meter.lacking.items() if name not in components]
    reason = " ".join(["Some of the machine is left out.", *left_out]) if left_out else None
    stages = _stages_of_setup(bench, components, report)
    stages |= _stages_of_a_run(bench, sound, bench.subject.name, components, requests)
    energy = Energy(source=meter.source, reason=reason, rounds=len(sound), arms=arms)
    report(EnergyMeasured(energy, stages))


def _give_up(meter: Meter, report: Report) -> None:
    """Reports that there are no energy figures, and why."""
    why = meter.lacking.get(meter.main, f"No counter was found for the {meter.main}.")
    reason = f"{why} {ESTIMATE}" if meter.source == "measured" else why
    report(EnergyMeasured(Energy(reason=reason)))
    report(Note(f"Energy has no figures. {reason}"))


def _measure_block(
    meter: Meter, job: Callable[[], object], seconds: float, runs_in_job: int = 1
) -> Window:
    """Repeats a whole job until `seconds` have passed, and returns what the meter saw."""
    jobs = 0
    with meter.window() as window:
        until = meter.clock() + seconds
        while not jobs or meter.clock() < until:
            job()
            jobs += 1
    window.runs = jobs * runs_in_job
    return window


def _run_all(arm: Arm, requests: Sequence[Request], callbacks: StepCallbacks) -> None:
    for request in requests:
        with suppress(StopRun):
            arm.run(arm.model, request, callbacks)


def _stages_of_a_run(
    bench: Bench, rounds: list[Round], arm: str, components: list[str], requests: list[Request]
) -> dict[str, Consumption]:
    """Returns the energy of each stage of a run, such as prefill and decode.

    A task has one stage or two. The second is found as a whole run less the first.
    """
    whole = mean_joules(rounds, arm, components)
    parts = [whole]
    if _FIRST_STAGE in rounds[0]:
        first = mean_joules(rounds, _FIRST_STAGE, components)
        parts = [first, {name: whole[name] - first[name] for name in components}]
    stages = {}
    for place, (stage, joules) in enumerate(zip(bench.workload.stages, parts, strict=True)):
        volume = fmean(request.load.volumes[stage] for request in requests)
        stages[stage] = _consumption(bench.meter, joules, volume)
        if place > 0:
            bounds = energy_overhead(rounds, arm, _FIRST_STAGE, components).interval()
            if not bounds or bounds[0] <= 0 or min(joules.values()) <= 0:
                stages[stage] = Consumption(reason=_IN_THE_NOISE)
    return stages


def _stages_of_setup(bench: Bench, components: list[str], report: Report) -> dict[str, Consumption]:
    """Returns the energy of loading the data, preprocessing it, and loading the model.

    The first two are repeated until they fill a block. Loading the model was measured as it ran.
    """
    workload = bench.workload
    meter = bench.meter
    experiment = bench.experiment
    sources = Sources(experiment.settings, experiment.layers, experiment.root)
    models = [arm.model for arm in bench.arms]

    def figures(window: Window, volume: float) -> Consumption:
        if window.seconds < SHORTEST_WINDOW_S:
            return Consumption(reason=_TOO_BRIEF)
        if not all(map(window.sound, components)):
            return Consumption(reason="A counter stood still or jumped. Run it again.")
        return _consumption(meter, window.per_run(components), volume)

    def repeated(job: Callable[[], object], volume: float) -> Consumption:
        report(Progress("energy"))
        try:
            return figures(_measure_block(meter, job, experiment.settings.energy_block_s), volume)
        except InputError:
            return Consumption(reason="Its files are not on the machine that measured.")

    return {
        "load_dataset": repeated(
            lambda: (sources.prompts(), sources.attachments()), experiment.input_count
        ),
        "preprocess_dataset": repeated(
            lambda: workload.requests(models, lambda event: None), sum(bench.prompt_counts.values())
        ),
        "load_model": figures(bench.loading, count_parameters(workload.model.parameters())),
    }


def _consumption(meter: Meter, joules: Mapping[str, float], volume: float) -> Consumption:
    total = sum(joules.values())
    return Consumption(
        **dict(_amount(total)),
        source=meter.source,
        per_kwh=significant(volume * JOULES_PER_KWH / total) if total > 0 else None,
        by_component={name: _amount(part) for name, part in joules.items()},
    )


def _amount(joules: float) -> Amount:
    return Amount(joules=significant(joules), kwh=significant(joules / JOULES_PER_KWH))
