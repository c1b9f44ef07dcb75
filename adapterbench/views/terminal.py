"""Draws blocks on a terminal."""

from collections.abc import Iterable, Iterator
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from adapterbench.views.document import (
    Block,
    Charts,
    Fold,
    Grid,
    Heading,
    Items,
    Paragraph,
    one_line,
)
from adapterbench.views.text import MISSING, printable, wrapped

_STYLES = {"bold": "bold", "warning": "yellow", "error": "bold red"}
_COLUMN_GAP = 2
_UNLIMITED_WIDTH = 1000


def print_blocks(screen: Console, blocks: Iterable[Block]) -> None:
    previous: Block | None = None
    for block in blocks:
        if isinstance(block, Charts) or (isinstance(block, Grid) and not block.headings):
            continue
        tight = isinstance(previous, Heading) or (isinstance(block, Paragraph) and block.tight)
        if previous and not tight:
            screen.print()
        match block:
            case Heading(text):
                screen.print(Text(printable(text), "bold"), soft_wrap=True)
            case Paragraph(text, style):
                # People search for an error, so it stays in one line.
                text = printable(text) if style == "error" else wrapped(text, screen.width)
                screen.print(Text(text, _STYLES.get(style, "")), soft_wrap=True)
            case Fold(summary, inner):
                print_blocks(screen, [Heading(summary), *inner])
            case Items(items, may_wrap):
                lines = "\n".join(f"  {one_line(item)}" for item in items)
                screen.print(
                    wrapped(lines, screen.width, "  ") if may_wrap else lines, soft_wrap=True
                )
            case Grid():
                for index, part in enumerate(_split_to_fit(block.trimmed(), screen.width)):
                    screen.print(end="\n" if index > 0 else "")
                    _show_grid(screen, part)
        previous = block


def _split_to_fit(grid: Grid, width: int) -> Iterator[Grid]:
    """Splits a table that is too wide into several, to be shown one below the other.

    Each later table repeats the columns that name a row, and leaves out the rows that have nothing
    in it.
    """
    columns = list(zip(grid.headings, *grid.rows, strict=True))
    widths = [_COLUMN_GAP + max(cell_len(one_line(cell)) for cell in column) for column in columns]
    name_columns = list(range(min(grid.left, len(columns))))
    parts = [name_columns.copy()]
    for index in range(len(name_columns), len(columns)):
        has_figures = len(parts[-1]) > len(name_columns)
        needed_width = sum(widths[i] for i in parts[-1]) + widths[index] - _COLUMN_GAP
        if has_figures and needed_width > width:
            parts.append(name_columns.copy())
        parts[-1].append(index)
    for part in parts:
        rows = [[row[index] for index in part] for row in grid.rows]
        if part is not parts[0]:
            rows = [row for row in rows if set(map(str, row[len(name_columns) :])) - {"", MISSING}]
        yield Grid([grid.headings[index] for index in part], rows, grid.left)


def _show_grid(screen: Console, grid: Grid) -> None:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for index, heading in enumerate(grid.headings):
        side: Any = "left" if index < grid.left else "right"
        table.add_column(one_line(heading), justify=side, overflow="fold")
    for row in grid.rows:
        table.add_row(*map(one_line, row))
    # In a file or a pipe, a folded name could not be searched for.
    width = screen.width
    screen.width = width if screen.is_terminal else _UNLIMITED_WIDTH
    screen.print(table)
    screen.width = width
