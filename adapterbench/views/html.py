"""Draws blocks as HTML, for the report's page and for a notebook."""

from collections.abc import Iterable
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from adapterbench.views.document import Block
from adapterbench.views.text import printable

TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    finalize=lambda value: printable(value) if type(value) is str else value,
)


def as_html(blocks: Iterable[Block]) -> Markup:
    kinds = [(type(block).__name__, block) for block in blocks]
    return Markup(TEMPLATES.get_template("blocks.html.j2").render(blocks=kinds, draw=as_html))
