"""A report as one HTML page that needs nothing else."""

import base64
import hashlib
from pathlib import Path

from markupsafe import Markup

from adapterbench.comparison.leaderboards import Leaderboards
from adapterbench.errors import InputError
from adapterbench.views.html import TEMPLATES, as_html
from adapterbench.views.report import charts, overview
from adapterbench.views.report.sections import panel, sections
from adapterbench.views.studies import ViewOf
from adapterbench.views.text import counted

_HERE = Path(__file__).parent


def render(leaderboards: Leaderboards, view_of: ViewOf) -> str:
    script = (_HERE / "page.js").read_text(encoding="utf-8")
    done = [entry for entry in leaderboards.entries if entry.status == "success"]
    return TEMPLATES.get_template("report/page.html.j2").render(
        sections=list(sections(leaderboards, view_of)),
        panels=[panel(entry, leaderboards, view_of) for entry in done],
        results=counted(len(leaderboards.entries), "result"),
        terms=overview.TERMS,
        draw=as_html,
        style=Markup((_HERE / "page.css").read_text(encoding="utf-8")),
        script=Markup(script),
        # The page's policy lets this script run and no other.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def leading_chart(leaderboards: Leaderboards, view_of: ViewOf) -> str:
    """Returns the overhead chart of the largest leaderboard as SVG, for a README."""
    if not leaderboards.groups:
        raise InputError("There is no leaderboard to draw. Write sweeps to an .html file.")
    return charts.overhead_chart(leaderboards.groups[0], titled=True) + "\n"
