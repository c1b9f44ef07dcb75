"""Raw step times, into a result and out of it again."""

from statistics import fmean

from adapterbench.schema.messages import Measurements
from adapterbench.schema.result import BenchmarkResult, RunTimes, Sample
from adapterbench.stats.samples import BASE, Generation


def significant(value: float) -> float:
    return float(f"{value:.6g}")


def samples_of(measured: Measurements) -> dict[str, list[Sample]]:
    """One sample for each prompt that was timed."""
    runs: dict[tuple[str, int], list[RunTimes]] = {}
    for order, generation in enumerate(measured.generations):
        runs.setdefault((generation.category, generation.prompt), []).append(
            _run(generation, order)
        )
    samples: dict[str, list[Sample]] = {category: [] for category in measured.prompts}
    for (category, index), own in runs.items():
        times = [run.inference_time for run in own if run.inference_time]
        tokens = own[0].generated_tokens
        samples[category].append(
            Sample(
                **dict(measured.prompts[category][index]),
                inference_time=significant(fmean(times)) if times else None,
                generated_tokens=tokens,
                time_per_token=significant(fmean(times) / tokens) if times and tokens else None,
                generated_text=measured.outputs.get((category, index), {}),
                individual_runs=own,
            )
        )
    return samples


def generations_of(result: BenchmarkResult) -> list[Generation]:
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
                    size = sample.padded_tokens or sample.prompt_tokens or 1
                    found[run.order] = Generation(name, index, size, times, lockstep)
    return [found[order] for order in sorted(found)]


def _run(generation: Generation, order: int) -> RunTimes:
    steps = [step for by_arm in generation.times.values() for step in by_arm[BASE]]
    total = generation.total("adapter") if "adapter" in generation.arms else None
    return RunTimes(
        inference_time=total and significant(total),
        generated_tokens=generation.tokens,
        time_per_token=significant(total / generation.tokens)
        if total and generation.tokens
        else None,
        order=order,
        step_times={
            phase: {arm: [round(sum(step), 7) for step in own] for arm, own in by_arm.items()}
            for phase, by_arm in generation.times.items()
        },
        slice_times=generation.times if any(len(step) > 1 for step in steps) else None,
    )
