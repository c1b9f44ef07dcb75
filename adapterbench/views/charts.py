"""The charts that any command can use. Each is returned as SVG.

First come the charts of a table of models, and then the general ones. Those of changes take rows
such as `interval_row` returns.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import cycle, islice
from typing import Any, Literal, NamedTuple

import altair as alt

from adapterbench.stats.change import Change
from adapterbench.views.document import Figure
from adapterbench.views.drawing import (
    HEIGHT,
    WIDTH,
    Datum,
    Ruler,
    colour,
    dots,
    small_svg,
    start,
    svg,
)
from adapterbench.views.grids import spoken
from adapterbench.views.models import ModelRow
from adapterbench.views.text import change_text, printable

OVERHEAD_TITLE = "Overhead, %"
# There may be more arms than colours, so shapes tell them apart too.
_SHAPES = ("circle", "square", "diamond", "triangle-up", "cross")
# Sizes get a chart only if the largest is this many times the smallest.
_NOTABLE_SIZE_RATIO = 1.1


class QualityAxis(NamedTuple):
    """A measure of quality that a chart can show."""

    title: str
    better: Literal["Higher", "Lower"]
    of: Callable[[ModelRow], float | None]


ANSWER_LOSS = QualityAxis("Answer loss", "Lower", lambda row: row.scores.answer_loss)
_MEASURES = (
    QualityAxis("Score", "Higher", lambda row: row.scores.score),
    QualityAxis("Exact match", "Higher", lambda row: row.scores.exact_match),
    ANSWER_LOSS,
    QualityAxis("Shift of the predictions", "Lower", lambda row: row.shift),
)


def model_charts(
    rows: Sequence[ModelRow], timed_apart: Sequence[ModelRow] = ()
) -> Iterator[Figure]:
    """Yields the charts of a table of models: quality against time and size, and the overheads.

    The arms in `timed_apart` ran in another engine, so only their sizes can stand beside these.
    """
    everything = [*rows, *timed_apart]
    if measure := _most_telling(everything):
        scored = [row for row in rows if measure.of(row) is not None and row.figures.total_time]
        if scored:
            caption, chart = quality_against_overhead(scored, measure)
            yield f"{measure.title} against overhead", caption, chart
        yield from _quality_against_size(everything, measure)
    overheads = [
        interval_row(row.name, "overhead", row.figures.overhead)
        for row in rows
        if row.figures.overhead
    ]
    if overheads:
        chart = bar_chart(overheads, OVERHEAD_TITLE)
        yield "Overhead", "Against the base, with 95% intervals.", chart


def _most_telling(rows: Sequence[ModelRow]) -> QualityAxis | None:
    """Returns the first measure in which the arms differ, or else the first that they have."""
    values = {measure: {measure.of(row) for row in rows} - {None} for measure in _MEASURES}
    differing = [measure for measure in _MEASURES if len(values[measure]) > 1]
    known = [measure for measure in _MEASURES if values[measure]]
    return next(iter(differing or known), None)


def quality_against_overhead(rows: Sequence[ModelRow], measure: QualityAxis) -> tuple[str, str]:
    """Returns a caption and the chart. The base, which has no overhead, stands at zero."""
    data = []
    for row in rows:
        quality = measure.of(row)
        about = f"{measure.title.lower()} {quality:.3f}"
        datum = interval_row(row.name, about, row.figures.overhead or Change(0.0))
        data.append(datum | {"quality": quality, "series": row.name})
    x_axis = ruler_for(data).encoding(OVERHEAD_TITLE)
    points = _points(data, measure).encode(x=alt.X("y:Q", **x_axis))
    bars = points.mark_rule(strokeWidth=2, aria=False).encode(
        x=alt.X("low:Q", **x_axis), x2="high:Q", shape=alt.Undefined
    )
    chart = alt.layer(bars, points).properties(width=WIDTH, height=HEIGHT)
    caption = f"{measure.better} is better, and further left is faster. A bar is a 95% interval."
    return caption, svg(chart, data)


def _quality_against_size(rows: Sequence[ModelRow], measure: QualityAxis) -> Iterator[Figure]:
    data: list[Datum] = []
    for row in rows:
        size = row.figures.size_mb
        quality = measure.of(row)
        if size and quality is not None:
            about = f"{row.name}: {measure.title} {quality:.3g}; {size:,.4g} MiB"
            data.append({"series": row.name, "x": size, "quality": quality, "about": about})
    sizes = [datum["x"] for datum in data]
    if sizes and max(sizes) > _NOTABLE_SIZE_RATIO * min(sizes):
        chart = _points(data, measure).encode(x=alt.X("x:Q", title="Size, MiB"))
        caption = f"{measure.better} and further left is better."
        drawn = svg(chart.properties(width=WIDTH, height=HEIGHT), data)
        yield f"{measure.title} against size", caption, drawn


def _points(data: Sequence[Datum], measure: QualityAxis) -> Any:
    """Returns a chart with a point for each arm at the height of its quality, and no x yet."""
    names = [printable(datum["series"]) for datum in data]
    shapes = alt.Scale(domain=names, range=list(islice(cycle(_SHAPES), len(names))))
    legend = alt.Legend(title=None, orient="bottom", columns=3)
    return (
        start()
        .mark_point(filled=True, size=90, opacity=0.85)
        .encode(
            y=alt.Y("quality:Q", title=measure.title, scale=alt.Scale(zero=False, padding=20)),
            color=colour("series", names).legend(legend),
            shape=alt.Shape("series:N", scale=shapes, legend=legend),
            description="about:N",
        )
    )


def interval_row(name: str, series: str, change: Change) -> Datum:
    """Returns the chart data for one change in percent.

    `y` is the value, on whichever axis it is drawn, and `about` describes it to a screen reader.
    """
    low, high = change.interval or (change.value, change.value)
    about = f"{name}, {series}: {change_text(change)}"
    return {
        "name": name,
        "series": series,
        "y": change.value,
        "low": low,
        "high": high,
        "about": about,
    }


def ruler_for(rows: Sequence[Datum]) -> Ruler:
    return Ruler.around([r["y"] for r in rows], [r[end] for r in rows for end in ("low", "high")])


def series_of(rows: Sequence[Datum]) -> list[str]:
    """Returns the names of the rows' series, with the unmerged ones first."""
    names = dict.fromkeys(row["series"] for row in rows)
    return sorted(names, key=lambda name: not name.startswith("unmerged"))


