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
from adapterbench.stats.change import Change, Interval
from adapterbench.stats.samples import BASE
from adapterbench.views.document import Block, Grid, Heading, Items, Paragraph
from adapterbench.views.grids import speeds
from adapterbench.views.text import (
    MISSING,
    change_text,
    counted,
    loss_change_text,
    milliseconds,
    number,
    share,
)

_SHOWN_OF_A_PROMPT = 100

CUT_OFF = "Cut off counts the outputs that ran into the token limit."

_RULES = {
    "exact": "the final answer must equal the expected one",
    "number": "the final number must equal the expected one",
    "json": "the JSON or the call must have the expected value",
    "contains": "the output must hold the expected answer",
    "chrf": "the score is chrF, the overlap of characters with the expected text",
}


@dataclass(frozen=True)
class ModelRow:
    """One arm, with what its command says of it."""

    name: str
    figures: ArmResult
    scores: Scores = field(default_factory=Scores)
    """Its changes are against the table's reference."""
    change: Change | None = None
    """Its change in time against the reference, where that is not the base."""
    shift: float | None = None
    """How far a form moves the adapter's predictions. It stands in where there are no answers."""
    words: Mapping[str, str] = field(default_factory=dict)
    """The command's own columns of words, which follow the name."""
    further: Mapping[str, str] = field(default_factory=dict)
    """The command's own further columns, which come last."""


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
        **speeds(figures),
        "Size MiB": number(figures.size_mb, 1),
        "Adapter MiB": number(figures.adapter.size_mb if figures.adapter else None, 2),
        "Peak RAM MiB": number(figures.peak_ram_memory_mb),
        "Peak GPU MiB": number(figures.peak_accelerator_memory_mb),
    }


def score_table(
    rows: Sequence[ModelRow], info: GenerationInfo, reference: str | None
) -> Iterator[Block]:
    """Yields the tables of scores and their legend, or nothing if no model has a score."""
    grid = Grid.of(_score_cells(row, info, reference) for row in rows)
    terms = {
        "Right": "A change is in points.",
        "Score": "A change is in points.",
        "Tokens": "Tokens is the mean length of an output.",
        "Cut off": CUT_OFF,
        "Request ms": "Request is the time that an output of that length takes.",
        "Answer loss": "Answer loss is in nats a token.",
        "Forgetting": (
            "Forgetting is the rise in loss on general text over the base's. At 0 nothing is "
            "forgotten, and 0.7 doubles the perplexity."
        ),
    }
    explained = [text for term, text in terms.items() if term in grid.headings]
    if not explained:
        return
    yield grid
    fields = info.matches.fields if info.matches else {}
    names = dict.fromkeys(name for shares in fields.values() for name in shares)
    if names:
        shown = [row.name for row in rows if row.name in fields]
        table = [[name, *(share(fields[arm].get(name)) for arm in shown)] for name in names]
        yield Grid(["Field right", *shown], table)
    yield Paragraph(" ".join(dict.fromkeys([*how_answers_were_marked(info), *explained])))


def how_answers_were_marked(info: GenerationInfo) -> Iterator[str]:
    """Yields sentences on the rows that were scored, and on the rule or the scorer."""
    examples = counted(examples_in(info), "answer")
    matches = info.matches
    if matches is None:
        if info.answers:
            yield f"These are from {examples}."
        return
    rule = matches.rule or "exact"
    if matches.correct or not matches.scorer:
        yield f'The marks are from {examples}, by the rule "{rule}": {_RULES.get(rule, rule)}.'
    if matches.accepts_several:
        yield "Any of a row's listed answers counts."
    if matches.answer_pattern:
        yield "Each answer was picked by answer_pattern."
    if matches.scorer:
        yield f"The score is that of {matches.scorer}, on {examples}."
    if any(any(flags) for arm, flags in matches.reworded.items() if arm != BASE):
        yield "The loss leaves out answers that a model gives in its own words."


def _score_cells(row: ModelRow, info: GenerationInfo, reference: str | None) -> dict[str, str]:
    scores = row.scores
    changes = Scores() if row.name in (BASE, reference) else scores
    return {
        "Model": row.name,
        "Right": share(scores.exact_match),
        "Change": points_text(changes.exact_match_change, changes.exact_match_change_ci),
        "Score": share(scores.score),
        "Score change": points_text(changes.score_change, changes.score_change_ci),
        "Valid JSON": share(scores.valid_json),
        "Tokens": number(scores.answer_tokens, 1),
        "Cut off": number(info.matches.cut_off.get(row.name) or None) if info.matches else MISSING,
        "Request ms": milliseconds(scores.request_time),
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
            yield Heading(f"Some wrong answers of {arm}", 4, is_detail=True)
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


def points_text(change: float | None, bounds: Interval | None) -> str:
    """Formats the change in a share, and its interval, in percentage points."""
    if change is None:
        return MISSING
    range_ = f" ({100 * bounds[0]:+z.0f} to {100 * bounds[1]:+z.0f})" if bounds else ""
    return f"{100 * change:+z.0f}{range_}"
