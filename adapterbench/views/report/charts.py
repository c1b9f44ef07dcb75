"""The charts of a report. Each is SVG, or None where there is too little to draw."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import altair as alt

from adapterbench.comparison.figures import figures_of, leading_arm, overheads
from adapterbench.comparison.leaderboards import Curve, Group, point_of
from adapterbench.comparison.published import Joined
from adapterbench.comparison.result_sets import Entry
from adapterbench.experiment.arms import ADAPTER
from adapterbench.experiment.sweep import plain
from adapterbench.schema.generation import Quality
from adapterbench.stats.estimate import Interval
from adapterbench.views.grids import arm_label
from adapterbench.views.report import tables
from adapterbench.views.report.drawing import (
    COLOURS,
    HEIGHT,
    WIDTH,
    Datum,
    Ruler,
    colour,
    dots,
    label_those_that_fit,
    start,
    svg,
)
from adapterbench.views.text import printable, with_interval

_OVERHEAD = "Overhead, %"
_ROW_HEIGHT = 17
LOSS_CAPTION = "Lower is better, and further left is faster. A bar is a 95% interval."


def overhead_chart(group: Group, width: int = 620, titled: bool = False) -> str:
    rows = [row for entry in group.entries for row in _by_arm(entry)]
    return _intervals(group, rows, width, titled)


def parameter_chart(group: Group) -> str | None:
    return _scatter(group, "trainable_params", title="Trainable parameters", tick_format="~s")


def leaderboard_loss_chart(group: Group) -> str | None:
    """Draws answer loss against overhead, for the experiments scored on the same answers."""
    rows = []
    first_answers = None
    for entry in group.entries:
        info = entry.result.generation_info
        name, arm = leading_arm(entry.result)
        loss = (info.quality or {}).get(name, Quality()).answer_loss
        if not info.answers or loss is None:
            continue
        if first_answers is None:
            first_answers = info.answers
        if info.answers.tokens == first_answers.tokens:
            rows.append(loss_row(entry.name, arm.overhead_pct or 0.0, arm.overhead_ci_pct, loss))
    return loss_chart(rows) if len(rows) > 1 else None


def loss_row(name: str, overhead: float, bounds: Interval | None, loss: float) -> Datum:
    row = interval_row(name, f"loss {loss:.3f}", overhead, bounds)
    return row | {"loss": loss, "series": name}


def loss_chart(rows: list[Datum]) -> str:
    x_axis = _ruler(rows).encoding(_OVERHEAD)
    up = alt.Y("loss:Q", title="Answer loss", scale=alt.Scale(zero=False, padding=20))
    base = start().encode(y=up, color=colour("series", _series(rows)))
    bars = base.mark_rule(strokeWidth=2, aria=False).encode(x=alt.X("low:Q", **x_axis), x2="high:Q")
    chart = alt.layer(bars, dots(base, size=70).encode(x=alt.X("y:Q", **x_axis)))
    return svg(chart.properties(width=WIDTH, height=HEIGHT), rows)


def accuracy_chart(joined: Sequence[Joined]) -> str:
    """Draws accuracy against overhead. A line joins the best trade-offs, which alone are named."""
    rows = []
    for each in joined:
        assert each.ours
        name = each.theirs.name
        right = 100 * each.theirs.test_accuracy
        row = interval_row(name, f"{right:.1f}% right", *overheads(each.ours.result)[ADAPTER])
        series = "best trade-off" if each.is_best else "other"
        rows.append(row | {"right": right, "series": series, "label": name if each.is_best else ""})
    x_axis = _ruler(rows).encoding(_OVERHEAD, labelOverlap=True)
    up = alt.Y("right:Q", title="Test accuracy, %", scale=alt.Scale(zero=False, padding=20))
    base = start().encode(y=up, color=colour("series", ["best trade-off", "other"]))
    at = base.encode(x=alt.X("y:Q", **x_axis))
    chart = alt.layer(
        base.mark_rule(opacity=0.5, aria=False).encode(x=alt.X("low:Q", **x_axis), x2="high:Q"),
        at.mark_line(interpolate="step-after", aria=False).transform_filter("datum.label"),
        dots(at),
        at.mark_text(align="left", dx=6, dy=-9, fontSize=11, aria=False).encode(text="label:N"),
    )
    return svg(chart.properties(width=2 * WIDTH - 200, height=HEIGHT + 60), rows)


def sweep_chart(curve: Curve) -> str:
    """Draws the overhead against one swept key, with a line for each combination of the rest.

    The x axis takes the key with the most distinct values, and numeric keys come first.
    """
    values = {key: [point_of(entry)[key] for entry in curve.entries] for key in curve.keys}
    numeric = {k for k, given in values.items() if all(type(v) in (int, float) for v in given)}
    x_key = max(curve.keys, key=lambda k: (k in numeric, len(set(map(plain, values[k])))))
    rows = []
    for entry in curve.entries:
        point = point_of(entry)
        rest = ", ".join(f"{key}={plain(point[key])}" for key in curve.keys if key != x_key)
        x = point[x_key] if x_key in numeric else plain(point[x_key])
        for row in _by_arm(entry):
            rows.append(row | {"x": x, "series": ", ".join(filter(None, [row["series"], rest]))})
    if x_key in numeric:
        ticks = sorted(set(values[x_key]))
        kind: Any = "log" if ticks[0] > 0 and ticks[-1] >= 8 * ticks[0] else "linear"
        scale = alt.Scale(type=kind, zero=False, nice=False, padding=20)
        x_axis = alt.X("x:Q", scale=scale, axis=alt.Axis(title=printable(x_key), values=ticks))
    else:
        axis = alt.Axis(title=printable(x_key), labelAngle=0, labelLimit=2 * WIDTH // len(rows))
        x_axis = alt.X("x:N", sort=None, axis=axis)
    chart = curves(rows, x_axis, _ruler(rows).encoding(_OVERHEAD), joined=x_key in numeric)
    return svg(chart.properties(width=2 * WIDTH - 120, height=HEIGHT), rows)


def history_chart(histories: dict[str, list[Group]]) -> str:
    """Draws each experiment's overhead over time. A line joins only runs under like conditions."""
    rows = [
        row
        | {"x": f"{entry.started:%y-%m-%d %H:%M:%S}", "run": f"{index} {row['series']}"}
        | {"about": f"{row['about']} on {tables.machine(group.conditions)}"}
        for groups in histories.values()
        for index, group in enumerate(groups)
        for entry in group.entries
        for row in _by_arm(entry)
    ]
    day = "slice(datum.value, 0, 8)"
    x_axis = alt.X("x:O", axis=alt.Axis(title=None, labelAngle=0, labelExpr=day, labelOverlap=True))
    panel = curves(rows, x_axis, {"title": _OVERHEAD}, joined=True, line="run")
    panels = panel.properties(width=210, height=120).facet(
        alt.Facet("name:N", title=None, header=alt.Header(labelFontSize=12, labelLimit=240)),
        columns=4,
    )
    return svg(panels.resolve_scale(x="independent", y="independent"), rows)


