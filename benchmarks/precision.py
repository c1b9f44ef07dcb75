"""Checks that lockstep scatters less than plain timing, and gives the same answer.

The functions that need torch import it themselves, so that reading a result stays quick.
"""

import gc
import json
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np
import psutil
from scipy.special import stdtrit

from adapterbench import load
from adapterbench.experiment.loading import load_one
from adapterbench.schema.result import Result
from adapterbench.settings.layers import Layer
from adapterbench.stats.estimate import Estimate
from adapterbench.stats.overhead import overall
from adapterbench.stats.samples import Generation, by_category, with_arms
from benchmarks.harness import (
    DEFAULT_EXPERIMENT,
    OUTPUT,
    Table,
    count_holding,
    in_fresh_process,
    judged,
    main,
    mean_and_sd,
    median_half_width,
    neighbour,
    product,
    repeats,
    scratch_suite,
    sd,
)
from benchmarks.small_model import DORA, LORA, PREFIX, PROMPTS, save_small_model, write_experiment

LOG = OUTPUT / "precision.jsonl"
WHOLE_PAIRS_PER_BLOCK = 4
Run = dict[str, Any]


def scatter(
    runs: int = 10,
    methods: Sequence[str] = ("step", "sequential", "run"),
    conditions: Sequence[str] = ("calm", "bursts"),
) -> None:
    """Times the default experiment in three ways, in fresh processes.

    "step" is lockstep, and "run" pairs whole generations. "sequential" times the base and then
    the adapter, in the wall time that "step" took. A second call goes on from the runs in
    benchmarks/output/precision.jsonl. Delete that file to start again.
    """
    OUTPUT.mkdir(exist_ok=True)
    log = [json.loads(line) for line in LOG.read_text().splitlines()] if LOG.exists() else []
    methods = ["step", *(method for method in methods if method != "step")]
    # The methods take turns, so that all of them meet the same hours of the machine.
    for number in repeats(runs):
        for condition in conditions:
            for method in methods:
                if len(_select(log, method, condition)) <= number:
                    log.append(_measure_once(method, condition, log))
                    with LOG.open("a") as file:
                        print(json.dumps(log[-1]), file=file)
    _print_methods(log, methods, conditions)

    print("\nThe samples of lockstep by other estimators, as mean (SD):")
    table = Table("Estimator", *conditions)
    groups = [_select(log, "step", condition) for condition in conditions]
    for name in groups[0][0]["estimators"]:
        table.add(name, *(mean_and_sd([run["estimators"][name] for run in g]) for g in groups))


def _select(log: list[Run], method: str, condition: str) -> list[Run]:
    return [run for run in log if run["method"] == method and run["condition"] == condition]


def _measure_once(method: str, condition: str, log: list[Run]) -> Run:
    with neighbour(condition, at_most_s=600):
        if method == "sequential":
            wall_s = fmean(run["wall_s"] for run in _select(log, "step", condition))
            done = in_fresh_process("benchmarks.precision", "time_sequentially", wall_s=wall_s)
            found = done.json
        else:
            done = product(DEFAULT_EXPERIMENT, pairing=method)
            figures = done.result["generation_info"]
            found = {
                "overhead": figures["overall"]["inference_overhead_pct"],
                "interval": figures["overall"]["inference_overhead_ci_pct"],
                "timed_s": figures["sampling"]["timed_s"],
                "estimators": _by_each_estimator(load(done.result["path"])),
            }
    return {"method": method, "condition": condition, "wall_s": done.seconds, **found}


