"""Renders a report as an HTML page that needs nothing else, or as SVG, Markdown or CSV."""

import base64
import csv
import hashlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from markupsafe import Markup

from adapterbench.analysis.headline import figures_of, overheads
from adapterbench.commands.report import charts, overview, published_view, tables
from adapterbench.commands.report.leaderboards import Leaderboards, point_of
from adapterbench.commands.report.sections import panel, sections
from adapterbench.errors import InputError
from adapterbench.experiment.sweep import plain
from adapterbench.schema.generation import ArmResult
from adapterbench.stats.samples import BASE
from adapterbench.storage.comparability import Conditions
from adapterbench.storage.result_sets import Entry
from adapterbench.views.document import Block, Fold, Heading, Items, Paragraph
from adapterbench.views.findings import warnings_once
from adapterbench.views.html import TEMPLATES, as_html
from adapterbench.views.markdown import markdown
from adapterbench.views.models import model_table, rows_of, score_table
from adapterbench.views.text import counted, printable

_HERE = Path(__file__).parent
# The Markdown of more results leaves its details out, so that it fits a pull request's comment.
_MOST_RESULTS_IN_DETAIL = 20

ABOUT = (
    "An overhead is the extra time over the base model, with its 95% interval. Each table holds "
    "one model doing the same work on the same hardware, so compare within a table. Where two "
    "intervals overlap, the order may be chance."
)


def as_page(leaderboards: Leaderboards) -> str:
    template = (_HERE / "page.html.j2").read_text(encoding="utf-8")
    script = (_HERE / "page.js").read_text(encoding="utf-8")
    done = [entry for entry in leaderboards.entries if entry.status == "success"]
    return TEMPLATES.from_string(template).render(
        sections=list(sections(leaderboards)),
        panels=[panel(entry, leaderboards) for entry in done],
        results=counted(len(leaderboards.entries), "result"),
        terms=overview.TERMS,
        draw=as_html,
        style=Markup((_HERE / "page.css").read_text(encoding="utf-8")),
        script=Markup(script),
        # The page's policy lets this script run and no other.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def leading_chart(leaderboards: Leaderboards) -> str:
    """Returns the overhead chart of the largest leaderboard as SVG, for a README."""
    if not leaderboards.groups:
        raise InputError("There is no leaderboard to draw. Write sweeps to an .html file.")
    return charts.overhead_chart(leaderboards.groups[0], titled=True) + "\n"


def as_markdown(leaderboards: Leaderboards) -> str:
    return markdown(_blocks(leaderboards))


def as_csv(leaderboards: Leaderboards) -> str:
    """Returns a row for each arm of each result. Only rows of one `group` may be ranked together.

    If the report includes PEFT's published results, each has a row that holds ours for it too.
    """
    group_of = {id(e): number for number, g in enumerate(leaderboards.groups, 1) for e in g.entries}
    rows = [row for entry in leaderboards.entries for row in _rows(entry, group_of.get(id(entry)))]
    if published_rows := list(published_view.csv_rows(leaderboards.published)):
        joined = {id(row.ours) for row in leaderboards.published}
        others = (entry for entry in leaderboards.entries if id(entry) not in joined)
        rows = published_rows + [row for e in others for row in _rows(e, group_of.get(id(e)))]
    columns = list(dict.fromkeys(key for row in rows for key in row))
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: _escape_formula(value) for key, value in row.items()} for row in rows)
    return text.getvalue()


def _blocks(leaderboards: Leaderboards) -> Iterator[Block]:
    """Yields the whole report for Markdown."""
    yield Heading("What adapters cost at inference", 1)
    yield Paragraph(ABOUT)
    is_brief = len(leaderboards.entries) > _MOST_RESULTS_IN_DETAIL
    if is_brief:
        yield Paragraph("The inputs, the history and each run's details are in the HTML report.")
    for section in sections(leaderboards):
        if is_brief and section.anchor == "history":
            continue
        yield Heading(section.heading, 2)
        if section.gist:
            yield Paragraph(section.gist)
        yield from (each for each in section.blocks if not (is_brief and isinstance(each, Fold)))
    # The page has these in each result's panel.
    runs = [entry for entry in leaderboards.entries if not entry.is_study]
    timed = [entry for entry in runs if rows_of(entry.result.generation_info)]
    if timed and not is_brief:
        yield Heading("Each model of each run", 2)
        for entry in timed:
            info = entry.result.generation_info
            scores = score_table(rows_of(info), info, reference=BASE)
            yield Fold(entry.name, [model_table(rows_of(info)), *scores])
    if warnings := warnings_once(entry.result for entry in runs):
        yield Heading("Warnings", 2)
        yield Items(warnings)


def _rows(entry: Entry, group: int | None) -> Iterator[dict[str, Any]]:
    """Yields a result's rows of CSV: one for each arm, or a single one if the run failed."""
    result, run = entry.result, entry.result.run_info
    conditions = Conditions.of(result)
    row = {
        "experiment": entry.name,
        "group": group,
        "status": run.status.value,
        "method": tables.method(result),
        "task": conditions.work["task"],
        "model_id": result.meta_info.model_id,
        "hardware": tables.machine(conditions) if run.hardware.device else None,
        "timestamp": run.timestamp,
        "sweep": plain(point_of(entry)) if run.sweep else None,
        "error": run.error,
    }
    if run.status != "success":
        yield row
        return
    for name, (value, bounds) in overheads(result).items():
        arm = result.generation_info.arms.get(name, ArmResult())
        low, high = bounds or (None, None)
        yield row | {
            "arm": name,
            "overhead_pct": value,
            "overhead_low_pct": low,
            "overhead_high_pct": high,
            "verdict": arm.verdict,
            **{f"{phase}_pct": part.overhead_pct for phase, part in arm.phases.items()},
            "total_time": arm.total_time,
            "time_to_first_token": arm.time_to_first_token,
            "time_per_output_token": arm.time_per_output_token,
            "tokens_per_second": arm.tokens_per_second,
            "samples_per_second": arm.samples_per_second,
            "images_per_second": arm.images_per_second,
            **figures_of(result, name),
        }


def _escape_formula(value: Any) -> Any:
    """Puts a quote before text that starts like a formula, which a spreadsheet would run."""
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith(("=", "+", "-", "@")):
        return "'" + printable(value)
    return printable(value)