def interval_row(name: str, series: str, value: float, bounds: Interval | None) -> Datum:
    """Returns the chart data for one value in percent and its interval."""
    low, high = bounds or (value, value)
    about = f"{name}, {series}: {with_interval(value, bounds)}"
    return {"name": name, "series": series, "y": value, "low": low, "high": high, "about": about}


def _by_arm(entry: Entry) -> Iterator[Datum]:
    for arm, figure in overheads(entry.result).items():
        yield interval_row(entry.name, arm_label(arm), *figure)


def _ruler(rows: Sequence[Datum]) -> Ruler:
    return Ruler.around([r["y"] for r in rows], [r[end] for r in rows for end in ("low", "high")])


def _series(rows: Sequence[Datum]) -> list[str]:
    """Returns the names of the rows' series, with the unmerged ones first."""
    names = dict.fromkeys(row["series"] for row in rows)
    return sorted(names, key=lambda name: not name.startswith("unmerged"))


def _intervals(group: Group, rows: list[Datum], width: int, titled: bool = False) -> str:
    """Draws a line of dots and intervals for each experiment, in the leaderboard's order."""
    series = _series(rows)
    ruler = _ruler(rows)
    order = {entry.name: place for place, entry in enumerate(group.entries)}
    rows = sorted(rows, key=lambda row: order[row["name"]])
    x_axis = ruler.encoding(_OVERHEAD, orient="top", labelOverlap="greedy", labelSeparation=8)
    names = alt.Axis(title=None, grid=True, gridOpacity=0.6, labelLimit=min(width - 50, 300))
    base = start().encode(
        y=alt.Y("name:N", sort=None, axis=names),
        color=colour("series", series),
    )
    zero = alt.Chart({"values": [{"y": 0}]}).mark_rule(color="#8c959f", aria=False)
    chart = alt.layer(
        base.mark_rule(strokeWidth=2, opacity=0.75, aria=False).encode(
            x=alt.X("low:Q", **x_axis), x2="high:Q"
        ),
        zero.encode(x=alt.X("y:Q", **x_axis)),
        dots(base, size=40).encode(x=alt.X("y:Q", **x_axis)),
    ).properties(width=width, height=alt.Step(_ROW_HEIGHT if len(order) > 12 else 28))
    if titled:
        about = f"Extra time over the base, with 95% intervals. {tables.subtitle(group.conditions)}"
        heading = printable(tables.title(group.conditions))
        chart = chart.properties(title=alt.Title(heading, subtitle=printable(about)))
    return svg(chart, rows)


