"""The charts of `serving`."""

from collections.abc import Iterator

import altair as alt

from adapterbench.schema.result import Result
from adapterbench.schema.serving import Serving
from adapterbench.stats.estimate import Interval
from adapterbench.studies.serving.view import operation_name
from adapterbench.views.document import Figure
from adapterbench.views.report.charts import curves, interval_row
from adapterbench.views.report.drawing import Datum, small_svg


def charts(result: Result) -> Iterator[Figure]:
    found = result.serving or Serving()
    x_axis = alt.X("x:O", axis=alt.Axis(title="Adapters loaded", labelAngle=0))
    overheads = [
        interval_row(f"{row.adapters} loaded", name, part.overhead_pct, part.overhead_ci_pct)
        | {"x": row.adapters}
        for row in found.loaded
        for name, part in (("total", row), ("decode", row.decode))
        if part and part.overhead_pct is not None
    ]
    if overheads:
        chart = curves(overheads, x_axis, {"title": "Overhead, %"}, joined=True)
        yield "With one adapter active", "Against the base.", small_svg(chart, overheads)
    times = [
        _time_row(row.adapters, operation_name(name), duration.time, duration.time_ci)
        for row in found.loaded
        for name, duration in row.operations.items()
        if duration.time
    ]
    if times:
        y_axis = {
            "scale": alt.Scale(type="log"),
            "axis": alt.Axis(title="Milliseconds", tickCount=4),
        }
        chart = curves(times, x_axis, y_axis, joined=True)
        caption = "The median, and the range of six repeats."
        yield "Between requests", caption, small_svg(chart, times)


def _time_row(adapters: int, name: str, time: float, bounds: Interval | None) -> Datum:
    shortest, longest = bounds or (time, time)
    value, low, high = 1000 * time, 1000 * shortest, 1000 * longest
    about = f"{name} with {adapters} loaded: {value:.3g} ms"
    return {"x": adapters, "series": name, "y": value, "low": low, "high": high, "about": about}
