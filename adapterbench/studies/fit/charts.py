"""The chart of `fit`."""

from collections.abc import Iterator

from adapterbench.schema.result import Result
from adapterbench.studies.fit.view import predictions
from adapterbench.views.document import Figure
from adapterbench.views.report.parts_chart import parts_chart


def charts(result: Result) -> Iterator[Figure]:
    if sizes := {title: each.parts for title, each in predictions(result).items() if each.parts}:
        yield "What fills the memory?", "The predicted peak.", parts_chart(sizes, "MiB")
