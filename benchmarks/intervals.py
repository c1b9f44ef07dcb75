"""Checks that a figure and its 95% interval hold, on a calm machine and on a busy one.

The functions that need torch import it themselves, since the parent of a run goes without it.
"""

import gc
import multiprocessing
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, median
from typing import Any

from adapterbench.errors import TooBusy
from adapterbench.experiment.experiment import Experiment
from adapterbench.experiment.loading import load_one
from adapterbench.runner import run_experiment
from adapterbench.schema.events import Event, Measurements, Note, Report, Timed
from adapterbench.settings.layers import Layer
from adapterbench.stats.estimate import Estimate
from adapterbench.stats.overhead import overall, paired_times
from adapterbench.stats.samples import BASE, Generation, with_arms
from benchmarks.harness import (
    DEFAULT_EXPERIMENT,
    RHYTHMS,
    Table,
    count_holding,
    judged,
    main,
    mean_and_sd,
    median_half_width,
    neighbour,
    product,
    repeats,
    scratch_suite,
    sd,
    spin,
)
from benchmarks.precision import generations_of, overhead_by, ratio_of_sums
from benchmarks.small_model import save_small_model, write_experiment

STALL_S = 0.2
STALLED_SHARE = 0.03
STALLED = "-stalled"


def coverage(
    trials: int = 100,
    by_need: bool = False,
    conditions: Sequence[str] = ("calm", "bursts"),
    model_id: str = "",
) -> None:
    """Counts how often a control's interval holds zero, on a small model.

    With --by-need it is timed as in a suite, until the interval is within 2 points. --model-id
    names a real model in its place, which gets one short prompt so that a trial takes seconds.

    Each trial is a new process that loads the model and builds its arms. It is forked from one
    that has imported torch, which would otherwise take most of the time.
    """
    _import_what_a_trial_needs()
    gc.freeze()
    aim = "90% of the intervals hold zero, with a half-width of at most 2.8 times the SD"
    table = Table("Machine", "Hold zero", "Mean (SD)", "Half-width", aim=aim)
    pool = multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1)
    with scratch_suite() as suite, pool:
        # A child makes the model too, since threads that torch has started do not survive a fork.
        model: Any = model_id or pool.apply(save_small_model, [suite / "model"])
        # A suite that sets its own number of runs is not timed by need.
        length: dict[str, Any] = {"max_new_tokens": 8, "num_inference_runs": 3}
        if by_need:
            # A shorter generation would be rehearsed, which doubles the wait.
            length = {"max_new_tokens": 100}
        if model_id:
            length |= {"max_new_tokens": 8, "prompts": {"short": ["The capital of France is"]}}
        folder = write_experiment(suite / "control", model, arms=["control"], **length)
        for condition in conditions:
            with neighbour(condition, at_most_s=120 * trials):
                attempts = [pool.apply(_time_a_control, [folder]) for _ in repeats(trials)]
            estimates = [estimate for estimate in attempts if estimate]
            if not estimates:
                table.add(condition, judged("No trial gave a figure", met=False), "", "")
                continue
            values = [estimate.value for estimate in estimates]
            intervals = [estimate.interval() for estimate in estimates]
            held, half_width = count_holding(0, intervals), median_half_width(intervals)
            table.add(
                condition,
                judged(f"{held} of {len(estimates)}", met=held >= 0.9 * len(estimates)),
                mean_and_sd(values),
                judged(f"{half_width:.2f}", met=half_width <= 2.8 * sd(values)),
            )


def _import_what_a_trial_needs() -> None:
    import transformers

    import adapterbench.engines.transformers.passes  # noqa: F401
    from adapterbench.engines.transformers.arms.quantizer import import_what_peft_will

    # transformers imports these on first use.
    for name in ("LlamaForCausalLM", "PreTrainedTokenizerFast"):
        getattr(transformers, name)
    import_what_peft_will()


def _time_a_control(folder: Path) -> Estimate | None:
    from adapterbench.engines.transformers.passes.bench import set_up
    from adapterbench.engines.transformers.passes.timing import time_in_lockstep, warm_up

    measured = Measurements()
    try:
        with set_up(replace(load_one(folder), is_in_a_suite=True), measured.add) as bench:
            warm_up(bench, 1, measured.add)
            time_in_lockstep(bench, measured.add)
    except TooBusy:
        return None
    return overall(measured.generations, "control")


def planted(runs: int = 5, condition: str = "calm", settings: Sequence[str] = ()) -> None:
    """Runs `calibrate` with any KEY=VALUE settings, and averages the errors of its costs."""
    sets = [f"--set={setting}" for setting in settings]
    with neighbour(condition):
        found = [product("calibrate", *sets).json for _ in repeats(runs)]
    for run in found:
        if run["error"]:
            print(f"A run gave no figures: {run['error']}")
    aim = "an error within 0.5 points or a tenth of the cost"
    table = Table("Cost", "Planted, %", "Recovered, %", "Error (SD)", aim=aim)
    for checks in zip(*(run["checks"] for run in found if run["checks"]), strict=True):
        errors = [check["overhead_pct"] - check["planted_pct"] for check in checks]
        cost = fmean(check["planted_pct"] for check in checks)
        table.add(
            checks[0]["name"],
            f"{cost:+.2f}",
            f"{cost + fmean(errors):+.2f}",
            judged(mean_and_sd(errors), met=abs(fmean(errors)) <= max(0.5, cost / 10)),
        )
    print(f"\nPassed: {sum(run['passed'] for run in found)} of {runs}.")
    print("Smallest detectable, %:", *(run["smallest_detectable_pct"] for run in found))


