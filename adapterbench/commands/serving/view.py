"""What `serving` found, for the terminal, Markdown and the page."""

from collections.abc import Iterator
from typing import Any

from adapterbench.commands.serving.events import OPERATIONS, arm_with
from adapterbench.schema.causes import AdapterCountFigures, BreakEven, Duration, MixedBatch, Serving
from adapterbench.schema.result import Result
from adapterbench.stats.change import Interval
from adapterbench.views.document import Block, Figure, Grid, Items, Paragraph
from adapterbench.views.grids import spoken
from adapterbench.views.models import ModelRow, model_table
from adapterbench.views.text import MISSING, counted, milliseconds, number, overhead_text, rough


def describe(result: Result) -> list[Block]:
    found = result.serving
    if not found or not result.headline:
        return []
    unit = result.generation_info.unit
    loaded = [row for row in found.loaded if row.overhead_pct is not None]
    blocks: list[Block] = []
    if loaded:
        blocks += [
            Paragraph(_headline(loaded, found.mixed_batch), "bold"),
            model_table(_model_rows(result), without={"Adapter MiB"}),
            Paragraph("Each of these models has one adapter active."),
            _table(loaded, unit),
        ]
    blocks += [*_merging(found, loaded, unit), *_mixed(found.mixed_batch)]
    if skipped := list(_skipped(found)):
        blocks.append(Items(skipped))
    return blocks


def operation_name(operation: str) -> str:
    return operation.replace("_", "-")


def _headline(loaded: list[AdapterCountFigures], mixed: MixedBatch) -> str:
    fewest, most = loaded[0], loaded[-1]
    what = "decoding costs" if fewest.decode else "the overhead is"
    text = f"With {counted(fewest.adapters, 'adapter')} loaded, {what} "
    text += overhead_text(fewest.decode or fewest)
    if most is not fewest:
        text += f"; with {most.adapters}, {overhead_text(most.decode or most)}"
    if mixed.overhead:
        text += f". Mixing {mixed.adapters} in one batch costs {overhead_text(mixed)} on top"
    return f"{text}."


def _model_rows(result: Result) -> list[ModelRow]:
    """Returns a row for each number of loaded adapters that was timed."""
    arms = result.generation_info.arms
    return [
        ModelRow(
            f"{count.adapters} loaded",
            arms[arm_with(count.adapters)],
            further={"Decode overhead": overhead_text(count.decode)},
        )
        for count in (result.serving or Serving()).loaded
        if count.overhead
    ]


def _table(loaded: list[AdapterCountFigures], unit: str) -> Grid:
    columns = [
        {
            "Tensors, MiB each": number(figures.size_per_adapter_mb, 2),
            "RAM, MiB each": number(figures.ram_per_adapter_mb, 2),
            "GPU, MiB each": number(figures.accelerator_per_adapter_mb, 2),
            **{
                f"{operation_name(name).capitalize()}, ms": _duration(figures.operations.get(name))
                for name in OPERATIONS
            },
            f"Merge pays from, {unit}": _volume(figures.merge_pays_from),
            "With the unmerge": _volume(figures.merge_and_unmerge_pay_from),
        }
        for figures in loaded
    ]
    rows = [[label, *(column[label] for column in columns)] for label in columns[0]]
    headings = ["Adapters loaded", *(str(row.adapters) for row in loaded)]
    return Grid(headings, [row for row in rows if set(row[1:]) != {MISSING}])


def _duration(took: Duration | None) -> str:
    if took is None or took.time is None:
        return MISSING
    bounds = f" ({_ms(took.time_ci[0])} to {_ms(took.time_ci[1])})" if took.time_ci else ""
    return _ms(took.time) + bounds


def _ms(seconds: float) -> str:
    if seconds >= 0.01:
        decimals = 0
    elif seconds >= 0.001:
        decimals = 1
    else:
        decimals = 3
    return number(1000 * seconds, decimals)


def _volume(pays: BreakEven | None) -> str:
    if pays is None:
        return MISSING
    if pays.low is None:
        return number(pays.volume)
    high = number(pays.high) if pays.high else "never"
    return f"{number(pays.volume)} ({number(pays.low)} to {high})"


def _merging(found: Serving, loaded: list[AdapterCountFigures], unit: str) -> Iterator[Block]:
    saved, bounds = found.merging.saved_time, found.merging.saved_time_ci
    if saved is None:
        return
    pays = loaded[0].merge_pays_from if loaded else None
    range_ = f" ({rough(1000 * bounds[0])} to {rough(1000 * bounds[1])})" if bounds else ""
    text = f"Merging saves {rough(1000 * saved)} ms per {unit.removesuffix('s')}{range_}"
    if pays and pays.high:
        yield Paragraph(f"{text}, so it pays for itself from {number(pays.volume)} {unit} on.")
    else:
        yield Paragraph(f"{text}. That does not show that it ever pays for itself.")


def _mixed(batch: MixedBatch) -> Iterator[Block]:
    if batch.overhead_pct is None or batch.against_alone is None:
        return
    phases = ", ".join(f"{name} {overhead_text(phase)}" for name, phase in batch.phases.items())
    alone = batch.against_alone
    gap = alone.max_logit_difference
    text = (
        f"A batch of {batch.rows} that mixes {batch.adapters} adapters takes "
        f"{milliseconds(batch.mixed_time)} ms, and a uniform one "
        f"{milliseconds(batch.uniform_time)} ms: {overhead_text(batch)}. "
    )
    if len(batch.phases) > 1:
        text += f"{spoken(phases)}. "
    relation = "equal" if alone.unchanged else "differ from"
    text += f"Its outputs {relation} those of each adapter alone"
    if gap is not None:
        text += f" (largest logit change {gap:.2g})"
    yield Paragraph(f"{text}.")


def _skipped(found: Serving) -> Iterator[str]:
    """Yields a sentence for each reason, which names all that was skipped for it."""
    reasons = [(f"{row.adapters} adapters", row.skipped) for row in found.loaded]
    for row in found.loaded:
        for name, duration in row.operations.items():
            reasons.append((operation_name(name), duration.skipped))
    reasons.append(("mixed batch", found.mixed_batch.skipped))
    by_reason: dict[str, list[str]] = {}
    for what, reason in dict.fromkeys(reasons):
        if reason:
            by_reason.setdefault(reason, []).append(what)
    for reason, names in by_reason.items():
        yield f"Skipped {', '.join(names)}: {reason.rstrip('.')}."


def charts(result: Result) -> Iterator[Figure]:
    from adapterbench.views.charts import line_chart, model_charts

    yield from model_charts(_model_rows(result))
    times = [
        _time_row(row.adapters, operation_name(name), duration.time, duration.time_ci)
        for row in (result.serving or Serving()).loaded
        for name, duration in row.operations.items()
        if duration.time
    ]
    if times:
        chart = line_chart(times, "Adapters loaded", "Milliseconds", is_logarithmic=True)
        yield "Between requests", "The median, and the range of six repeats.", chart


def _time_row(adapters: int, name: str, time: float, bounds: Interval | None) -> dict[str, Any]:
    shortest, longest = bounds or (time, time)
    value, low, high = 1000 * time, 1000 * shortest, 1000 * longest
    about = f"{name} with {adapters} loaded: {value:.3g} ms"
    return {"x": adapters, "series": name, "y": value, "low": low, "high": high, "about": about}
