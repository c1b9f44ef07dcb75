"""The charts of `ship`."""

from collections.abc import Iterator

import altair as alt

from adapterbench.schema.result import Result
from adapterbench.schema.shipping import Shipping
from adapterbench.stats.samples import BASE
from adapterbench.views.document import Figure
from adapterbench.views.report.drawing import HEIGHT, WIDTH, colour, start, svg

# Each measure has a title, and a direction that is better. The first that any form has is drawn.
_QUALITY = {
    "exact_match": ("Exact match", "Higher"),
    "answer_loss": ("Answer loss", "Lower"),
    "shift": ("Shift of the predictions", "Lower"),
}
_COSTS = {"total_time": ("time", "Seconds for a request"), "size_mb": ("size", "Size, MiB")}
# There are more forms than colours, so shapes tell them apart too.
_SHAPES = ["circle", "square", "diamond", "triangle-up", "cross"]


def charts(result: Result) -> Iterator[Figure]:
    forms = (result.shipping or Shipping()).forms
    measures = [key for key in _QUALITY if any(form[key] is not None for form in forms)]
    if not measures:
        return
    quality = measures[0]
    title, better = _QUALITY[quality]
    for cost, (noun, x_title) in _COSTS.items():
        # Times in llama.cpp are not comparable with those in PyTorch, but sizes are.
        comparable = [form for form in forms if cost == "size_mb" or form.against == BASE]
        rows = [
            {
                "series": form.name,
                "x": form[cost],
                "y": form[quality],
                "about": f"{form.name}: {title} {form[quality]:.3g}; {x_title} {form[cost]:,.4g}",
            }
            for form in comparable
            if form[cost] and form[quality] is not None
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
                x=alt.X("x:Q", title=x_title, scale=alt.Scale(zero=True)),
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
