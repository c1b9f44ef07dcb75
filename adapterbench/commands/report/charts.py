"""The charts of a report's own sections, each with its heading and caption."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import altair as alt

from adapterbench.analysis.headline import figures_of, leading_arm, overheads
from adapterbench.commands.report import tables
from adapterbench.commands.report.leaderboards import Curve, Group, point_of
from adapterbench.commands.report.published import Joined
from adapterbench.experiment.sweep import plain
from adapterbench.schema.concurrency import LoadFigure, UnderLoad
from adapterbench.schema.result import Result
from adapterbench.settings.values import LatencyTarget
from adapterbench.storage.result_sets import Entry
from adapterbench.views import load
from adapterbench.views.charts import (
    ANSWER_LOSS,
    OVERHEAD_TITLE,
    curves,
    interval_row,
    line_chart,
    quality_against_overhead,
    ruler_for,
    series_of,
)
from adapterbench.views.document import Figure
from adapterbench.views.drawing import (
    COLOURS,
    HEIGHT,
    WIDTH,
    Datum,
    colour,
    dots,
    label_those_that_fit,
    small_svg,
    start,
    svg,
)
from adapterbench.views.grids import arm_label
from adapterbench.views.models import ModelRow, row_of
from adapterbench.views.text import milliseconds, printable

_ROW_HEIGHT = 17
_EQUAL_WORK = "Models that do the same work are drawn as equal, unless their times clearly differ."


def overhead_figures(group: Group) -> Iterator[Figure]:
    caption = f"A bar is a 95% interval. A method that cannot merge has one dot. {_EQUAL_WORK}"
    yield (
        "Which costs least, and does merging remove the cost?",
        caption,
        overhead_chart(group, width=820),
    )


def trade_off_figures(group: Group) -> Iterator[Figure]:
    if len(rows := _scored_alike(group)) > 1:
        caption, chart = quality_against_overhead(rows, ANSWER_LOSS)
        yield "Which gives the best answers for its time?", caption, chart
    if by_size := parameter_chart(group):
        yield "Is a larger adapter slower?", "Point at a dot for its name.", by_size


def _scored_alike(group: Group) -> list[ModelRow]:
    """Returns a row for each experiment that has a loss on the same answers as the first one."""
    rows = []
    first_tokens = None
    for entry in group.entries:
        info = entry.result.generation_info
        row = row_of(info, leading_arm(entry.result)[0])
        if info.answers and row.scores.answer_loss is not None:
            first_tokens = first_tokens or info.answers.tokens
            if info.answers.tokens == first_tokens:
                rows.append(replace(row, name=entry.name))
    return rows


def published_figures(rows: Sequence[Joined]) -> Iterator[Figure]:
    if numbers := _numbers_of_the_best(rows):
        names = "; ".join(f"{number} is {name}" for name, number in numbers.items())
        caption = (
            "Higher is more accurate, and further left is faster. A bar is a 95% interval. "
            f"The best trade-offs are numbered: {names}."
        )
        yield "What does each method buy, and what does it cost?", caption, accuracy_chart(rows)


def _numbers_of_the_best(rows: Sequence[Joined]) -> dict[str, str]:
    """Returns, by name, the number that marks each best trade-off in the chart and its caption."""
    best = (row.theirs.name for row in rows if row.is_best)
    return {name: str(number) for number, name in enumerate(best, 1)}


def sweep_figures(curve: Curve) -> Iterator[Figure]:
    caption = (
        "Each point is a run of its own, so times are less exact between points than overheads."
    )
    heading = f"How does {curve.experiment} change with {' and '.join(curve.keys)}?"
    yield heading, caption, sweep_chart(curve)


def history_figures(histories: dict[str, list[Group]]) -> Iterator[Figure]:
    caption = "From git and the files given. A line joins only like work on like hardware."
    yield "Has the overhead changed from run to run?", caption, history_chart(histories)


def load_figures(result: Result) -> Iterator[Figure]:
    """Yields the charts of a server under load, by the number of clients and by request rate."""
    found = result.concurrency or []
    yield from _by_clients([row for row in found if row.clients])
    yield from _by_rate([row for row in found if row.request_rate], load.target_of(result))


def _by_clients(found: Sequence[UnderLoad]) -> Iterator[Figure]:
    for key in load.WITH_CLIENTS:
        rows = [
            interval_row(f"{row.clients} clients", row.arm, figure.change) | {"x": row.clients}
            for row in found
            if (figure := row[key]) and figure.change
        ]
        if rows:
            chart = line_chart(rows, "Clients at once", "Change against the base, %")
            better = "Higher" if key == "tokens_per_second" else "Lower"
            caption = f"{better} is better. A bar is a 95% interval."
            yield load.FIGURES[key], caption, chart


def _by_rate(found: Sequence[UnderLoad], target: LatencyTarget | None) -> Iterator[Figure]:
    x_axis = alt.X("x:Q", title="Requests a second", scale=alt.Scale(zero=True))
    limits = {}
    if target:
        # The chart is of the 90th percentile, so a target for another share gets no line.
        limits["time_to_first_token_p90"] = target.first_token_ms if target.share == 0.9 else None
        limits["time_between_tokens"] = target.between_tokens_ms
    for key in load.AT_A_RATE:
        rows = [_latency_row(row, row[key]) for row in found if row[key]]
        if not rows:
            continue
        # One very wide interval runs off the edge, and does not squeeze the rest.
        top = 1.3 * max(limits.get(key) or 0, *(row["y"] for row in rows))
        y_axis: Datum = {"title": "Milliseconds", "scale": alt.Scale(domain=[0, top], clamp=True)}
        chart = curves(rows, x_axis, y_axis, joined=True)
        caption = "A bar is a 95% interval."
        if limit := limits.get(key):
            line = alt.Chart({"values": [{"y": limit}]}).mark_rule(strokeDash=[4, 4], aria=False)
            chart += line.encode(y=alt.Y("y:Q", **y_axis))
            caption += " The dashed line is the target."
        yield f"{load.FIGURES[key]}, by rate", caption, small_svg(chart, rows)


def _latency_row(row: UnderLoad, figure: LoadFigure) -> Datum:
    low, high = figure.value_ci or (figure.value, figure.value)
    about = f"{row.arm} at {row.request_rate:g} a second: {milliseconds(figure.value)} ms"
    at = {"x": row.request_rate, "y": 1000 * figure.value, "low": 1000 * low, "high": 1000 * high}
    return at | {"series": row.arm, "about": about}


def overhead_chart(group: Group, width: int = 620, titled: bool = False) -> str:
    rows = []
    for name, by_arm in group.shown.items():
        for arm, shown in by_arm.items():
            row = interval_row(name, arm_label(arm), shown.overhead)
            if shown.is_as_the_base:
                row["about"] = f"{name}, {arm}: does the base's work"
            rows.append(row)
    return _intervals(group, rows, width, titled)


def parameter_chart(group: Group) -> str | None:
    return _scatter(group, "trainable_params", title="Trainable parameters", tick_format="~s")


def accuracy_chart(joined: Sequence[Joined], width: int = 740) -> str:
    """Draws accuracy against overhead. A line joins the best trade-offs.

    Those are numbered, since their names are long enough to cover the axis or each other.
    """
    rows = []
    numbers = _numbers_of_the_best(joined)
    for each in joined:
        if not each.change:
            continue
        name = each.theirs.name
        right = 100 * each.theirs.test_accuracy
        row = interval_row(name, f"{right:.1f}% right", each.change)
        series = "best trade-off" if each.is_best else "other"
        rows.append(row | {"right": right, "series": series, "label": numbers.get(name, "")})
    x_axis = ruler_for(rows).encoding(OVERHEAD_TITLE, labelOverlap=True)
    up = alt.Y("right:Q", title="Test accuracy, %", scale=alt.Scale(zero=False, padding=20))
    base = start().encode(y=up, color=colour("series", ["best trade-off", "other"]))
    at = base.encode(x=alt.X("y:Q", **x_axis))
    chart = alt.layer(
        base.mark_rule(opacity=0.5, aria=False).encode(x=alt.X("low:Q", **x_axis), x2="high:Q"),
        at.mark_line(interpolate="step-after", aria=False).transform_filter("datum.label"),
        dots(at),
        # Above and to the left of a best trade-off there is no line, and no other dot.
        at.mark_text(align="right", dx=-5, dy=-9, fontSize=13, aria=False).encode(text="label:N"),
    )
    return svg(chart.properties(width=width, height=HEIGHT + 60), rows)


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
    chart = curves(rows, x_axis, ruler_for(rows).encoding(OVERHEAD_TITLE), joined=x_key in numeric)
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
    # A Vega expression that keeps only the date of "x".
    day = "slice(datum.value, 0, 8)"
    x_axis = alt.X("x:O", axis=alt.Axis(title=None, labelAngle=0, labelExpr=day, labelOverlap=True))
    panel = curves(rows, x_axis, {"title": OVERHEAD_TITLE}, joined=True, line="run")
    panels = panel.properties(width=210, height=120).facet(
        alt.Facet("name:N", title=None, header=alt.Header(labelFontSize=12, labelLimit=240)),
        columns=4,
    )
    return svg(panels.resolve_scale(x="independent", y="independent"), rows)


def _by_arm(entry: Entry) -> Iterator[Datum]:
    for arm, figure in overheads(entry.result).items():
        yield interval_row(entry.name, arm_label(arm), figure)


def _intervals(group: Group, rows: list[Datum], width: int, titled: bool = False) -> str:
    """Draws a line of dots and intervals for each experiment, in the leaderboard's order."""
    series = series_of(rows)
    ruler = ruler_for(rows)
    order = {entry.name: place for place, entry in enumerate(group.entries)}
    rows = sorted(rows, key=lambda row: order[row["name"]])
    x_axis = ruler.encoding(OVERHEAD_TITLE, orient="top", labelOverlap="greedy", labelSeparation=8)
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
        work = printable(tables.subtitle(group.conditions))
        about = ["Extra time over the base, with 95% intervals.", *textwrap.wrap(work, 100)]
        heading = printable(tables.title(group.conditions))
        chart = chart.properties(title=alt.Title(heading, subtitle=[*about, _EQUAL_WORK]))
    return svg(chart, rows)


def _scatter(group: Group, figure: str, title: str, tick_format: str) -> str | None:
    """Draws the overhead against `figure`, which gets a logarithmic x axis."""
    rows: list[Datum] = []
    for entry in group.entries:
        arm = leading_arm(entry.result)[0]
        cost = figures_of(entry.result, arm)[figure] or 0
        if cost > 0:
            row = interval_row(entry.name, arm, group.leading(entry).overhead)
            rows.append(row | {"x": cost, "about": f"{row['about']} at {cost:,}"})
    if len(rows) < 2:
        return None
    low = math.floor(math.log10(min(row["x"] for row in rows)))
    # The axis ends at a power of ten, at least 0.3 decades beyond the last dot.
    high = math.floor(math.log10(max(row["x"] for row in rows)) + 0.3) + 1
    axis = alt.Axis(title=title, values=[10**n for n in range(low, high + 1)], format=tick_format)
    x = alt.X("x:Q", scale=alt.Scale(type="log", domain=[10**low, 10**high]), axis=axis)
    ruler = ruler_for(rows)
    places = [((math.log10(r["x"]) - low) / (high - low), ruler.position(r["y"])) for r in rows]
    label_those_that_fit(rows, places)
    up = ruler.encoding(OVERHEAD_TITLE)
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
