"""The tables of one result, for the terminal and the page alike."""

from collections.abc import Sequence

from adapterbench.schema.result import ArmFigures, Consumption, GenerationInfo
from adapterbench.schema.sections import Overhead
from adapterbench.stats.samples import BASE, DECODE, PREFILL
from adapterbench.views.document import Grid
from adapterbench.views.text import (
    MISSING,
    interval,
    milliseconds,
    number,
    percent,
    rough,
    share,
    with_interval,
)


def phases(arm: ArmFigures) -> dict[str, Overhead]:
    """Some results have prefill and decode only under their own keys."""
    return dict(arm.phases) or {n: own for n in (PREFILL, DECODE) if (own := getattr(arm, n))}


def spoken(name: str) -> str:
    return name.replace("_", " ").capitalize()


def speeds(arm: ArmFigures) -> dict[str, str]:
    """By heading. The phases that yield tokens show as the first token and the next."""
    early = {n: own for n, own in arm.phases.items() if n not in (PREFILL, DECODE)}
    return {
        **{f"{spoken(name)} ms": milliseconds(own.time) for name, own in early.items()},
        "Decoder ms": milliseconds(arm.language_model_time),
        "First token ms": milliseconds(arm.time_to_first_token),
        "Next token ms": milliseconds(arm.time_per_output_token),
        "Tokens/s": number(arm.tokens_per_second, 1),
        "Samples/s": rough(arm.samples_per_second),
        "Images/s": rough(arm.images_per_second),
    }


def from_rows(rows: Sequence[dict[str, str]], left: int = 1) -> Grid:
    headings = list(dict.fromkeys(key for row in rows for key in row))
    cells = [[row.get(key, MISSING) for key in headings] for row in rows]
    return Grid(headings, cells, left).trimmed()


def by_category(info: GenerationInfo) -> Grid:
    rows = []
    for category, base in info.arms[BASE].by_category.items() if BASE in info.arms else ():
        label = category
        for name, arm in info.arms.items():
            own = arm.by_category.get(category)
            if name != BASE and own and own.total_time is not None:
                rows.append(
                    {
                        "Category": label,
                        "Arm": name,
                        "Base ms": milliseconds(base.total_time),
                        "Arm ms": milliseconds(own.total_time),
                        "Samples/s": rough(own.samples_per_second),
                        "Overhead": percent(own.overhead_pct),
                        "95% interval": interval(own.overhead_ci_pct),
                        "Verdict": own.verdict or MISSING,
                    }
                )
                label = ""
    return from_rows(rows, 2)


def by_arm(info: GenerationInfo) -> Grid:
    return from_rows(
        [
            {"Arm": name}
            | speeds(arm)
            | {
                "Size MiB": number(arm.size_mb, 1),
                "Peak RAM MiB": number(arm.peak_ram_memory_mb),
                "Peak GPU MiB": number(arm.peak_accelerator_memory_mb),
            }
            for name, arm in info.arms.items()
            if arm.total_time is not None
        ]
    )


def by_quality(info: GenerationInfo) -> Grid:
    return from_rows(
        [
            {
                "Arm": name,
                "Perplexity": number(own.perplexity, 2),
                "KL to base": rough(own.kl_divergence),
                "Same label" if own.compared == "labels" else "Same top token": share(
                    own.top1_agreement
                ),
                "Largest logit change": rough(own.max_logit_difference),
                "Cosine to base": number(own.cosine_similarity, 6),
                "Relative difference": rough(own.relative_difference),
            }
            for name, own in (info.quality or {}).items()
        ]
    )


def by_stage(info: GenerationInfo) -> Grid:
    return from_rows(
        [
            {
                "Stage": name,
                "Time ms": milliseconds(stage.time),
                "Per second": f"{_large(stage.throughput)} {stage.unit}"
                if stage.throughput
                else MISSING,
                "Peak RAM MiB": number(stage.peak_ram_memory_mb),
                "Peak GPU MiB": number(stage.peak_accelerator_memory_mb),
                _energy_heading("Joules", info): _large((stage.energy or Consumption()).joules),
            }
            for name, stage in info.stages.items()
        ]
    )


def by_energy(info: GenerationInfo) -> Grid:
    return from_rows(
        [
            {"Arm": name, _energy_heading("Joules a run", info): _large(own.joules)}
            | _components(own)
            | {
                f"{spoken(info.unit)} per kWh": _large(own.per_kwh),
                _energy_heading("Overhead", info): with_interval(
                    own.overhead_pct, own.overhead_ci_pct
                ),
            }
            for name, own in (info.energy.arms if info.energy else {}).items()
        ]
    )


def _components(own: Consumption) -> dict[str, str]:
    return {name.upper(): _large(part.joules) for name, part in own.by_component.items()}


def _energy_heading(what: str, info: GenerationInfo) -> str:
    return f"{what}, estimated" if info.energy and info.energy.source == "estimated" else what


def _large(value: float | None) -> str:
    return number(value) if value and value >= 100 else rough(value)
