"""The default experiment beside other work, and with an adapter that stalls now and then.

The conditions take turns, so that all of them meet the same hours of the machine.
"""

import argparse
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median, stdev

from adapterbench.experiment.experiment import Experiment
from adapterbench.experiment.loading import load_one
from adapterbench.runner import run_experiment
from adapterbench.schema.events import Event, Note, Report, Timed
from adapterbench.settings.layers import Layer
from adapterbench.stats.overhead import overall, paired_times
from adapterbench.stats.samples import BASE, Generation, by_category, with_arms
from benchmarks.common import DEFAULT_EXPERIMENT, print_table
from benchmarks.estimators import generations_of, ratio_of_sums
from benchmarks.neighbour import RHYTHMS, condition

STALL_S, SHARE = 0.2, 0.03
STALLED = " stalled"


@dataclass(frozen=True)
class Run:
    overhead: float
    half_width: float
    all_pairs: float
    """The overhead by plain sums, with nothing dropped."""
    undisturbed: float
    planted: float


def timing_alone(experiment: Experiment, report: Report) -> None:
    """The worker's job. Memory and quality say nothing here, and are left out."""
    from adapterbench.engines.transformers.passes.bench import set_up
    from adapterbench.engines.transformers.passes.counts import count_steps
    from adapterbench.engines.transformers.passes.timing import time_in_lockstep, warm_up_briefly

    stalls = [0]  # by generation

    def stall(*_: object) -> None:
        if random.random() < SHARE:
            stalls[-1] += 1
            until = time.perf_counter() + STALL_S
            while time.perf_counter() < until:
                pass

    def counting(event: Event) -> None:
        if isinstance(event, Timed):
            stalls.append(0)
        report(event)

    with set_up(experiment, report) as bench:
        warm_up_briefly(bench, report)
        count_steps(bench, report)
        if experiment.options_as(bool):
            layers = (m for name, m in bench.subject.model.named_modules() if "lora_A." in name)
            next(layers).register_forward_hook(stall)
        time_in_lockstep(bench, counting)
    report(Note(" ".join(map(str, stalls[:-1]))))


def one_run(name: str) -> Run | None:
    """None if the run gave no figure."""
    # An override, even an empty one, keeps the result out of the tracked folder.
    experiment = load_one(DEFAULT_EXPERIMENT, [Layer("benchmark", {})])
    experiment = replace(experiment, name="busy", options=name.endswith(STALLED))
    with condition(name.removesuffix(STALLED)):
        result = run_experiment(experiment, job="benchmarks.busy:timing_alone").result
    if not (sampling := result.generation_info.sampling):
        print(f"{name}: {result.run_info.error}", flush=True)
        return None
    everything = generations_of(result)
    generations = with_arms(everything, "adapter")
    estimate = overall(generations, "adapter")
    counts = next(text for text in result.run_info.warnings if text[0].isdigit())
    run = Run(
        overhead=estimate.value,
        half_width=estimate.half_width() or 0.0,
        all_pairs=100 * (fmean(map(ratio_of_sums, by_category(generations).values())) - 1),
        undisturbed=sampling.undisturbed or 0.0,
        planted=_planted(everything, list(map(int, counts.split()))),
    )
    print(f"{name}: {run}", flush=True)
    return run


def _planted(generations: Sequence[Generation], stalls: Sequence[int]) -> float:
    """The points that this run's stalls came to."""
    points = []
    for category, base in paired_times(generations, BASE).items():
        counted = zip(generations, stalls, strict=True)
        own = (n for g, n in counted if g.category == category and "adapter" in g.arms)
        points.append(100 * STALL_S * fmean(own) / base.total_time)
    return fmean(points)


def _row(name: str, attempts: Sequence[Run | None]) -> list[str]:
    runs = [run for run in attempts if run]
    row = [name, f"{len(runs)} of {len(attempts)}"]
    if len(runs) < 2:
        return row
    for values in ([run.overhead for run in runs], [run.all_pairs for run in runs]):
        row.append(f"{fmean(values):+.2f} ({stdev(values):.2f})")
    return [
        *row,
        f"{median(run.half_width for run in runs):.2f}",
        f"{fmean(run.undisturbed for run in runs):.0%}",
        f"{fmean(run.planted for run in runs):.2f}",
    ]


def main() -> None:
    names = ["calm", *RHYTHMS, f"calm{STALLED}", f"bursts{STALLED}"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--conditions", nargs="+", choices=names, default=names)
    options = parser.parse_args()
    found: dict[str, list[Run | None]] = {name: [] for name in options.conditions}
    for _ in range(options.runs):
        for name, runs in found.items():
            runs.append(one_run(name))
    headings = [
        "Machine",
        "Figures",
        "Mean (SD)",
        "All pairs",
        "Half-width",
        "Undisturbed",
        "Planted",
    ]
    print_table(headings, (_row(name, runs) for name, runs in found.items()))


if __name__ == "__main__":
    main()
