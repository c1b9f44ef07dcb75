"""The charts of a run under load."""

from collections.abc import Iterator, Sequence

import altair as alt

from adapterbench.schema.concurrency import UnderLoad
from adapterbench.views.grids import LOAD_FIGURES
from adapterbench.views.report.charts import curves, interval_row
from adapterbench.views.report.drawing import small_svg
from adapterbench.views.studies import Figure


def load_charts(found: Sequence[UnderLoad]) -> Iterator[Figure]:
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
