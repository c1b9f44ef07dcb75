"""How a study shows its section of a result. The command line hands these to the other views."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass

from adapterbench.schema.result import Result
from adapterbench.views.document import Block, Figure, Paragraph


@dataclass(frozen=True)
class StudyView:
    title: str = "{}"
    """Takes the experiment's name."""
    describe: Callable[[Result], list[Block]] = lambda result: []
    charts: str | None = None
    """As "module:function", since only the page needs the chart libraries."""
    conclusion: Callable[[Result], str | None] = lambda result: None
    """What to do. It opens the screen, and the section of a report."""

    has_own_times: bool = False
    """Its figures are all in its section, and none in `generation_info`."""

    def blocks(self, result: Result) -> list[Block]:
        lead = self.conclusion(result)
        return [*([Paragraph(lead, "bold")] if lead else []), *self.describe(result)]

    def heading(self, result: Result) -> str:
        return self.title.format(result.run_info.experiment_name)

    def figures(self, result: Result) -> list[Figure]:
        return list(pkgutil.resolve_name(self.charts)(result)) if self.charts else []


ViewOf = Callable[[Result], StudyView]
