"""Which candidate to choose, in a sentence. It claims only what an interval supports."""

from collections.abc import Callable, Sequence

from adapterbench.analysis.answers import clearly_lower
from adapterbench.schema.comparison import Candidate
from adapterbench.schema.generation import Answers
from adapterbench.stats.samples import BASE
from adapterbench.stats.verdicts import Judgement
from adapterbench.views.text import some

TimeChange = Callable[[str, str], Judgement]
"""Of one arm against another."""


def advise(
    timed: Sequence[Candidate], change: TimeChange, answers: Answers | None
) -> tuple[str | None, str]:
    """The choice, if there is one, and the sentence."""
    if len(timed) == 1:
        return None, f"Only {timed[0].name} ran. Mend the others, and compare again."
    by_speed = [c.name for c in sorted(timed, key=lambda c: c.change_pct or 0.0)]
    losses = {c.name: c.answer_loss for c in timed if c.answer_loss is not None}
    if not (answers and losses):
        return _by_time(by_speed, change)
    best = min(losses, key=losses.__getitem__)
    if not clearly_lower(answers, best, BASE):
        problem = "No candidate has a clearly lower loss than the base."
        return None, f"{problem} Check that they were trained for this data."
    faster = [
        name for name in by_speed if name in losses and change(name, best).verdict == "faster"
    ]
    ties = [name for name in losses if name != best and not clearly_lower(answers, best, name)]
    if choice := next((name for name in faster if name in ties), None):
        return choice, (
            f"Choose {choice}: it takes {-change(choice, best).change:.1f}% less time than {best}, "
            f"and {len(answers.tokens)} examples show no clear difference in loss."
        )
    lead = f"Choose {best}: it has the lowest loss"
    if ties:
        lead += f" (though not clearly below that of {some(ties)})"
    if not faster:
        return best, f"{lead}, and no other is clearly faster."
    return best, (
        f"{lead}. If speed matters more, {faster[0]} takes {-change(faster[0], best).change:.1f}% "
        f"less time, at a loss that is {losses[faster[0]] - losses[best]:.3f} higher."
    )


def _by_time(by_speed: Sequence[str], change: TimeChange) -> tuple[str | None, str]:
    first, second = by_speed[:2]
    judged = change(first, second)
    if judged.verdict == "faster":
        saved = f"it takes {-judged.change:.1f}% less time than {second}"
        return first, f"For speed, choose {first}: {saved}."
    if judged.verdict == "same":
        return None, f"{first} and {second} are the fastest, and cost the same. Take either."
    bounds = judged.interval
    extent = (
        f": between {-bounds[0]:.1f}% faster and {abs(bounds[1]):.1f}% slower" if bounds else ""
    )
    return None, f"Too noisy to tell {first} from {second}{extent}. Raise time_budget_s."
