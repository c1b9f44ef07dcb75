"""The charts of a report's sections, each with its heading and caption."""

from collections.abc import Iterator, Sequence

import altair as alt

from adapterbench.comparison.leaderboards import Curve, Group
from adapterbench.comparison.published import Joined
from adapterbench.experiment.settings import LatencyTarget
from adapterbench.schema.concurrency import LoadFigure, UnderLoad
from adapterbench.schema.result import Result
from adapterbench.views import load
from adapterbench.views.document import Figure
from adapterbench.views.report.charts import (
    LOSS_CAPTION,
    accuracy_chart,
    curves,
    history_chart,
    interval_row,
    leaderboard_loss_chart,
    overhead_chart,
    parameter_chart,
    sweep_chart,
)
from adapterbench.views.report.drawing import Datum, small_svg
from adapterbench.views.text import milliseconds


def overhead_figures(group: Group) -> Iterator[Figure]:
    caption = "A bar is a 95% interval. A method that cannot merge has one dot."
    yield (
        "Which costs least, and does merging remove the cost?",
        caption,
        overhead_chart(group, width=820),
    )


def narrow_overhead_chart(group: Group) -> str:
    return overhead_chart(group, width=200)


def trade_off_figures(group: Group) -> Iterator[Figure]:
    if chart := leaderboard_loss_chart(group):
        yield "Which gives the best answers for its time?", LOSS_CAPTION, chart
    if chart := parameter_chart(group):
        yield "Is a larger adapter slower?", "Point at a dot for its name.", chart


def published_figures(rows: Sequence[Joined]) -> Iterator[Figure]:
    if timed := [row for row in rows if row.ours]:
        caption = "Higher is more accurate, and further left is faster. A bar is a 95% interval."
        yield "What does each method buy, and what does it cost?", caption, accuracy_chart(timed)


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
    found = result.concurrency or []
    yield from _by_clients([row for row in found if row.clients])
    yield from _by_rate([row for row in found if row.request_rate], load.target_of(result))


def _by_clients(found: Sequence[UnderLoad]) -> Iterator[Figure]:
    x_axis = alt.X("x:O", axis=alt.Axis(title="Clients at once", labelAngle=0))
    for key in load.WITH_CLIENTS:
        rows = [
            interval_row(f"{row.clients} clients", row.arm, figure.change_pct, figure.change_ci_pct)
            | {"x": row.clients}
            for row in found
            if (figure := row[key]) and figure.change_pct is not None
        ]
        if rows:
            chart = curves(rows, x_axis, {"title": "Change against the base, %"}, joined=True)
            better = "Higher" if key == "tokens_per_second" else "Lower"
            caption = f"{better} is better. A bar is a 95% interval."
            yield load.FIGURES[key], caption, small_svg(chart, rows)


def _by_rate(found: Sequence[UnderLoad], target: LatencyTarget | None) -> Iterator[Figure]:
    x_axis = alt.X("x:Q", title="Requests a second", scale=alt.Scale(zero=True))
    limits = {}
    if target:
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
