"""The charts of `compare`."""

from collections.abc import Iterator

from adapterbench.schema.comparison import Comparison
from adapterbench.schema.generation import Quality
from adapterbench.schema.result import Result
from adapterbench.stats.samples import BASE
from adapterbench.views.document import Figure
from adapterbench.views.report.charts import (
    LOSS_CAPTION,
    bar_chart,
    interval_row,
    loss_chart,
    loss_row,
)


def charts(result: Result) -> Iterator[Figure]:
    found = result.comparison or Comparison()
    timed = [c for c in found.candidates if c.overhead_pct is not None]
    losses = [
        loss_row(c.name, c.overhead_pct or 0.0, c.overhead_ci_pct, c.answer_loss)
        for c in timed
        if c.answer_loss is not None
    ]
    base_loss = (result.generation_info.quality or {}).get(BASE, Quality()).answer_loss
    if losses and base_loss is not None:
        chart = loss_chart([*losses, loss_row(BASE, 0.0, None, base_loss)])
        yield "Answer loss against overhead", LOSS_CAPTION, chart
    rows = [
        interval_row(c.name, "overhead", c.overhead_pct or 0.0, c.overhead_ci_pct) for c in timed
    ]
    if rows:
        yield "Overhead", "Against the base, with 95% intervals.", bar_chart(rows, "Overhead, %")
