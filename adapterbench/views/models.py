"""The table of models, which a run, `compare`, `ship`, `explain` and `serving` all show.

It has a row for each arm. The table of their scores and their wrong answers are here too.
A column is one line of `_cells`, or of `_score_cells`. It then shows in every command and format.
`charts.model_charts` draws the same rows.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from adapterbench.answers.scores import examples_in
from adapterbench.errors import show
from adapterbench.schema.generation import ArmResult, GenerationInfo
from adapterbench.schema.sections import Scores
from adapterbench.stats.change import Change
from adapterbench.stats.samples import BASE
from adapterbench.views.document import Block, Grid, Heading, Items, Paragraph
from adapterbench.views.grids import speeds
from adapterbench.views.text import MISSING, change_text, counted, loss_change_text, number, share

_SHOWN_OF_A_PROMPT = 100


@dataclass(frozen=True)
class ModelRow:
    """One arm, with what its command says of it."""

    name: str
    figures: ArmResult
    scores: Scores = field(default_factory=Scores)
    """Its changes are against the table's reference."""
    change: Change | None = None
    """Its change in time against the reference, where that is not the base."""
    verdict: str | None = None
    shift: float | None = None
    """How far a form moves the adapter's predictions. It stands in where there are no answers."""
    words: Mapping[str, str] = field(default_factory=dict)
    """The command's own columns of words, which follow the name."""
    further: Mapping[str, str] = field(default_factory=dict)
    """The command's own columns of figures, which come last."""


def row_of(info: GenerationInfo, name: str) -> ModelRow:
    """Returns an arm's row, with the base as its reference."""
    return ModelRow(name, info.arms.get(name, ArmResult()), scores=info.quality_of(name))


def rows_of(info: GenerationInfo) -> list[ModelRow]:
    """Returns a row for each arm that was timed."""
    return [row_of(info, name) for name, arm in info.arms.items() if arm.total_time is not None]


def model_table(rows: Sequence[ModelRow], without: Collection[str] = ()) -> Grid:
    """Returns the table of time, size and memory. A screen shows the speeds only with -v.

    `without` names the columns that say nothing in this command.
    """
    word_headings = dict.fromkeys(heading for row in rows for heading in row.words)
    table = []
    for row in rows:
        words = {heading: row.words.get(heading, "") for heading in word_headings}
        shared = {heading: cell for heading, cell in _cells(row).items() if heading not in without}
        table.append({"Model": row.name, **words, **shared, **row.further})
    details = {heading for row in rows for heading in speeds(row.figures)}
    return replace(Grid.of(table, left=1 + len(word_headings)), details=details)


def _cells(row: ModelRow) -> dict[str, str]:
    figures = row.figures
    return {
        "Overhead": change_text(figures.overhead),
        "Change": change_text(row.change),
        "Verdict": row.verdict or MISSING,
        **speeds(figures),
        "Size MiB": number(figures.size_mb, 1),
        "Adapter MiB": number(figures.adapter.size_mb if figures.adapter else None, 2),
        "Peak RAM MiB": number(figures.peak_ram_memory_mb),
        "Peak GPU MiB": number(figures.peak_accelerator_memory_mb),
    }


def score_table(
    rows: Sequence[ModelRow], info: GenerationInfo, reference: str | None
) -> Iterator[Block]:
    """Yields the table of scores and its legend, or nothing if no arm has a score."""
    grid = Grid.of(_score_cells(row, info, reference) for row in rows)
    examples = counted(examples_in(info), "answer")
    terms = {
        "Right": f"Right is the exact match on {examples}, and its change is in points.",
        "Answer loss": f"Answer loss is in nats a token, on {examples}.",
        "Forgetting": "Forgetting is the rise in loss on general text over the base's.",
    }
    if explained := [text for term, text in terms.items() if term in grid.headings]:
        yield grid
        yield Paragraph(" ".join(explained))


def _score_cells(row: ModelRow, info: GenerationInfo, reference: str | None) -> dict[str, str]:
    scores = row.scores
    changes = Scores() if row.name in (BASE, reference) else scores
    return {
        "Model": row.name,
        "Right": share(scores.exact_match),
        "Change": match_change_text(changes),
        "Valid JSON": share(scores.valid_json),
        "Answer loss": number(scores.answer_loss, 4),
        # Beside an exact match, it would not fit on a screen.
        "Loss change": MISSING if info.matches else loss_change_text(changes),
        "Forgetting": MISSING if row.name == BASE else number(scores.forgetting, 3),
    }


def wrong_answers(info: GenerationInfo) -> Iterator[Block]:
    if not info.matches:
        return
    for arm, rows in info.matches.wrong.items():
        if rows and arm != BASE:
            yield Heading(f"The first wrong answers of {arm}", 4, is_detail=True)
            yield Items(
                [
                    f"{show(_end_of(row.prompt), 200)} got {show(row.given, 200)}, and should get "
                    f"{show(row.expected, 200)}"
                    for row in rows
                ]
            )


def _end_of(prompt: str) -> str:
    """Shortens a prompt to its end, since prompts begin alike, with their instructions."""
    return prompt if len(prompt) <= _SHOWN_OF_A_PROMPT else f"...{prompt[-_SHOWN_OF_A_PROMPT:]}"


def match_change_text(scores: Scores) -> str:
    """Formats the change in exact match and its interval, in percentage points."""
    if scores.exact_match_change is None or scores.exact_match_change_ci is None:
        return MISSING
    low, high = (100 * bound for bound in scores.exact_match_change_ci)
    return f"{100 * scores.exact_match_change:+z.0f} ({low:+z.0f} to {high:+z.0f})"
