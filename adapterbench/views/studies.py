"""The view of a study, whichever it is."""

from adapterbench.schema.result import BenchmarkResult
from adapterbench.studies.explain.view import describe_explanation
from adapterbench.studies.serving.view import describe_serving
from adapterbench.views.document import Block


def describe_study(result: BenchmarkResult) -> list[Block]:
    return [*describe_explanation(result), *describe_serving(result)]
