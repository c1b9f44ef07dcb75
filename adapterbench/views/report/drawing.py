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

# Okabe and Ito's colours and a grey, which colour-blind readers can tell apart.
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999"]
WIDTH, HEIGHT = 470, 300
_LINEAR_WITHIN = 5.0
_LINEAR_UP_TO = 40.0
_TICKS = [0, *(sign * m * 10**e for sign in (1, -1) for e in range(7) for m in (1, 2, 5))]
_INK = "#24292f"
_CONFIG = {
    "view": {"stroke": None},
    # A browser's font may be wider than the one that the labels were measured in.
    "padding": {"left": 24, "right": 16, "top": 5, "bottom": 5},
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
    """Linear for small values. Where some are large, linear near zero and logarithmic beyond."""

    low: float
    high: float

    @classmethod
    def around(cls, values: Sequence[float], bounds: Sequence[float] = ()) -> Self:
        """One very wide interval runs off the edge, and does not squeeze the rest."""
        low, high = min(0, *values), max(0, *values)
        low = max(min([low, *bounds]), 1.5 * low - 5)
        high = min(max([high, *bounds]), 1.5 * high + 5)
        return cls(low - 0.5 + 0.1 * low, high + 0.5 + 0.1 * high)

    @property
    def bent(self) -> bool:
        return self.high - self.low > _LINEAR_UP_TO

    def position(self, value: float) -> float:
        """From 0 to 1."""
        low, high, at = (
            math.copysign(math.log1p(abs(x) / _LINEAR_WITHIN), x) if self.bent else x
            for x in (self.low, self.high, value)
        )
        return (at - low) / (high - low)

    def encoding(self, title: str | None, **axis: Any) -> dict[str, Any]:
        scale: dict[str, Any] = {"domain": [self.low, self.high], "clamp": True, "nice": False}
        if self.bent:
            scale |= {"type": "symlog", "constant": _LINEAR_WITHIN}
            ticks = [t for t in _TICKS if self.low <= t <= self.high and not 0 < abs(t) < 5]
            axis |= {"values": sorted(ticks), "format": ",d"}
            title = title and f"{title} (logarithmic beyond 5)"
        return {"scale": alt.Scale(**scale), "axis": alt.Axis(title=title, **axis)}


def start() -> Any:
    """The data go in after the chart is built, which spares checking each row against a schema."""
    return alt.Chart(alt.NamedData("rows"))


def colour(field: str, domain: Sequence[str]) -> Any:
    legend = alt.Legend(title=None, columns=1 if sum(map(len, domain)) > 70 else 0)
    scale = alt.Scale(domain=[printable(name) for name in domain], range=COLOURS)
    return alt.Color(f"{field}:N", scale=scale, legend=legend if len(domain) > 1 else None)


def dots(chart: Any, **mark: Any) -> Any:
    return chart.mark_circle(**{"size": 55, "opacity": 1} | mark).encode(description="about:N")


def label_those_that_fit(rows: Sequence[Datum], places: Sequence[tuple[float, float]]) -> None:
    """Sets `label`, from the top down, where the text would cover no dot and no other text."""
    methods = Counter(row["name"].partition("--")[0] for row in rows)
    taken = {(int(x * WIDTH / 8), int((1 - y) * HEIGHT / 7)) for x, y in places}
    for row, (x, y) in sorted(zip(rows, places, strict=True), key=lambda pair: -pair[1][1]):
        method = row["name"].partition("--")[0]
        text = (method if methods[method] == 1 else row["name"])[:32]
        column, line = int(x * WIDTH / 8), int((1 - y) * HEIGHT / 7)
        span = range(column + 1, column + 2 + math.ceil(len(text) * 5.6 / 8))
        room = {(c, line + step) for c in span for step in (-1, 0, 1)}
        row["label"] = text if room.isdisjoint(taken) else ""
        taken |= {(c, line) for c in span} if row["label"] else set()


def svg(chart: Any, rows: Sequence[Datum]) -> str:
    plain = [{k: printable(v) if isinstance(v, str) else v for k, v in r.items()} for r in rows]
    spec = chart.to_dict(validate=False) | {"config": _CONFIG}
    spec.setdefault("datasets", {})["rows"] = plain
    return str(vl_convert.vegalite_to_svg(spec, allowed_base_urls=[]))


def small_svg(chart: Any, rows: list[Datum]) -> str:
    return svg(chart.properties(width=WIDTH, height=200), rows)
