"""`compare` on the default model: a LoRA against its copy, a planted cost, and eight LoRAs' RAM."""

import argparse
from dataclasses import replace

from adapterbench.commands.compare.command import STUDY
from adapterbench.experiment.experiment import Experiment
from adapterbench.runner import run_experiment
from adapterbench.schema.events import Report
from adapterbench.settings.layers import Layer
from adapterbench.stats.samples import BASE
from adapterbench.views.text import interval
from benchmarks.common import DEFAULT_EXPERIMENT, print_table, watched_run

POINTS = 2.0
BRIEF = {"num_inference_runs": 1, "max_new_tokens": 4}
CHECKS = ("copy", "planted", "memory")


def planting(experiment: Experiment, report: Report) -> None:
    """The worker's job: the usual one, with a last candidate that spins on every token."""
    from adapterbench.commands.calibrate.analysis import spread_cost
    from adapterbench.commands.calibrate.passes import plant
    from adapterbench.engines.transformers.passes import passes_of_a_run, run_passes
    from adapterbench.engines.transformers.passes.bench import set_up
    from adapterbench.engines.transformers.passes.timing import time_once, warm_up

    with set_up(experiment, report) as bench:
        alone, costs = replace(bench, arms=bench.arms[:1]), {}
        warm_up(alone, 1, report)
        for category, group in bench.requests.items():
            once = time_once(alone, group[0])[0]
            costs[category] = spread_cost(
                "every token", POINTS / 100 * once.total(BASE), once.steps
            )
        bench.arms[-1] = plant(bench.arms[-1], costs, bench.timer)
        run_passes(bench, passes_of_a_run(bench), report)


def against_itself(check: str) -> list[object]:
    # An override, even an empty one, keeps the result out of the tracked folder.
    experiment = STUDY.plan([Layer("benchmark", {})], False, [str(DEFAULT_EXPERIMENT)] * 2)
    job = "benchmarks.compare:planting" if check == "planted" else None
    found = run_experiment(experiment, job=job, analyse=STUDY.analyse).result.comparison
    assert found
    second = found.candidates[1]
    return [check, second.change_pct, interval(second.change_ci_pct), second.verdict]


def peak_ram(*arguments: object) -> float:
    """MiB that the command and its worker held together."""
    settings = [f"--set={key}={value}" for key, value in BRIEF.items()]
    return watched_run(*arguments, *settings)[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=CHECKS)
    options = parser.parse_args()
    timings = [check for check in options.checks if check != "memory"] * options.runs
    print_table(["Check", "Change, %", "Interval", "Verdict"], map(against_itself, timings))
    if "memory" in options.checks:
        one = peak_ram(DEFAULT_EXPERIMENT, '--set=arms=["adapter"]')
        eight = peak_ram("compare", *[DEFAULT_EXPERIMENT] * 8)
        print(
            f"\nPeak RAM: one LoRA {one:.0f} MiB, eight {eight:.0f} MiB, {eight / one:.2f} times."
        )


if __name__ == "__main__":
    main()
