"""A report as one HTML page that needs nothing else."""

import base64
import hashlib
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from adapterbench.comparison.comparability import Conditions
from adapterbench.comparison.leaderboards import Leaderboards
from adapterbench.errors import InputError
from adapterbench.views.grids import by_load
from adapterbench.views.report import charts, overview, plain, tables
from adapterbench.views.report.load_charts import load_charts
from adapterbench.views.studies import ViewOf
from adapterbench.views.text import counted, printable

_HERE = Path(__file__).parent


def render(leaderboards: Leaderboards, view_of: ViewOf) -> str:
    environment = Environment(
        loader=FileSystemLoader(_HERE),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    script = (_HERE / "page.js").read_text(encoding="utf-8")
    return environment.get_template("page.html.j2").render(
        leaderboards=leaderboards,
        tables=tables,
        charts=charts,
        load_charts=load_charts,
        by_load=by_load,
        view_of=view_of,
        kind_of=lambda block: type(block).__name__,
        plain=plain,
        overview=overview,
        counted=counted,
        conditions_of=Conditions.of,
        style=Markup((_HERE / "page.css").read_text(encoding="utf-8")),
        script=Markup(script),
        # The page's policy lets this script run and no other.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def leading_chart(leaderboards: Leaderboards, view_of: ViewOf) -> str:
    """That of the largest leaderboard, for a README."""
    if not leaderboards.groups:
        raise InputError("There is no leaderboard to draw. Write sweeps to an .html file.")
    return charts.overhead_chart(leaderboards.groups[0], titled=True) + "\n"
