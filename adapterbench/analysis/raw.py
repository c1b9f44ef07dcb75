"""Raw step times, as a result stores them."""

from statistics import fmean

from adapterbench.schema.events import Measurements
from adapterbench.schema.generation import RunTimes, Sample
from adapterbench.stats.estimate import significant
from adapterbench.stats.samples import BASE, Generation


def samples_of(measured: Measurements, subject: str | None) -> dict[str, list[Sample]]:
    """Returns one sample for each prompt that was timed, by category."""
    runs: dict[tuple[str, int], list[RunTimes]] = {}
    outputs: dict[tuple[str, int], dict[str, str]] = {}
    arms = measured.generations[0].arms if measured.generations else []
    for order, event in enumerate(measured.timed()):
        key = event.generation.category, event.generation.prompt
        runs.setdefault(key, []).append(_run(event.generation, order, subject, arms))
        outputs[key] = outputs.get(key) or event.outputs
    samples: dict[str, list[Sample]] = {category: [] for category in measured.prompts}
    for (category, index), repeats in runs.items():
        times = [run.inference_time for run in repeats if run.inference_time]
        tokens = repeats[0].generated_tokens
        samples[category].append(
            Sample(
                **dict(measured.prompts[category][index]),
                inference_time=significant(fmean(times)) if times else None,
                generated_tokens=tokens,
                time_per_token=significant(fmean(times) / tokens) if times and tokens else None,
                generated_text=outputs[category, index],
                individual_runs=repeats,
            )
        )
    return samples


def _run(generation: Generation, order: int, subject: str | None, arms: list[str]) -> RunTimes:
    slices = {
        phase: {arm: by_arm.get(arm, []) for arm in arms}
        for phase, by_arm in generation.times.items()
    }
    steps = [step for by_arm in generation.times.values() for step in by_arm[BASE]]
    total = generation.total(subject) if subject and subject in generation.arms else None
    tokens = generation.tokens
    waits = {
        phase: {arm: list(lost.items()) for arm, lost in by_arm.items()}
        for phase, by_arm in generation.waits.items()
    }
    return RunTimes(
        inference_time=significant(total) if total else total,
        generated_tokens=tokens,
        time_per_token=significant(total / tokens) if total and tokens else None,
        order=order,
        step_times={
            phase: {arm: [round(sum(step), 7) for step in times] for arm, times in by_arm.items()}
            for phase, by_arm in slices.items()
        },
        slice_times=slices if any(len(step) > 1 for step in steps) else None,
        waits=waits or None,
    )