def _print_methods(log: list[Run], methods: Sequence[str], conditions: Sequence[str]) -> None:
    reference = fmean(run["overhead"] for run in _select(log, "step", conditions[0]))
    print(f"Bias is against the mean of the first row, {reference:+.2f}%.")
    headings = ["Machine", "Method", "Runs", "Overhead, %", "SD", "Times lockstep's", "Bias"]
    headings += ["Hold their mean", "Half-width", "Wall, s", "Timed"]
    table = Table(*headings, aim="sequential timing scatters 15 times as much as lockstep")
    for condition in conditions:
        lockstep_sd = sd([run["overhead"] for run in _select(log, "step", condition)])
        for method in methods:
            runs = _select(log, method, condition)
            values = [run["overhead"] for run in runs]
            intervals = [run["interval"] for run in runs]
            times = sd(values) / lockstep_sd
            table.add(
                condition,
                method,
                len(runs),
                f"{min(values):+.1f} to {max(values):+.1f}",
                f"{sd(values):.2f}",
                judged(f"{times:.1f}", met=method != "sequential" or times >= 15),
                f"{fmean(values) - reference:+.2f}",
                count_holding(fmean(values), intervals),
                f"{median_half_width(intervals):.2f}",
                f"{fmean(run['wall_s'] for run in runs):.0f}",
                f"{min(run['timed_s'] / run['wall_s'] for run in runs):.0%}",
            )


def time_sequentially(wall_s: float) -> Run:
    """Times the base and then the adapter, until this process is `wall_s` seconds old."""
    from adapterbench.engines.transformers.passes.bench import set_up

    end = psutil.Process().create_time() + wall_s
    experiment = load_one(DEFAULT_EXPERIMENT, [Layer("benchmark", {"arms": ["adapter"]})])
    with set_up(experiment, lambda event: None) as bench:
        groups = list(bench.requests.values())
        for arm in bench.arms:
            for group in groups:
                _plain_generate(arm.model, group[0])
        base = _time_rounds(bench.arms[0].model, groups, until=(time.time() + end) / 2)
        adapter = _time_rounds(bench.arms[1].model, groups, until=end)
    ratio = float((adapter.mean(axis=0) / base.mean(axis=0)).mean())
    # This is the textbook interval, which takes rounds to be independent.
    variance = sum((t / t.mean(axis=0)).mean(axis=1).var(ddof=1) / len(t) for t in (base, adapter))
    half_width = 100 * ratio * float(stdtrit(len(base) + len(adapter) - 2, 0.975) * variance**0.5)
    overhead = 100 * (ratio - 1)
    return {
        "overhead": overhead,
        "interval": [overhead - half_width, overhead + half_width],
        "timed_s": float(base.sum() + adapter.sum()),
    }


def _time_rounds(model: Any, groups: Sequence[Sequence[Any]], until: float) -> Any:
    """Returns seconds, with a row for each round and a column for each category of prompts."""
    rounds: list[list[float]] = []
    while len(rounds) < 2 or time.time() + sum(rounds[-1]) / 2 <= until:
        requests = [group[len(rounds) % len(group)] for group in groups]
        rounds.append([_plain_generate(model, request) for request in requests])
    return np.array(rounds)


def _plain_generate(model: Any, request: Any) -> float:
    """Returns the seconds of one `generate`, with nothing of adapterbench in it."""
    call = request.payload
    started = time.perf_counter()
    model.generate(**call.inputs, **call.params)
    return time.perf_counter() - started


def generations_of(result: Result) -> list[Generation]:
    """Returns a result's raw times in the order in which they ran, ready to be analysed again."""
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


def _median_of_step_ratios(group: list[Generation]) -> float:
    return median(
        sum(adapter) / sum(base)
        for generation in group
        for by_arm in generation.times.values()
        for adapter, base in zip(by_arm["adapter"], by_arm["base"], strict=True)
    )


def overhead_by(ratio: Callable[[list[Generation]], float], generations: list[Generation]) -> float:
    """Returns the overhead in percent, as the mean of a ratio over the categories."""
    return 100 * (fmean(map(ratio, by_category(generations).values())) - 1)


def _by_each_estimator(result: Result) -> dict[str, float]:
    generations = with_arms(generations_of(result), "adapter")
    return {
        "adapterbench": overall(generations, "adapter").value,
        "ratio of sums": overhead_by(ratio_of_sums, generations),
        "median of step ratios": overhead_by(_median_of_step_ratios, generations),
    }


