"""How a study shows its section of a result. The command line hands these to the other views."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass

from adapterbench.schema.result import Result
from adapterbench.views.document import Block, Figure, Paragraph


@dataclass(frozen=True)
class StudyView:
    title: str = "{}"
    """A format string, which is filled with the experiment's name."""
    describe: Callable[[Result], list[Block]] = lambda result: []
    charts: str | None = None
    """Names a function as "module:function", since only the page needs the chart libraries."""
    conclusion: Callable[[Result], str | None] = lambda result: None
    """Returns the study's advice, which comes first on the screen and in its report section."""

    has_own_times: bool = False
    """Whether all the study's figures are in its own section, and none in `generation_info`."""

    def blocks(self, result: Result) -> list[Block]:
        blocks: list[Block] = []
        if conclusion := self.conclusion(result):
            blocks.append(Paragraph(conclusion, "bold"))
        return blocks + self.describe(result)

    def heading(self, result: Result) -> str:
        return self.title.format(result.run_info.experiment_name)

    def figures(self, result: Result) -> list[Figure]:
        return list(pkgutil.resolve_name(self.charts)(result)) if self.charts else []


ViewOf = Callable[[Result], StudyView]
