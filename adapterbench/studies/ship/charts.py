"""The charts of `ship`."""

from collections.abc import Iterator

import altair as alt

from adapterbench.schema.result import Result
from adapterbench.schema.shipping import Shipping
from adapterbench.stats.samples import BASE
from adapterbench.views.document import Figure
from adapterbench.views.report.drawing import HEIGHT, WIDTH, colour, start, svg

_QUALITY = {
    "exact_match": ("Exact match", "Higher"),
    "answer_loss": ("Answer loss", "Lower"),
    "shift": ("Shift of the predictions", "Lower"),
}
_COSTS = {"total_time": ("time", "Seconds for a request"), "size_mb": ("size", "Size, MiB")}
# More forms than colours, so shapes tell them apart too.
_SHAPES = ["circle", "square", "diamond", "triangle-up", "cross"]


def charts(result: Result) -> Iterator[Figure]:
    forms = (result.shipping or Shipping()).forms
    if not (quality := next((k for k in _QUALITY if any(f[k] is not None for f in forms)), None)):
        return
    title, better = _QUALITY[quality]
    for cost, (noun, across) in _COSTS.items():
        rows = [
            {"series": f.name, "x": f[cost], "y": f[quality]}
            | {"about": f"{f.name}: {title} {f[quality]:.3g}; {across} {f[cost]:,.4g}"}
            for f in forms
            if f[cost] and f[quality] is not None and (cost == "size_mb" or f.against == BASE)
        ]
        if not rows:
            continue
        names = [form.name for form in forms]
        shapes = alt.Scale(
            domain=names, range=[_SHAPES[n % len(_SHAPES)] for n in range(len(names))]
        )
        legend = alt.Legend(title=None, orient="bottom", columns=3)
        chart = (
            start()
            .mark_point(filled=True, size=90, opacity=0.85)
            .encode(
                x=alt.X("x:Q", title=across, scale=alt.Scale(zero=True)),
                y=alt.Y("y:Q", title=title, scale=alt.Scale(zero=True)),
                color=colour("series", names).legend(legend),
                shape=alt.Shape("series:N", scale=shapes, legend=legend),
                description="about:N",
            )
        )
        caption = f"{better} and further left is better."
        yield (
            f"{title} against {noun}",
            caption,
            svg(chart.properties(width=WIDTH, height=HEIGHT), rows),
        )
