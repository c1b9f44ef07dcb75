"""How a result shows itself: printed, and in a notebook."""

from collections.abc import Iterator
from html import escape

from adapterbench.schema.result import BenchmarkResult
from adapterbench.studies import view_of
from adapterbench.views.document import Block, Grid, Items
from adapterbench.views.terminal import summary_parts, summary_text


def as_text(result: BenchmarkResult) -> str:
    return summary_text(_name(result), result, view_of(result)).rstrip()


def as_html(result: BenchmarkResult) -> str:
    lines: list[str] = []
    for part in summary_parts(_name(result), result, view_of(result), detailed=True):
        if isinstance(part, list):
            lines += (line for block in part for line in _html(block))
        elif text := escape(str(part)):
            bold = "bold" in str(getattr(part, "style", ""))
            lines.append(f"<div><b>{text}</b></div>" if bold else f"<div>{text}</div>")
    return "\n".join(lines)


def _name(result: BenchmarkResult) -> str:
    return result.run_info.experiment_name or "A result"


def _html(block: Block) -> Iterator[str]:
    if isinstance(block, Grid):
        grid = block.trimmed()
        yield "<table>"
        for tag, row in (("th", grid.headings), *(("td", row) for row in grid.rows)):
            yield f"<tr>{''.join(f'<{tag}>{escape(str(cell))}</{tag}>' for cell in row)}</tr>"
        yield "</table>"
    elif isinstance(block, Items):
        yield f"<ul>{''.join(f'<li>{escape(item)}</li>' for item in block.items)}</ul>"
    else:
        yield f"<p>{escape(block.text)}</p>"
