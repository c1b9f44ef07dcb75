"""What the arms scored on the answers, and some that they got wrong."""

from collections.abc import Iterator, Mapping

from adapterbench.analysis.answers import examples_in
from adapterbench.errors import show
from adapterbench.schema.generation import GenerationInfo
from adapterbench.schema.sections import Scores
from adapterbench.stats.samples import BASE
from adapterbench.views.document import Block, Grid, Heading, Items, Paragraph
from adapterbench.views.text import MISSING, counted, loss_change_text, number, share

_SHOWN_OF_A_PROMPT = 100


def match_change_text(scores: Scores) -> str:
    """Formats the change in exact match and its interval, in percentage points."""
    if scores.exact_match_change is None or scores.exact_match_change_ci is None:
        return MISSING
    low, high = (100 * bound for bound in scores.exact_match_change_ci)
    return f"{100 * scores.exact_match_change:+z.0f} ({low:+z.0f} to {high:+z.0f})"


def answer_blocks(
    info: GenerationInfo, rows: Mapping[str, Scores], heading: str, reference: str | None
) -> Iterator[Block]:
    """Yields the table of scores and its legend. The changes in `rows` are against `reference`."""

    def cells(name: str, scores: Scores) -> dict[str, str]:
        changes = Scores() if name in (BASE, reference) else scores
        return {
            heading: name,
            "Right": share(scores.exact_match),
            "Change": match_change_text(changes),
            "Valid JSON": share(scores.valid_json),
            "Answer loss": number(scores.answer_loss, 4),
            # Beside an exact match, it would not fit on a screen.
            "Loss change": MISSING if info.matches else loss_change_text(changes),
            "Forgetting": MISSING if name == BASE else number(scores.forgetting, 3),
        }

    grid = Grid.of(cells(name, scores) for name, scores in rows.items())
    examples = counted(examples_in(info), "answer")
    terms = {
        "Right": f"Right is the exact match on {examples}, and its change is in points.",
        "Answer loss": f"Answer loss is in nats a token, on {examples}.",
        "Forgetting": "Forgetting is the rise in loss on general text over the base's.",
    }
    if explained := [text for term, text in terms.items() if term in grid.headings]:
        yield grid
        yield Paragraph(" ".join(explained))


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
