"""What every view is made of. `terminal.py`, `markdown.py` and `html.py` draw these blocks."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from adapterbench.views.text import MISSING, printable

Style = Literal["", "bold", "quiet", "warning", "error", "quote", "code", "command"]
Figure = tuple[str, str, str]
"""A heading, a caption and SVG."""


@dataclass(frozen=True)
class Heading:
    text: str
    level: int = 3
    is_detail: bool = False
    """The screen shows its section only with -v."""


@dataclass(frozen=True)
class Paragraph:
    text: str
    style: Style = ""
    tight: bool = False
    """On a terminal it follows the block before it with no empty line."""
    link: tuple[str, str] | None = None
    """Words that follow it on the page, and the id of what they open."""


@dataclass(frozen=True)
class Items:
    items: Sequence[str]
    may_wrap: bool = True
    """False for errors and commands, which people search for or copy whole."""


@dataclass(frozen=True)
class Cell:
    text: str
    value: float | None = None
    """What the page sorts it by, if not by its text."""
    aside: str = ""
    verdict: str | None = None
    link: str = ""
    """The id of what it opens on the page."""
    search: str = ""
    """What the page's filter finds its row by."""

    def __str__(self) -> str:
        return f"{self.text} ({self.aside})" if self.aside else self.text


@dataclass(frozen=True)
class Grid:
    """A table."""

    headings: Sequence[str]
    rows: Sequence[Sequence[str | Cell]]
    left: int = 1
    """How many columns hold words, and so are set flush left."""
    sortable: bool = False
    details: Collection[str] = ()
    """The headings of the columns that the screen shows only with -v."""

    @classmethod
    def of(cls, given: Iterable[Mapping[str, str | Cell]], left: int = 1) -> "Grid":
        """Builds a table from rows that map headings to cells, and drops its empty columns."""
        rows = list(given)
        headings = list(dict.fromkeys(key for row in rows for key in row))
        cells = [[row.get(heading, MISSING) for heading in headings] for row in rows]
        return cls(headings, cells, left).trimmed()

    def cells(self) -> list[list[Cell]]:
        return [[Cell(c) if isinstance(c, str) else c for c in row] for row in self.rows]

    def trimmed(self) -> "Grid":
        """Returns the table without its empty columns. The first `left` columns always stay."""
        return self._with_columns(
            [
                index
                for index in range(len(self.headings))
                if index < self.left
                or any(str(row[index]) not in ("", MISSING) for row in self.rows)
            ]
        )

    def without_details(self) -> "Grid":
        headings = enumerate(self.headings)
        return self._with_columns([index for index, name in headings if name not in self.details])

    def _with_columns(self, kept: Sequence[int]) -> "Grid":
        rows = [[row[index] for index in kept] for row in self.rows]
        return replace(self, headings=[self.headings[index] for index in kept], rows=rows)


@dataclass(frozen=True)
class Charts:
    """Charts that are drawn only on demand, since only the HTML page shows them."""

    draw: Callable[[], Iterable[Figure]]
    draw_narrow: Callable[[], str] | None = None
    """Draws a narrow version for phones, where the block has only one chart."""


@dataclass(frozen=True)
class Fold:
    """Blocks that the page hides until their summary is clicked."""

    summary: str
    blocks: Sequence["Block"]


Block = Heading | Paragraph | Items | Grid | Charts | Fold


def without_detail(blocks: Iterable[Block]) -> Iterator[Block]:
    """Leaves out each section whose heading is marked `is_detail`, and the tables' details."""
    hidden = False
    for block in blocks:
        if isinstance(block, Heading):
            hidden = block.is_detail
        if not hidden:
            yield block.without_details() if isinstance(block, Grid) else block


def one_line(text: str | Cell) -> str:
    return printable(re.sub(r"[\r\n\u2028\u2029]+", " ", str(text)))
