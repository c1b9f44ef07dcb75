"""The chart of `versions`."""

from collections.abc import Iterator

from adapterbench.schema.result import Result
from adapterbench.views.document import Figure
from adapterbench.views.report.charts import bar_chart, interval_row


def charts(result: Result) -> Iterator[Figure]:
    rows = [
        interval_row(change.name, "change", change.change_pct, change.change_ci_pct)
        for change in (result.versions.experiments if result.versions else ())
        if change.change_pct is not None
    ]
    if rows:
        chart = bar_chart(sorted(rows, key=lambda row: -row["y"]), "Change in time, %")
        yield "Change in time", "The new PEFT against the old, with intervals.", chart