def curves(
    rows: list[Datum], x: alt.X, up: dict[str, Any], joined: bool, line: str = "series"
) -> Any:
    """Returns a chart of dots with interval bars.

    `up` holds the options of the y axis. If `joined`, a line joins the dots that have the same
    value in the field that `line` names.
    """
    base = start().encode(x=x, color=colour("series", series_of(rows)))
    at = base.encode(y=alt.Y("y:Q", **up))
    bars = base.mark_rule(opacity=0.7, aria=False)
    layers = [bars.encode(y=alt.Y("low:Q", **up), y2="high:Q"), dots(at, size=40)]
    if joined:
        layers.insert(0, at.mark_line(strokeWidth=1.5, aria=False).encode(detail=f"{line}:N"))
    return alt.layer(*layers)


def line_chart(rows: list[Datum], x_title: str, y_title: str, is_logarithmic: bool = False) -> str:
    """Draws a line of dots with interval bars for each series, over the rows' `x` in order."""
    has_short_labels = all(len(str(row["x"])) <= 4 for row in rows)
    x_axis = alt.Axis(
        title=x_title,
        labelAngle=0 if has_short_labels else -45,
        labelOverlap=has_short_labels,
        labelSeparation=6,
    )
    y_axis: dict[str, Any] = {"title": y_title}
    if is_logarithmic:
        y_axis = {"scale": alt.Scale(type="log"), "axis": alt.Axis(title=y_title, tickCount=4)}
    return small_svg(curves(rows, alt.X("x:N", sort=None, axis=x_axis), y_axis, joined=True), rows)


def bar_chart(rows: list[Datum], title: str) -> str:
    """Draws a horizontal bar with its interval for each row, grouped by name."""
    series = list(dict.fromkeys(row["series"] for row in rows))
    names = {row["name"] for row in rows}
    base = start().encode(
        y=alt.Y("name:N", sort=None, title=None), yOffset=alt.YOffset("series:N", sort=None)
    )
    bars = base.mark_bar().encode(
        x=alt.X("y:Q", title=title), color=colour("series", series), description="about:N"
    )
    whiskers = base.mark_rule(color="#24292f", aria=False).encode(x="low:Q", x2="high:Q")
    height = len(names) * (14 * len(series) + 12)
    return svg(alt.layer(bars, whiskers).properties(width=WIDTH - 60, height=height), rows)


def parts_chart(bars: Mapping[str, Mapping[str, float]], unit: str) -> str:
    """Draws stacked bars. `bars` maps each bar's name to the sizes of its parts."""
    rows = [
        {"name": name, "part": spoken(part), "place": place, "size": size}
        | {"about": f"{name}, {spoken(part).lower()}: {size:,.1f} {unit}"}
        for name, parts in bars.items()
        for place, (part, size) in enumerate(parts.items())
    ]
    chart = (
        start()
        .mark_bar()
        .encode(
            x=alt.X("size:Q", title=unit),
            y=alt.Y("name:N", sort=None, title=None),
            color=colour("part", list(dict.fromkeys(str(row["part"]) for row in rows))),
            order="place:Q",
            description="about:N",
        )
    )
    return svg(chart.properties(width=WIDTH - 60, height=alt.Step(30)), rows)
