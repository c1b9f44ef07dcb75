"""The view of a study, whichever it is."""

from adapterbench.results.format import BenchmarkResult
from adapterbench.views.document import Block
from adapterbench.views.explanation import describe_explanation
from adapterbench.views.serving import describe_serving


def describe_study(result: BenchmarkResult) -> list[Block]:
    return [*describe_explanation(result), *describe_serving(result)]
