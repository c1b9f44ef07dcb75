"""Scales, marks and rendering that the charts share. A chart becomes SVG here, not in a browser."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import altair as alt
import vl_convert

from adapterbench.views.text import printable

Datum = dict[str, Any]
"""One row of a chart's data."""

# Okabe and Ito's colours and a grey, which colour-blind readers can tell apart.
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999"]
WIDTH, HEIGHT = 470, 300
# Labels are placed on a grid. These three sizes are in pixels.
_CELL_WIDTH, _CELL_HEIGHT = 8, 7
_CHARACTER_WIDTH = 5.6
_LONGEST_LABEL = 32
# An axis that spans more than _LINEAR_UP_TO is linear only within _LINEAR_WITHIN of zero.
_LINEAR_WITHIN = 5.0
_LINEAR_UP_TO = 40.0
_TICKS = [0, *(sign * m * 10**e for sign in (1, -1) for e in range(7) for m in (1, 2, 5))]
_INK = "#24292f"
_CONFIG = {
    "view": {"stroke": None},
    # A browser's font may be wider than the one that the labels were measured in.
    "padding": {"left": 36, "right": 16, "top": 5, "bottom": 5},
    "axis": {
        "labelFontSize": 11,
        "titleFontSize": 12,
        "titleFontWeight": "normal",
        "labelColor": _INK,
        "titleColor": _INK,
        "gridColor": "#e8eaed",
        "domain": False,
        "ticks": False,
        "labelPadding": 6,
        "labelLimit": 300,
    },
    "legend": {"orient": "top", "labelFontSize": 12, "labelLimit": 900, "columnPadding": 22},
    "title": {"anchor": "start", "fontSize": 15, "subtitleColor": "#57606a", "offset": 10},
}


@dataclass(frozen=True)
class Ruler:
    """The range and scale of an axis.

    It is linear for small values. If some are large, it is linear near zero and logarithmic beyond.
    """

    low: float
    high: float

    @classmethod
    def around(cls, values: Sequence[float], bounds: Sequence[float] = ()) -> Self:
        """Returns a ruler that covers zero, the values and, up to a limit, the `bounds`.

        A very wide interval runs off the edge, so that it does not squeeze the rest.
        """
        low, high = min(0, *values), max(0, *values)
        low = max(min([low, *bounds]), 1.5 * low - 5)
        high = min(max([high, *bounds]), 1.5 * high + 5)
        return cls(low - 0.5 + 0.1 * low, high + 0.5 + 0.1 * high)

    @property
    def bent(self) -> bool:
        """Whether the axis turns logarithmic away from zero."""
        return self.high - self.low > _LINEAR_UP_TO

    def position(self, value: float) -> float:
        """Returns where a value lies along the axis, from 0 to 1."""
        low, high = self._on_axis(self.low), self._on_axis(self.high)
        return (self._on_axis(value) - low) / (high - low)

    def _on_axis(self, value: float) -> float:
        if not self.bent:
            return value
        return math.copysign(math.log1p(abs(value) / _LINEAR_WITHIN), value)

    def encoding(self, title: str | None, **axis: Any) -> dict[str, Any]:
        scale: dict[str, Any] = {"domain": [self.low, self.high], "clamp": True, "nice": False}
        if self.bent:
            scale |= {"type": "symlog", "constant": _LINEAR_WITHIN}
            ticks = [t for t in _TICKS if self.low <= t <= self.high and not 0 < abs(t) < 5]
            axis |= {"values": sorted(ticks), "format": ",d"}
            if title:
                title = f"{title} (logarithmic beyond 5)"
        return {"scale": alt.Scale(**scale), "axis": alt.Axis(title=title, **axis)}


def start() -> Any:
    """Returns a chart with no data yet.

    `svg` adds the data after the chart is built, which spares checking each row against a schema.
    """
    return alt.Chart(alt.NamedData("rows"))


def colour(field: str, domain: Sequence[str]) -> Any:
    legend = alt.Legend(title=None, columns=1 if sum(map(len, domain)) > 70 else 0)
    scale = alt.Scale(domain=[printable(name) for name in domain], range=COLOURS)
    return alt.Color(f"{field}:N", scale=scale, legend=legend if len(domain) > 1 else None)


def dots(chart: Any, **mark: Any) -> Any:
    return chart.mark_circle(**{"size": 55, "opacity": 1} | mark).encode(description="about:N")


def label_those_that_fit(rows: Sequence[Datum], places: Sequence[tuple[float, float]]) -> None:
    """Sets `label`, from the top down, where the text would cover no dot and no other text.

    An experiment's name begins with its method and "--". The label is only the method, where no
    other row has the same one.
    """
    methods = Counter(row["name"].partition("--")[0] for row in rows)
    taken = {_grid_cell(x, y) for x, y in places}
    for row, (x, y) in sorted(zip(rows, places, strict=True), key=lambda pair: -pair[1][1]):
        method = row["name"].partition("--")[0]
        name = method if methods[method] == 1 else row["name"]
        text = name[:_LONGEST_LABEL]
        column, line = _grid_cell(x, y)
        text_columns = math.ceil(len(text) * _CHARACTER_WIDTH / _CELL_WIDTH)
        span = range(column + 1, column + 2 + text_columns)
        room = {(c, line + step) for c in span for step in (-1, 0, 1)}
        row["label"] = text if room.isdisjoint(taken) else ""
        if row["label"]:
            taken |= {(c, line) for c in span}


def _grid_cell(x: float, y: float) -> tuple[int, int]:
    """Returns the column and line of a point whose coordinates run from 0 to 1."""
    return int(x * WIDTH / _CELL_WIDTH), int((1 - y) * HEIGHT / _CELL_HEIGHT)


def svg(chart: Any, rows: Sequence[Datum]) -> str:
    plain = [{k: printable(v) if isinstance(v, str) else v for k, v in r.items()} for r in rows]
    spec = chart.to_dict(validate=False) | {"config": _CONFIG}
    spec.setdefault("datasets", {})["rows"] = plain
    return str(vl_convert.vegalite_to_svg(spec, allowed_base_urls=[]))


def small_svg(chart: Any, rows: list[Datum]) -> str:
    return svg(chart.properties(width=WIDTH, height=200), rows)
