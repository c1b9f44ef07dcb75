"""How a study shows its section of a result. The command line hands these to the other views."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass

from adapterbench.schema.result import BenchmarkResult
from adapterbench.views.document import Block, Paragraph

Figure = tuple[str, str, str]
"""A heading, a caption and SVG."""


@dataclass(frozen=True)
class StudyView:
    title: str = "{}"
    """Takes the experiment's name."""
    describe: Callable[[BenchmarkResult], list[Block]] = lambda result: []
    charts: str | None = None
    """As "module:function", since only the page needs the chart libraries."""
    conclusion: Callable[[BenchmarkResult], str | None] = lambda result: None
    """What to do. It opens the screen, and the section of a report."""

    has_own_times: bool = False
    """Its figures are all in its section, and none in `generation_info`."""

    def blocks(self, result: BenchmarkResult) -> list[Block]:
        lead = self.conclusion(result)
        return [*([Paragraph(lead, "bold")] if lead else []), *self.describe(result)]

    def heading(self, result: BenchmarkResult) -> str:
        return self.title.format(result.run_info.experiment_name)

    def figures(self, result: BenchmarkResult) -> list[Figure]:
        return list(pkgutil.resolve_name(self.charts)(result)) if self.charts else []


ViewOf = Callable[[BenchmarkResult], StudyView]
