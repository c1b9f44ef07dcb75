"""How a study shows its section of a result. The command line hands these to the other views."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass

from adapterbench.schema.result import BenchmarkResult
from adapterbench.views.document import Block

Figure = tuple[str, str, str]
"""A heading, a caption and SVG."""


@dataclass(frozen=True)
class StudyView:
    title: str = "{}"
    """Takes the experiment's name."""
    describe: Callable[[BenchmarkResult], list[Block]] = lambda result: []
    charts: str | None = None
    """As "module:function", since only the page needs the chart libraries."""

    def figures(self, result: BenchmarkResult) -> list[Figure]:
        return list(pkgutil.resolve_name(self.charts)(result)) if self.charts else []


ViewOf = Callable[[BenchmarkResult], StudyView]
