"""Draws blocks as Markdown, in which users' text stays text."""

import re
from collections.abc import Iterable
from html import escape

from adapterbench.views.document import Block, Charts, Fold, Heading, Items, Paragraph, one_line
from adapterbench.views.text import MISSING

# This matches text whose characters no Markdown renderer gives a meaning to. That excludes those
# with which GitHub links addresses, users and issues.
_INERT = re.compile(r"""(?:[^\W_]|[ ,;+%()=/'"±.-]|(?<=[^\W_])_(?=[^\W_])|:(?= |$))*""")
# This finds where such characters still have a meaning: in links, indents, lists and rules.
_ACTIVE = re.compile(r"www\.|\bGH-\d|^\s|^[-+=](?:[\s=-]|$)|^\d+[.)](?:\s|$)", re.IGNORECASE)


def markdown(blocks: Iterable[Block]) -> str:
    return "\n\n".join(filter(None, map(_markdown, blocks))) + "\n"


def literal(text: str) -> str:
    """Returns Markdown that shows `text` as it is, in a code span if necessary."""
    text = one_line(text)
    if _INERT.fullmatch(text) and not _ACTIVE.search(text):
        return text
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"{fence}{text}{fence}"


def _markdown(block: Block) -> str:
    match block:
        case Heading(text, level):
            return f"{'#' * level} {literal(text)}"
        case Paragraph(text, style):
            return f"**{literal(text)}**" if style in ("bold", "error") else literal(text)
        case Items(items):
            return "\n".join(f"- {literal(item)}" for item in items)
        case Charts():
            return ""
        case Fold(summary, blocks):
            return (
                f"<details><summary>{escape(summary)}</summary>\n\n{markdown(blocks)}\n</details>"
            )
    grid = block.trimmed()
    rule = ["---" if index < grid.left else "--:" for index in range(len(grid.headings))]
    headings = [_cell(str(heading)) for heading in grid.headings]
    rows = [[_cell(str(cell)) for cell in row] for row in grid.rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, rule, *rows))


def _cell(text: str) -> str:
    if text == MISSING:
        return text
    # A backslash before a bar could undo the bar's escape.
    return literal(text.replace("\\|", "\\ |")).replace("|", "\\|")
