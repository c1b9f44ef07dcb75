"""The charts of `explain` and `serving`: each a heading, a caption and SVG."""

from collections.abc import Iterator, Mapping
from typing import Any

import altair as alt

from adapterbench.schema.explanation import Explanation, Part, Serving
from adapterbench.schema.result import BenchmarkResult
from adapterbench.schema.sections import Interval
from adapterbench.studies.serving.view import operation_name
from adapterbench.views.report.charts import curves, interval_row
from adapterbench.views.report.drawing import WIDTH, Datum, colour, start, svg

Figure = tuple[str, str, str]
_HEIGHT = 200
_OF_THE_BASE = "Percent of the base's time"


def study_charts(result: BenchmarkResult) -> list[Figure]:
    return [
        *(_explanation(result.explanation) if result.explanation else ()),
        *(_serving(result.serving) if result.serving else ()),
    ]


def _explanation(found: Explanation) -> Iterator[Figure]:
    types, layers = list[Datum](), list[Datum]()
    for phase, own in found.phases.items():
        rest = {"not attributed": own.unattributed} if own.unattributed else {}
        types += _rows(own.by_module_type | rest, phase)
        layers += _rows(own.by_layer, phase)
    if types:
        caption = "The parts of a phase add up to its overhead."
        yield "By module type", caption, _bars(types, _OF_THE_BASE)
    names = list(dict.fromkeys(row["name"] for row in layers))
    if len(names) > 1:
        lists = {name.rpartition(".")[0] for name in names if name[-1:].isdigit()}
        shared = f"{lists.pop()}." if len(lists) == 1 else ""
        layers = [row | {"x": row["name"].removeprefix(shared)} for row in layers]
        numbered = all(len(row["x"]) < 4 for row in layers)
        angle = 0 if numbered else -45
        axis = alt.Axis(title="Layer", labelAngle=angle, labelOverlap=numbered, labelSeparation=6)
        chart = curves(layers, alt.X("x:N", sort=None, axis=axis), {"title": _OF_THE_BASE}, True)
        yield "By layer", "In the model's order.", _sized(chart, layers)
    gains = [
        interval_row(name, "time saved", own.gain_pct, own.gain_ci_pct)
        for name, own in found.remedies.items()
        if own.gain_pct is not None
    ]
    if gains:
        caption = "Each against the adapter as it is, in lockstep."
        yield "Remedies", caption, _bars(gains, "Time saved, %")


def _rows(parts: Mapping[str, Part], phase: str) -> Iterator[Datum]:
    for name, own in parts.items():
        yield interval_row(name, phase, own.overhead_pct, own.overhead_ci_pct)


def _bars(rows: list[Datum], title: str) -> str:
    series = list(dict.fromkeys(row["series"] for row in rows))
    names = sorted(dict.fromkeys(row["name"] for row in rows), key="not attributed".__eq__)
    rows = sorted(rows, key=lambda row: names.index(row["name"]))
    base = start().encode(
        y=alt.Y("name:N", sort=None, title=None), yOffset=alt.YOffset("series:N", sort=None)
    )
    bars = base.mark_bar().encode(
        x=alt.X("y:Q", title=title), color=colour("series", series), description="about:N"
    )
    whiskers = base.mark_rule(color="#24292f", aria=False).encode(x="low:Q", x2="high:Q")
    height = len(names) * (14 * len(series) + 12)
    return svg(alt.layer(bars, whiskers).properties(width=WIDTH - 60, height=height), rows)


def _serving(found: Serving) -> Iterator[Figure]:
    across = alt.X("x:O", axis=alt.Axis(title="Adapters loaded", labelAngle=0))
    overheads = [
        interval_row(f"{own.adapters} loaded", name, part.overhead_pct, part.overhead_ci_pct)
        | {"x": own.adapters}
        for own in found.loaded
        for name, part in (("total", own), ("decode", own.decode))
        if part and part.overhead_pct is not None
    ]
    if overheads:
        chart = curves(overheads, across, {"title": "Overhead, %"}, True)
        yield "With one adapter active", "Against the base.", _sized(chart, overheads)
    times = [
        _time_row(own.adapters, operation_name(name), duration.time, duration.time_ci)
        for own in found.loaded
        for name, duration in own.operations.items()
        if duration.time
    ]
    if times:
        up = {"scale": alt.Scale(type="log"), "axis": alt.Axis(title="Milliseconds", tickCount=4)}
        caption = "The median, and the range of six repeats."
        yield "Between requests", caption, _sized(curves(times, across, up, True), times)


def _time_row(adapters: int, name: str, time: float, bounds: Interval | None) -> Datum:
    value, low, high = (1000 * seconds for seconds in (time, *(bounds or (time, time))))
    about = f"{name} with {adapters} loaded: {value:.3g} ms"
    return {"x": adapters, "series": name, "y": value, "low": low, "high": high, "about": about}


def _sized(chart: Any, rows: list[Datum]) -> str:
    return svg(chart.properties(width=WIDTH, height=_HEIGHT), rows)
