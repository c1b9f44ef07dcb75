"""The charts of `explain`."""

from collections.abc import Iterator, Mapping

import altair as alt

from adapterbench.schema.explanation import Explanation, Part
from adapterbench.schema.result import Result
from adapterbench.views.document import Figure
from adapterbench.views.report.charts import bar_chart, curves, interval_row
from adapterbench.views.report.drawing import Datum, small_svg

_OF_THE_BASE = "Percent of the base's time"


def charts(result: Result) -> Iterator[Figure]:
    found = result.explanation or Explanation()
    types: list[Datum] = []
    layers: list[Datum] = []
    for phase, split in found.phases.items():
        rest = {"not attributed": split.unattributed} if split.unattributed else {}
        types += _rows(split.by_module_type | rest, phase)
        layers += _rows(split.by_layer, phase)
    if types:
        types.sort(key=lambda row: row["name"] == "not attributed")
        caption = "The parts of a phase add up to its overhead."
        yield "By module type", caption, bar_chart(types, _OF_THE_BASE)
    names = list(dict.fromkeys(row["name"] for row in layers))
    if len(names) > 1:
        # If all layers are in one list, such as "model.layers", their numbers are enough as labels.
        parents = {name.rpartition(".")[0] for name in names if name[-1:].isdigit()}
        prefix = f"{parents.pop()}." if len(parents) == 1 else ""
        layers = [row | {"x": row["name"].removeprefix(prefix)} for row in layers]
        numbered = all(len(row["x"]) < 4 for row in layers)
        angle = 0 if numbered else -45
        axis = alt.Axis(title="Layer", labelAngle=angle, labelOverlap=numbered, labelSeparation=6)
        x_axis = alt.X("x:N", sort=None, axis=axis)
        chart = curves(layers, x_axis, {"title": _OF_THE_BASE}, joined=True)
        yield "By layer", "In the model's order.", small_svg(chart, layers)
    gains = [
        interval_row(name, "time saved", remedy.gain_pct, remedy.gain_ci_pct)
        for name, remedy in found.remedies.items()
        if remedy.gain_pct is not None
    ]
    if gains:
        caption = "Each against the adapter as it is, in lockstep."
        yield "Remedies", caption, bar_chart(gains, "Time saved, %")


def _rows(parts: Mapping[str, Part], phase: str) -> Iterator[Datum]:
    for name, part in parts.items():
        yield interval_row(name, phase, part.overhead_pct, part.overhead_ci_pct)
