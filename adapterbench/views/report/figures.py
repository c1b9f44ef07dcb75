"""The charts of a report's sections, each with its heading and caption."""

from collections.abc import Iterator, Sequence

import altair as alt

from adapterbench.comparison.leaderboards import Curve, Group
from adapterbench.schema.concurrency import UnderLoad
from adapterbench.views.document import Figure
from adapterbench.views.grids import LOAD_FIGURES
from adapterbench.views.report.charts import (
    LOSS_CAPTION,
    curves,
    history_chart,
    interval_row,
    leaderboard_loss_chart,
    overhead_chart,
    parameter_chart,
    sweep_chart,
)
from adapterbench.views.report.drawing import small_svg


def overhead_figures(group: Group) -> Iterator[Figure]:
    caption = "A bar is a 95% interval. A method that cannot merge has one dot."
    yield (
        "Which costs least, and does merging remove the cost?",
        caption,
        overhead_chart(group, 820),
    )


def narrow_overhead_chart(group: Group) -> str:
    return overhead_chart(group, 200)


def trade_off_figures(group: Group) -> Iterator[Figure]:
    if chart := leaderboard_loss_chart(group):
        yield "Which gives the best answers for its time?", LOSS_CAPTION, chart
    if chart := parameter_chart(group):
        yield "Is a larger adapter slower?", "Point at a dot for its name.", chart


def sweep_figures(curve: Curve) -> Iterator[Figure]:
    caption = (
        "Each point is a run of its own, so times are less exact between points than overheads."
    )
    heading = f"How does {curve.experiment} change with {' and '.join(curve.keys)}?"
    yield heading, caption, sweep_chart(curve)


def history_figures(histories: dict[str, list[Group]]) -> Iterator[Figure]:
    caption = "From git and the files given. A line joins only like work on like hardware."
    yield "Has the overhead changed from run to run?", caption, history_chart(histories)


def load_figures(found: Sequence[UnderLoad]) -> Iterator[Figure]:
    across = alt.X("x:O", axis=alt.Axis(title="Clients at once", labelAngle=0))
    for key, (heading, _) in LOAD_FIGURES.items():
        rows = [
            interval_row(f"{row.clients} clients", row.arm, figure.change_pct, figure.change_ci_pct)
            | {"x": row.clients}
            for row in found
            if (figure := row[key]) and figure.change_pct is not None
        ]
        if rows:
            chart = curves(rows, across, {"title": "Change against the base, %"}, True)
            better = "Higher" if key == "tokens_per_second" else "Lower"
            yield heading, f"{better} is better. A bar is a 95% interval.", small_svg(chart, rows)
