"""Paragraphs, lists and tables of plain text, for a terminal or as Markdown."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from adapterbench.views.text import MISSING, printable, wrapped

# What no Markdown renderer gives a meaning to. GitHub also links addresses, users and issues.
_INERT = re.compile(r"""(?:[^\W_]|[ ,;+%()=/'"±.-]|(?<=[^\W_])_(?=[^\W_])|:(?= |$))*""")
_ACTIVE = re.compile(r"www\.|\bGH-\d|^\s|^[-+=](?:[\s=-]|$)|^\d+[.)](?:\s|$)", re.IGNORECASE)


@dataclass(frozen=True)
class Heading:
    text: str
    level: int = 3
    is_detail: bool = False
    """The screen shows its section only with -v."""


@dataclass(frozen=True)
class Paragraph:
    text: str
    style: str = ""


@dataclass(frozen=True)
class Items:
    items: Sequence[str]
    may_wrap: bool = True
    """Not an error or a command, which people search for or copy whole."""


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
    headings: Sequence[str]
    rows: Sequence[Sequence[str | Cell]]
    left: int = 1
    """How many columns hold words, and so are set flush left."""

    @classmethod
    def of(cls, given: Iterable[Mapping[str, str | Cell]], left: int = 1) -> "Grid":
        """From rows that name their columns."""
        rows = list(given)
        headings = list(dict.fromkeys(key for row in rows for key in row))
        return cls(
            headings, [[row.get(k, MISSING) for k in headings] for row in rows], left
        ).trimmed()

    def cells(self) -> list[list[Cell]]:
        return [[Cell(c) if isinstance(c, str) else c for c in row] for row in self.rows]

    def trimmed(self) -> "Grid":
        """Without the columns that hold nothing."""
        kept = [
            index
            for index in range(len(self.headings))
            if index < self.left or any(str(row[index]) not in ("", MISSING) for row in self.rows)
        ]
        rows = [[row[index] for index in kept] for row in self.rows]
        return Grid([self.headings[index] for index in kept], rows, self.left)


Block = Heading | Paragraph | Items | Grid


def show(screen: Console, blocks: Iterable[Block]) -> None:
    previous: Block | None = None
    for block in blocks:
        if isinstance(block, Grid) and not block.headings:
            continue
        if previous and not isinstance(previous, Heading):
            screen.print()
        match block:
            case Heading(text):
                screen.print(Text(printable(text), "bold"), soft_wrap=True)
            case Paragraph(text, style):
                screen.print(Text(wrapped(text, screen.width), style), soft_wrap=True)
            case Items(items, may_wrap):
                lines = "\n".join(f"  {_one_line(item)}" for item in items)
                screen.print(
                    wrapped(lines, screen.width, "  ") if may_wrap else lines, soft_wrap=True
                )
            case Grid():
                for index, part in enumerate(_narrowed(block.trimmed(), screen.width)):
                    screen.print(end="\n" * bool(index))
                    _show_grid(screen, part)
        previous = block


def without_detail(blocks: Iterable[Block]) -> Iterator[Block]:
    hidden = False
    for block in blocks:
        hidden = block.is_detail if isinstance(block, Heading) else hidden
        if not hidden:
            yield block


def markdown(blocks: Iterable[Block]) -> str:
    return "\n\n".join(map(_markdown, blocks)) + "\n"


def literal(text: str) -> str:
    """Markdown that shows `text` as it is."""
    text = _one_line(text)
    if _INERT.fullmatch(text) and not _ACTIVE.search(text):
        return text
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"{fence}{text}{fence}"


def _narrowed(grid: Grid, width: int) -> Iterator[Grid]:
    """A table that is too wide goes on below, where each row that has more is named again."""
    columns = list(zip(grid.headings, *grid.rows, strict=True))
    widths = [2 + max(cell_len(_one_line(cell)) for cell in column) for column in columns]
    names = list(range(min(grid.left, len(columns))))
    parts = [names.copy()]
    for index in range(len(names), len(columns)):
        if len(parts[-1]) > len(names) and sum(widths[i] for i in (*parts[-1], index)) > width + 2:
            parts.append(names.copy())
        parts[-1].append(index)
    for part in parts:
        rows = [[row[index] for index in part] for row in grid.rows]
        if part is not parts[0]:
            rows = [row for row in rows if set(map(str, row[len(names) :])) - {"", MISSING}]
        yield Grid([grid.headings[index] for index in part], rows, grid.left)


def _show_grid(screen: Console, grid: Grid) -> None:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for index, heading in enumerate(grid.headings):
        side: Any = "left" if index < grid.left else "right"
        table.add_column(_one_line(heading), justify=side, overflow="fold")
    for row in grid.rows:
        table.add_row(*map(_one_line, row))
    # In a file or a pipe, a folded name could not be searched for.
    width = screen.width
    screen.width = width if screen.is_terminal else 1000
    screen.print(table)
    screen.width = width


def _markdown(block: Block) -> str:
    match block:
        case Heading(text, level):
            return f"{'#' * level} {literal(text)}"
        case Paragraph(text, style):
            return f"**{literal(text)}**" if "bold" in style else literal(text)
        case Items(items):
            return "\n".join(f"- {literal(item)}" for item in items)
    grid = block.trimmed()
    rule = ["---" if index < grid.left else "--:" for index in range(len(grid.headings))]
    headings, *rows = ([_cell(str(cell)) for cell in row] for row in (grid.headings, *grid.rows))
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, rule, *rows))


def _cell(text: str) -> str:
    if text == MISSING:
        return text
    # A backslash before a bar could undo the bar's escape.
    return literal(text.replace("\\|", "\\ |")).replace("|", "\\|")


def _one_line(text: str | Cell) -> str:
    return printable(re.sub(r"[\r\n\u2028\u2029]+", " ", str(text)))
