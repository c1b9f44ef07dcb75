"""Which adapter to choose, in a sentence. It claims only what an interval supports."""

import math
from collections.abc import Sequence
from functools import cache, partial

from adapterbench.answers.scores import clearly_better, clearly_lower_loss, examples_in
from adapterbench.schema.commands import ComparedAdapter
from adapterbench.schema.generation import GenerationInfo
from adapterbench.stats.change import Change, Verdict, judge
from adapterbench.stats.overhead import overall
from adapterbench.stats.samples import BASE, Generation
from adapterbench.views.text import share, some


class Race:
    """Compares the time of any arm with that of any other."""

    def __init__(
        self,
        timed: Sequence[ComparedAdapter],
        generations: Sequence[Generation],
        info: GenerationInfo,
    ) -> None:
        self._arms = info.arms
        self._estimate = cache(partial(overall, generations))
        # The advice may rest on any pair, so these intervals hold for all pairs together.
        self._pairs = math.comb(len(timed), 2)
        self._failed_a_gate = {each.name for each in timed if each.regression}

    def change(self, name: str, other: str) -> Change:
        return self._estimate(name, other).as_change(among=self._pairs)

    def verdict(self, name: str, other: str) -> Verdict:
        # Arms that do equal work, as checkpoints of one training run do, are more readily judged
        # the same. That must not excuse an arm that was found to be a regression.
        equal_work = self._arms[name].does_the_work_of(self._arms[other])
        passed = self._failed_a_gate.isdisjoint([name, other])
        return judge(self.change(name, other), equal_work=equal_work and passed)


def advise(
    timed: Sequence[ComparedAdapter], race: Race, info: GenerationInfo
) -> tuple[str | None, str]:
    """Returns the name of the arm to choose, if there is one, and the sentence."""
    if len(timed) == 1:
        return None, f"Only {timed[0].name} ran. Mend the others, and compare again."
    by_speed = [arm.name for arm in sorted(timed, key=lambda arm: arm.change_pct or 0.0)]
    scored = {
        arm.name: arm for arm in timed if arm.answer_loss is not None or arm.exact_match is not None
    }
    if not scored:
        return _by_time(by_speed, race)
    # If no arm is ever right, only the loss can tell them apart.
    by_match = any(arm.exact_match for arm in scored.values())
    is_better = partial(clearly_better if by_match else clearly_lower_loss, info)
    best = min(
        scored.values(), key=lambda arm: (-(arm.exact_match or 0), arm.answer_loss or 0)
    ).name
    if not (is_better(best, BASE) or clearly_lower_loss(info, best, BASE)):
        problem = "No adapter has clearly better answers than the base."
        return None, f"{problem} Check that they were trained for this data."
    faster = [n for n in by_speed if n in scored and race.verdict(n, best) == "faster"]
    ties = [name for name in scored if name != best and not is_better(best, name)]
    figure = "exact match" if by_match else "loss"
    choice = next((name for name in faster if name in ties), None)
    if choice:
        saved = -race.change(choice, best).value
        return choice, (
            f"Choose {choice}: it takes {saved:.1f}% less time than {best}, "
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
    saved = -race.change(other.name, best).value
    return (
        best,
        f"{lead}. If speed matters more, {other.name} takes {saved:.1f}% less time, at {price}.",
    )


def _by_time(by_speed: Sequence[str], race: Race) -> tuple[str | None, str]:
    """Advises by speed alone, for arms that have no scores."""
    first, second = by_speed[:2]
    change = race.change(first, second)
    verdict = race.verdict(first, second)
    if verdict == "faster":
        saved = f"it takes {-change.value:.1f}% less time than {second}"
        return first, f"For speed, choose {first}: {saved}."
    if verdict == "same":
        return None, f"{first} and {second} are the fastest, and cost the same. Take either."
    extent = ""
    if change.interval:
        low, high = change.interval
        extent = f": between {-low:.1f}% faster and {abs(high):.1f}% slower"
    return None, f"Too noisy to tell {first} from {second}{extent}. Raise time_budget_s."