def _scatter(group: Group, figure: str, title: str, tick_format: str) -> str | None:
    """Draws the overhead against `figure`, which gets a logarithmic x axis."""
    rows: list[Datum] = []
    for entry in group.entries:
        arm = leading_arm(entry.result)[0]
        cost = figures_of(entry.result, arm)[figure] or 0
        if cost > 0:
            row = interval_row(entry.name, arm, *overheads(entry.result)[arm])
            rows.append(row | {"x": cost, "about": f"{row['about']} at {cost:,}"})
    if len(rows) < 2:
        return None
    low = math.floor(math.log10(min(row["x"] for row in rows)))
    high = math.floor(math.log10(max(row["x"] for row in rows)) + 0.3) + 1
    axis = alt.Axis(title=title, values=[10**n for n in range(low, high + 1)], format=tick_format)
    x = alt.X("x:Q", scale=alt.Scale(type="log", domain=[10**low, 10**high]), axis=axis)
    ruler = _ruler(rows)
    places = [((math.log10(r["x"]) - low) / (high - low), ruler.position(r["y"])) for r in rows]
    label_those_that_fit(rows, places)
    up = ruler.encoding(_OVERHEAD)
    base = start().encode(x=x)
    at = base.encode(y=alt.Y("y:Q", **up))
    chart = alt.layer(
        base.mark_rule(color=COLOURS[0], opacity=0.5, aria=False).encode(
            y=alt.Y("low:Q", **up), y2="high:Q"
        ),
        dots(at, color=COLOURS[0], size=36, opacity=0.85),
        at.mark_text(align="left", dx=6, fontSize=10, aria=False).encode(text="label:N"),
    )
    return svg(chart.properties(width=WIDTH, height=HEIGHT), rows)


def curves(
    rows: list[Datum], x: alt.X, up: dict[str, Any], joined: bool, line: str = "series"
) -> Any:
    """Returns a chart of dots with interval bars.

    `up` holds the options of the y axis. If `joined`, a line joins the dots that have the same
    value in the field that `line` names.
    """
    base = start().encode(x=x, color=colour("series", _series(rows)))
    at = base.encode(y=alt.Y("y:Q", **up))
    bars = base.mark_rule(opacity=0.7, aria=False)
    layers = [bars.encode(y=alt.Y("low:Q", **up), y2="high:Q"), dots(at, size=40)]
    if joined:
        layers.insert(0, at.mark_line(strokeWidth=1.5, aria=False).encode(detail=f"{line}:N"))
    return alt.layer(*layers)


def bar_chart(rows: list[Datum], title: str) -> str:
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
