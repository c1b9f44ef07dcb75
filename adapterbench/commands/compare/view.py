"""What `compare` found, for the terminal, Markdown and the page."""

from collections.abc import Iterator

from adapterbench.answers.scores import main_measure
from adapterbench.schema.commands import Comparison
from adapterbench.schema.result import Result
from adapterbench.stats.samples import BASE
from adapterbench.views.document import Block, Figure, Paragraph
from adapterbench.views.models import ModelRow, model_table, row_of, score_table, wrong_answers
from adapterbench.views.text import MISSING, gate_verdict, some
from adapterbench.views.training import training_blocks


def describe(result: Result) -> list[Block]:
    found = result.comparison or Comparison()
    info = result.generation_info
    blocks = list(training_blocks(result))
    rows = _rows(result)
    if timed := [arm for arm in found.candidates if arm.overhead]:
        about = (
            f"Overhead is extra time over the base. Change is extra time over {found.reference}."
        )
        widened = f", widened for the {len(timed) - 1} changes" if len(timed) > 2 else ""
        blocks += [
            Paragraph(f"{about} Intervals are 95%{widened}."),
            model_table(rows, without={"Size MiB"}),
        ]
    blocks += score_table(rows, info, found.reference)
    notes = [f"{arm.name} could not be built: {arm.error}" for arm in found.candidates if arm.error]
    for arm in found.candidates:
        notes += (f"{arm.name} is a regression: {reason}." for reason in arm.reasons)
    for arm in found.candidates:
        if arm.beaten_by:
            notes.append(f"{arm.name} is beaten on both time and quality by {some(arm.beaten_by)}.")
    return [*blocks, *map(Paragraph, notes), *wrong_answers(info)]


def conclusion(result: Result) -> str | None:
    found = result.comparison or Comparison()
    doubts = [f"Could not tell for {doubt}." for doubt in found.could_not_tell]
    return "\n".join(filter(None, [*doubts, found.advice])) or None


def charts(result: Result) -> Iterator[Figure]:
    from adapterbench.views.charts import model_charts

    return model_charts(_rows(result))


def _rows(result: Result) -> list[ModelRow]:
    """Returns the row of the base, and one for each adapter that was timed."""
    found = result.comparison or Comparison()
    info = result.generation_info
    rows = [row_of(info, BASE)]
    for arm in found.candidates:
        if arm.overhead is None and not main_measure(info, arm.name):
            continue
        is_reference = arm.name == found.reference
        verdict = "reference" if is_reference else gate_verdict(arm) or arm.verdict
        row = ModelRow(
            arm.name,
            info.arms[arm.name],
            scores=arm,
            change=None if is_reference else arm.change,
            words={"Verdict": verdict or MISSING},
            further={"Method": (arm.method or MISSING).lower()},
        )
        rows.append(row)
    return rows
