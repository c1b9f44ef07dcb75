"""Which candidate to choose, in a sentence. It claims only what an interval supports."""

from collections.abc import Callable, Sequence
from functools import partial

from adapterbench.analysis.answers import clearly_better, clearly_lower_loss, examples_in
from adapterbench.schema.comparison import Candidate
from adapterbench.schema.generation import GenerationInfo
from adapterbench.stats.samples import BASE
from adapterbench.stats.verdicts import Judgement
from adapterbench.views.text import share, some

TimeChange = Callable[[str, str], Judgement]
"""Judges the time of one arm against that of another."""


def advise(
    timed: Sequence[Candidate], change: TimeChange, info: GenerationInfo
) -> tuple[str | None, str]:
    """Returns the name of the candidate to choose, if there is one, and the sentence."""
    if len(timed) == 1:
        return None, f"Only {timed[0].name} ran. Mend the others, and compare again."
    by_speed = [c.name for c in sorted(timed, key=lambda c: c.change_pct or 0.0)]
    scored = {c.name: c for c in timed if c.answer_loss is not None or c.exact_match is not None}
    if not scored:
        return _by_time(by_speed, change)
    # If no candidate is ever right, only the loss can tell them apart.
    by_match = any(candidate.exact_match for candidate in scored.values())
    is_better = partial(clearly_better if by_match else clearly_lower_loss, info)
    best = min(scored.values(), key=lambda c: (-(c.exact_match or 0), c.answer_loss or 0)).name
    if not (is_better(best, BASE) or clearly_lower_loss(info, best, BASE)):
        problem = "No candidate has clearly better answers than the base."
        return None, f"{problem} Check that they were trained for this data."
    faster = [n for n in by_speed if n in scored and change(n, best).verdict == "faster"]
    ties = [name for name in scored if name != best and not is_better(best, name)]
    figure = "exact match" if by_match else "loss"
    choice = next((name for name in faster if name in ties), None)
    if choice:
        return choice, (
            f"Choose {choice}: it takes {-change(choice, best).change:.1f}% less time than {best}, "
            f"and {examples_in(info)} examples show no clear difference in {figure}."
        )
    lead = f"Choose {best}: it has the {'highest' if by_match else 'lowest'} {figure}"
    if ties:
        lead += f" (though not clearly {'above' if by_match else 'below'} that of {some(ties)})"
    if not faster:
        return best, f"{lead}, and no other is clearly faster."
    other = scored[faster[0]]
    if by_match:
        price = f"an exact match of {share(other.exact_match)}"
    else:
        higher = (other.answer_loss or 0) - (scored[best].answer_loss or 0)
        price = f"a loss that is {higher:.3f} higher"
    saved = -change(other.name, best).change
    return (
        best,
        f"{lead}. If speed matters more, {other.name} takes {saved:.1f}% less time, at {price}.",
    )


def _by_time(by_speed: Sequence[str], change: TimeChange) -> tuple[str | None, str]:
    """Advises by speed alone, for candidates that have no scores."""
    first, second = by_speed[:2]
    judged = change(first, second)
    if judged.verdict == "faster":
        saved = f"it takes {-judged.change:.1f}% less time than {second}"
        return first, f"For speed, choose {first}: {saved}."
    if judged.verdict == "same":
        return None, f"{first} and {second} are the fastest, and cost the same. Take either."
    extent = ""
    if judged.interval:
        low, high = judged.interval
        extent = f": between {-low:.1f}% faster and {abs(high):.1f}% slower"
    return None, f"Too noisy to tell {first} from {second}{extent}. Raise time_budget_s."
