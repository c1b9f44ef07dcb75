"""What `compare` found, for the terminal, Markdown and the page."""

from collections.abc import Sequence

from adapterbench.schema.comparison import Candidate, Comparison
from adapterbench.schema.generation import GenerationInfo, Quality
from adapterbench.schema.result import Result
from adapterbench.stats.samples import BASE
from adapterbench.views.answers import answer_blocks, wrong_answers
from adapterbench.views.document import Block, Grid, Paragraph
from adapterbench.views.text import MISSING, number, some, with_interval
from adapterbench.views.training import training_blocks


def describe(result: Result) -> list[Block]:
    found = result.comparison or Comparison()
    info = result.generation_info
    blocks = list(training_blocks(result))
    timed = [c for c in found.candidates if c.overhead_pct is not None]
    if timed:
        about = f"Overhead is extra time over the base, and change over {found.reference}."
        widened = f", widened for the {len(timed) - 1} changes" if len(timed) > 2 else ""
        blocks += [
            Paragraph(f"{about} Intervals are 95%{widened}."),
            _times(timed, found),
            _costs(timed, info),
        ]
        rows = {BASE: (info.quality or {}).get(BASE, Quality())} | {c.name: c for c in timed}
        blocks += answer_blocks(info, rows, "Candidate", found.reference)
    notes = [f"{c.name} could not be built: {c.error}" for c in found.candidates if c.error]
    notes += [f"{c.name} is a regression: {reason}." for c in timed for reason in c.reasons]
    notes += [
        f"{c.name} is beaten on both time and quality by {some(c.beaten_by)}."
        for c in timed
        if c.beaten_by
    ]
    return [*blocks, *map(Paragraph, notes), *wrong_answers(info)]


def conclusion(result: Result) -> str | None:
    return result.comparison.advice if result.comparison else None


def _times(timed: Sequence[Candidate], found: Comparison) -> Grid:
    def row(candidate: Candidate) -> dict[str, str]:
        cells = {
            "Candidate": candidate.name,
            "Method": (candidate.method or MISSING).lower(),
            "Overhead": with_interval(candidate.overhead_pct, candidate.overhead_ci_pct),
            "Change": with_interval(candidate.change_pct, candidate.change_ci_pct),
            "Verdict": "REGRESSION" if candidate.regression else candidate.verdict or MISSING,
        }
        if candidate.name == found.reference:
            cells |= {"Change": MISSING, "Verdict": "reference"}
        return cells

    return Grid.of(map(row, timed), left=2)


def _costs(timed: Sequence[Candidate], info: GenerationInfo) -> Grid:
    return Grid.of(
        {
            "Candidate": name,
            "Size MiB": number(size, 2),
            "Peak RAM MiB": number(info.arms[name].peak_ram_memory_mb),
            "Peak GPU MiB": number(info.arms[name].peak_accelerator_memory_mb),
        }
        for name, size in [(BASE, None), *((c.name, c.adapter_size_mb) for c in timed)]
    )
