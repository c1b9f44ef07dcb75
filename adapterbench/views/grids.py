"""The tables of one result, for the terminal and the page alike."""

from adapterbench.experiment.arms import ADAPTER
from adapterbench.schema.generation import ArmFigures, Consumption, GenerationInfo
from adapterbench.stats.samples import BASE, DECODE, PREFILL
from adapterbench.views.document import Grid
from adapterbench.views.text import (
    MISSING,
    interval,
    milliseconds,
    number,
    overhead_text,
    percent,
    rough,
    share,
)


def spoken(name: str) -> str:
    """Turns an identifier into words for a heading: "kv_cache" becomes "KV cache"."""
    return name.replace("_", " ").capitalize().replace("Kv ", "KV ")


def speeds(arm: ArmFigures) -> dict[str, str]:
    """Returns an arm's latencies and throughputs, by column heading.

    Prefill and decode are shown as the times to the first token and to the next.
    """
    early = {n: phase for n, phase in arm.phases.items() if n not in (PREFILL, DECODE)}
    return {
        **{f"{spoken(name)} ms": milliseconds(phase.time) for name, phase in early.items()},
        "Decoder ms": milliseconds(arm.language_model_time),
        "First token ms": milliseconds(arm.time_to_first_token),
        "Next token ms": milliseconds(arm.time_per_output_token),
        "Tokens/s": number(arm.tokens_per_second, 1),
        "Samples/s": rough(arm.samples_per_second),
        "Images/s": rough(arm.images_per_second),
    }


def by_category(info: GenerationInfo, only: str | None = None) -> Grid:
    """Returns a row for each category and arm, or a shorter table for the arm that `only` names."""
    rows: list[dict[str, str]] = []
    base_by_category = info.arms[BASE].by_category if BASE in info.arms else {}
    for category, base in base_by_category.items():
        arms = {name: arm.by_category.get(category) for name, arm in info.arms.items()}
        timed = {name: arm for name, arm in arms.items() if name != BASE and arm and arm.total_time}
        rows += (
            {
                "Category": category,
                **({} if only else {"Model": name}),
                "Base ms": milliseconds(base.total_time),
                f"{spoken(only or 'model')} ms": milliseconds(arm.total_time),
                "Samples/s": rough(arm.samples_per_second),
                "Overhead": percent(arm.overhead_pct),
                "95% interval": interval(arm.overhead_ci_pct),
                "Verdict": arm.verdict or MISSING,
                "Peak RAM MiB": number(None if only else arm.peak_ram_memory_mb),
                "Base's RAM": number(None if only else base.peak_ram_memory_mb),
                "Peak GPU MiB": number(None if only else arm.peak_accelerator_memory_mb),
                "Base's GPU": number(None if only else base.peak_accelerator_memory_mb),
            }
            for name, arm in timed.items()
            if only in (None, name)
        )
    return Grid.of(rows, left=1 if only else 2)


def by_output(info: GenerationInfo) -> Grid:
    """Returns a table of how far each arm's output lies from the base's."""
    return Grid.of(
        [
            {
                "Model": name,
                "Perplexity": number(quality.perplexity, 2),
                "KL to base": rough(quality.kl_divergence),
                "Top-1 agreement": share(quality.top1_agreement),
                "Largest logit change": rough(quality.max_logit_difference),
                "Cosine to base": number(quality.cosine_similarity, 6),
                "Relative difference": rough(quality.relative_difference),
            }
            for name, quality in (info.quality or {}).items()
        ]
    )


def by_stage(info: GenerationInfo) -> Grid:
    return Grid.of(
        [
            {
                "Stage": name,
                "Time ms": milliseconds(stage.time),
                "Per second": f"{rough(stage.throughput)} {stage.unit}"
                if stage.throughput
                else MISSING,
                "Peak RAM MiB": number(stage.peak_ram_memory_mb),
                "Peak GPU MiB": number(stage.peak_accelerator_memory_mb),
                _energy_heading("Joules", info): rough((stage.energy or Consumption()).joules),
            }
            for name, stage in info.stages.items()
        ]
    )


def by_energy(info: GenerationInfo) -> Grid:
    return Grid.of(
        [
            {
                "Model": name,
                _energy_heading("Joules a run", info): rough(energy.joules),
                **_components(energy),
                f"{spoken(info.unit)} per kWh": rough(energy.per_kwh),
                _energy_heading("Overhead", info): overhead_text(energy),
            }
            for name, energy in (info.energy.arms if info.energy else {}).items()
        ]
    )


def _components(energy: Consumption) -> dict[str, str]:
    return {name.upper(): rough(part.joules) for name, part in energy.by_component.items()}


def _energy_heading(what: str, info: GenerationInfo) -> str:
    return f"{what}, estimated" if info.energy and info.energy.source == "estimated" else what


def arm_label(name: str) -> str:
    """Returns the name to show for an arm. Beside "merged", the adapter's reads as "unmerged"."""
    return {ADAPTER: "unmerged"}.get(name, name)