def agreement(seconds: float = 120.0, condition: str = "calm") -> None:
    """Sets lockstep against plain, whole generations, for these seconds a method.

    The model is small, so that a switch between arms is as large a part of a step as it can be.
    """
    headings = ["Method", "Step, % (SE)", "Whole, % (SE)", "Whole pairs", "Difference"]
    table = Table(*headings, aim="a difference within 1 point")
    with neighbour(condition), scratch_suite() as suite:
        model = save_small_model(suite / "model")
        for name, adapter in {"LoRA": LORA, "DoRA": DORA, "Prefix tuning": PREFIX}.items():
            prompts = {"short": PROMPTS["short"]}
            folder = write_experiment(
                suite / name, model, adapter, prompts, arms=["adapter"], max_new_tokens=8
            )
            stepped, pairs = _time_both_ways(folder, seconds)
            base, adapted = np.array(pairs).T
            ratio = adapted.sum() / base.sum()
            error = 100 * np.sqrt(((adapted - ratio * base) ** 2).sum()) / base.sum()
            step, whole = overall(stepped, "adapter"), 100 * (ratio - 1)
            difference = judged(f"{step.value - whole:+.2f}", met=abs(step.value - whole) <= 1)
            table.add(
                name, _with_error(step), f"{whole:+.2f} ({error:.2f})", len(pairs), difference
            )


def _time_both_ways(folder: Path, seconds: float) -> tuple[list[Generation], list[list[float]]]:
    """Returns generations in lockstep, and plain seconds of the base and the adapter.

    The two ways alternate in short blocks, so that both see the same state of the machine.
    """
    from adapterbench.engines.transformers.arms.sharing import shared_copy
    from adapterbench.engines.transformers.passes.bench import set_up
    from adapterbench.engines.transformers.passes.timing import time_once, warm_up

    stepped, pairs = [], []
    with set_up(load_one(folder), lambda event: None) as bench:
        warm_up(bench, 3, lambda event: None)
        request = bench.requests["short"][0]
        # A collection takes as long as several generations, and would swamp the plain sums.
        gc.disable()
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            stepped.append(time_once(bench, request)[0])
            # Plain runs need new copies too, or they would measure one accident of layout.
            models = [(arm.name, shared_copy(arm.model)) for arm in random.sample(bench.arms, 2)]
            for _, copy in models:
                _plain_generate(copy, request)
            for _ in range(WHOLE_PAIRS_PER_BLOCK):
                took = {name: _plain_generate(m, request) for name, m in random.sample(models, 2)}
                pairs.append([took["base"], took["adapter"]])
            gc.collect(0)
        gc.enable()
    return stepped, pairs


def slicing(seconds: float = 120.0, condition: str = "calm") -> None:
    """Sets sliced steps against unsliced ones on the default model, for these seconds each."""
    from adapterbench.engines.transformers.passes.bench import set_up
    from adapterbench.engines.transformers.passes.timing import time_once, warm_up
    from adapterbench.engines.transformers.tasks.steps import SplitPoints
    from adapterbench.worker.process import collector_paused

    experiment = load_one(DEFAULT_EXPERIMENT, [Layer("benchmark", {"arms": ["adapter"]})])
    timed: dict[str, list[Generation]] = {"sliced": [], "unsliced": []}
    with neighbour(condition), set_up(experiment, lambda event: None) as bench, collector_paused():
        warm_up(bench, 1, lambda event: None)
        end = time.monotonic() + 2 * seconds
        while time.monotonic() < end:
            for request, *_ in bench.requests.values():
                no_splits = dict.fromkeys(request.payload.splits, SplitPoints())
                whole = replace(request, payload=replace(request.payload, splits=no_splits))
                for way, asked in random.sample([("sliced", request), ("unsliced", whole)], 2):
                    timed[way].append(time_once(bench, asked)[0])
                gc.collect(0)
    sliced, unsliced = (overall(generations, "adapter") for generations in timed.values())
    difference = sliced.value - unsliced.value
    headings = ["Sliced, % (SE)", "Unsliced, % (SE)", "Generations of each", "Difference"]
    Table(*headings, aim="a difference within 1 point").add(
        _with_error(sliced),
        _with_error(unsliced),
        len(timed["sliced"]),
        judged(f"{difference:+.2f}", met=abs(difference) <= 1),
    )


def _with_error(estimate: Estimate) -> str:
    return f"{estimate.value:+.2f} ({(estimate.variance or 0) ** 0.5:.2f})"


if __name__ == "__main__":
    main(scatter, agreement, slicing)