@dataclass(frozen=True)
class BusyRun:
    overhead: float
    half_width: float
    all_pairs: float
    """The overhead by plain sums, with nothing left out."""
    undisturbed: float
    planted: float
    """The points that the stalls came to."""


def busy(
    runs: int = 5,
    conditions: Sequence[str] = ("calm", *RHYTHMS, "calm-stalled", "bursts-stalled"),
) -> None:
    """Times the default experiment beside other work.

    In a condition that ends in "-stalled", the adapter stalls for 200 ms on 3% of its steps.
    """
    attempts: dict[str, list[BusyRun | None]] = {name: [] for name in conditions}
    # The conditions take turns, so that all of them meet the same hours of the machine.
    for _ in repeats(runs):
        for name in conditions:
            attempts[name].append(_run_beside(name))
    found = {name: [run for run in tried if run] for name, tried in attempts.items()}
    means = {name: fmean(run.overhead for run in done) for name, done in found.items() if done}

    headings = ["Machine", "Figures", "Mean (SD)", "All pairs", "Half-width", "Undisturbed"]
    aim = "a mean within 0.5 of the calm one, an SD of at most 0.6, and stalls found within 25%"
    table = Table(*headings, "Planted", "Found", aim=aim)
    for name, done in found.items():
        if not done:
            table.add(name, f"0 of {runs}")
            continue
        overheads = [run.overhead for run in done]
        mean, stall_cells = mean_and_sd(overheads), []
        if name.endswith(STALLED):
            cost = fmean(run.planted for run in done)
            stall_cells.append(f"{cost:.2f}")
            if (unstalled := name.removesuffix(STALLED)) in means:
                rise = means[name] - means[unstalled]
                stall_cells.append(judged(f"{rise:.2f}", met=abs(rise - cost) <= cost / 4))
        else:
            shift = means[name] - means.get("calm", means[name])
            mean = judged(mean, met=abs(shift) <= 0.5 and sd(overheads) <= 0.6)
        table.add(
            name,
            f"{len(done)} of {runs}",
            mean,
            mean_and_sd([run.all_pairs for run in done]),
            f"{median(run.half_width for run in done):.2f}",
            f"{fmean(run.undisturbed for run in done):.0%}",
            *stall_cells,
        )


def _run_beside(name: str) -> BusyRun | None:
    """Returns the figures of one run in a condition, or None if it gave none."""
    # An override, even an empty one, keeps the result out of results/.
    experiment = load_one(DEFAULT_EXPERIMENT, [Layer("benchmark", {})])
    experiment = replace(experiment, name="busy", options=name.endswith(STALLED))
    with neighbour(name.removesuffix(STALLED)):
        result = run_experiment(experiment, job="benchmarks.intervals:time_with_stalls").result
    sampling = result.generation_info.sampling
    if not sampling:
        print(f"{name}: {result.run_info.error}", flush=True)
        return None
    everything = generations_of(result)
    generations = with_arms(everything, "adapter")
    estimate = overall(generations, "adapter")
    counts = next(text for text in result.run_info.warnings if text[0].isdigit())
    run = BusyRun(
        overhead=estimate.value,
        half_width=estimate.half_width() or 0.0,
        all_pairs=overhead_by(ratio_of_sums, generations),
        undisturbed=sampling.undisturbed or 0.0,
        planted=_points_of_stalls(everything, [int(count) for count in counts.split()]),
    )
    print(f"{name}: {run}", flush=True)
    return run


def time_with_stalls(experiment: Experiment, report: Report) -> None:
    """Does the timing of a run in the worker, and notes the stalls of each generation."""
    from adapterbench.engines.transformers.passes.bench import set_up
    from adapterbench.engines.transformers.passes.counts import count_steps
    from adapterbench.engines.transformers.passes.timing import time_in_lockstep, warm_up_briefly

    stalls = [0]

    def stall(*_: object) -> None:
        if random.random() < STALLED_SHARE:
            stalls[-1] += 1
            spin(STALL_S)

    def report_and_count(event: Event) -> None:
        if isinstance(event, Timed):
            stalls.append(0)
        report(event)

    wants_stalls = experiment.options_as(bool)
    with set_up(experiment, report) as bench:
        warm_up_briefly(bench, report)
        count_steps(bench, report)
        if wants_stalls:
            layers = (m for name, m in bench.subject.model.named_modules() if "lora_A." in name)
            next(layers).register_forward_hook(stall)
        time_in_lockstep(bench, report_and_count)
    report(Note(" ".join(map(str, stalls[:-1]))))


def _points_of_stalls(generations: Sequence[Generation], stalls: Sequence[int]) -> float:
    points = []
    for category, base in paired_times(generations, BASE).items():
        counts = [
            count
            for generation, count in zip(generations, stalls, strict=True)
            if generation.category == category and "adapter" in generation.arms
        ]
        points.append(100 * STALL_S * fmean(counts) / base.total_time)
    return fmean(points)


if __name__ == "__main__":
    main(coverage, planted, busy)
