"""Bars that are split into their parts, for `training` and `fit`."""

from collections.abc import Mapping

import altair as alt

from adapterbench.views.grids import spoken
from adapterbench.views.report.drawing import WIDTH, colour, start, svg


def parts_chart(bars: Mapping[str, Mapping[str, float]], unit: str) -> str:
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
