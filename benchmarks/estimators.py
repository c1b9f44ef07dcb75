"""What simpler estimators make of a saved result's raw times."""

from collections.abc import Callable
from statistics import fmean, median

from adapterbench import load
from adapterbench.schema.result import Result
from adapterbench.stats.overhead import overall
from adapterbench.stats.samples import Generation, by_category


def generations_of(result: Result) -> list[Generation]:
    """In the order in which they ran, ready to be analysed again."""
    lockstep = (result.run_info.benchmark_config or {}).get("pairing") == "step"
    found = {}
    for name, category in result.generation_info.by_category.items():
        for index, sample in enumerate(category.samples):
            for run in sample.individual_runs:
                if run.order is not None:
                    times = run.slice_times or {
                        phase: {arm: [[t] for t in steps] for arm, steps in by_arm.items()}
                        for phase, by_arm in run.step_times.items()
                    }
                    # An arm that sat this generation out has no steps.
                    times = {
                        phase: {arm: steps for arm, steps in by_arm.items() if steps}
                        for phase, by_arm in times.items()
                    }
                    size = sample.padded_tokens or sample.prompt_tokens or 1
                    waits = {
                        phase: {arm: dict(lost) for arm, lost in by_arm.items()}
                        for phase, by_arm in (run.waits or {}).items()
                    }
                    found[run.order] = Generation(name, index, size, times, lockstep, waits=waits)
    return [found[order] for order in sorted(found)]


def ratio_of_sums(group: list[Generation]) -> float:
    return sum(g.total("adapter") for g in group) / sum(g.total("base") for g in group)


def median_of_step_ratios(group: list[Generation]) -> float:
    return median(
        sum(adapter) / sum(base)
        for generation in group
        for by_arm in generation.times.values()
        for adapter, base in zip(by_arm["adapter"], by_arm["base"], strict=True)
    )


def alternatives(path: str) -> dict[str, float]:
    generations = generations_of(load(path))

    def percent(ratio: Callable[[list[Generation]], float]) -> float:
        return 100 * (fmean(map(ratio, by_category(generations).values())) - 1)

    return {
        "adapterbench": overall(generations, "adapter").value,
        "ratio of sums": percent(ratio_of_sums),
        "median of step ratios": percent(median_of_step_ratios),
    }
