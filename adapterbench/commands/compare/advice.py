"""Which adapter to choose, in a sentence. It claims only what an interval supports."""

import math
from collections.abc import Sequence
from functools import cache, partial

from adapterbench.answers.scores import (
    NAMES,
    Measure,
    beats_the_base,
    by_row,
    clearly_better,
    examples_in,
    main_measure,
)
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
        self.is_timed = bool(generations)
        self._estimate = cache(partial(overall, generations))
        # The advice may rest on any pair, so these intervals hold for all pairs together.
        self._pairs = math.comb(len(timed), 2)
        self._failed_a_gate = {each.name for each in timed if each.regression}

    def change(self, name: str, other: str) -> Change:
        return self._estimate(name, other).as_change(among=self._pairs)

    def verdict(self, name: str, other: str) -> Verdict:
        if not self.is_timed:
            return "unsure"
        # Arms that do equal work, as checkpoints of one training run do, are more readily judged
        # the same. That must not excuse an arm that was found to be a regression.
        equal_work = self._arms[name].does_the_work_of(self._arms[other])
        passed = self._failed_a_gate.isdisjoint([name, other])
        return judge(self.change(name, other), equal_work=equal_work and passed)


def advise(
    ran: Sequence[ComparedAdapter], race: Race, info: GenerationInfo
) -> tuple[str | None, str]:
    """Returns the name of the arm to choose, if there is one, and the sentence."""
    sound = [arm for arm in ran if not info.quality_of(arm.name).is_not_finite]
    scored = [arm for arm in sound if main_measure(info, arm.name)]
    if info.rows_to_score and not scored:
        return None, "Could not tell which to choose: no adapter's answers could be scored."
    rivals = sorted(scored or sound, key=lambda arm: arm.change_pct or 0.0)
    if len(rivals) < 2:
        which = f"Only {rivals[0].name} ran" if rivals else "No adapter ran"
        return None, f"{which} as it should. Mend the others, and compare again."
    if scored:
        return _by_answers(rivals, race, info)
    return _by_time([arm.name for arm in rivals], race)


def _by_answers(
    by_speed: Sequence[ComparedAdapter], race: Race, info: GenerationInfo
) -> tuple[str | None, str]:
    """Chooses the best answers, unless a clearly faster arm cannot be told from them."""
    measure = _deciding_measure(by_speed)
    by_speed = [arm for arm in by_speed if arm[measure] is not None]
    best = min(by_speed, key=partial(_rank, measure))
    if not _is_worth_choosing(best, measure, info):
        problem = "No adapter has clearly better answers than the base."
        return None, f"{problem} Check that they were trained for this data."
    figure = "loss" if measure == "answer_loss" else NAMES[measure]
    others = [arm for arm in by_speed if arm is not best]
    close = [arm for arm in others if not clearly_better(info, best.name, arm.name, measure)]
    faster = [arm for arm in others if race.verdict(arm.name, best.name) == "faster"]
    if choice := next((arm for arm in faster if arm in close), None):
        saved = -race.change(choice.name, best.name).value
        return choice.name, (
            f"Choose {choice.name}: it takes {saved:.1f}% less time than {best.name}, "
            f"and {examples_in(info)} examples show no clear difference in {figure}."
        )
    if tied := [arm for arm in others if arm[measure] == best[measure]]:
        return _among_tied(best, tied, measure, race, info)

    is_loss = measure == "answer_loss"
    lead = f"Choose {best.name}: it has the {'lowest' if is_loss else 'highest'} {figure}"
    if close:
        names = some([arm.name for arm in close])
        lead += f" (though not clearly {'below' if is_loss else 'above'} that of {names})"
    if not faster:
        return (
            best.name,
            f"{lead}, and no other is clearly faster." if race.is_timed else f"{lead}.",
        )
    other = faster[0]
    if is_loss:
        price = f"a loss that is {other[measure] - best[measure]:.3f} higher"
    else:
        price = f"{'a' if measure == 'score' else 'an'} {figure} of {share(other[measure])}"
    saved = -race.change(other.name, best.name).value
    alternative = f"If speed matters more, {other.name} takes {saved:.1f}% less time, at {price}."
    return best.name, f"{lead}. {alternative}"


def _deciding_measure(arms: Sequence[ComparedAdapter]) -> Measure:
    """Returns the score or the exact match, or the loss if no arm is ever right."""
    if any(arm.score for arm in arms):
        return "score"
    if any(arm.exact_match for arm in arms):
        return "exact_match"
    if any(arm.answer_loss is not None for arm in arms):
        return "answer_loss"
    return "score" if any(arm.score is not None for arm in arms) else "exact_match"


def _rank(measure: Measure, arm: ComparedAdapter) -> tuple[float, float]:
    """Returns a key that is least for the best arm. Among equal marks, the loss decides."""
    loss = math.inf if arm.answer_loss is None else arm.answer_loss
    return (loss, loss) if measure == "answer_loss" else (-arm[measure], loss)


def _is_worth_choosing(arm: ComparedAdapter, measure: Measure, info: GenerationInfo) -> bool:
    if measure != "answer_loss" and not by_row(measure, info, BASE):
        # The base was not asked, as with --answers-only.
        return bool(arm[measure])
    return beats_the_base(info, arm.name)


def _among_tied(
    best: ComparedAdapter,
    tied: Sequence[ComparedAdapter],
    measure: Measure,
    race: Race,
    info: GenerationInfo,
) -> tuple[str | None, str]:
    """Advises where the best marks are equal. Only a clear lead in time or loss breaks the tie."""
    *names, last = [best.name, *(arm.name for arm in tied)]
    value = f"{best[measure]:.3f}" if measure == "answer_loss" else share(best[measure])
    tie = f"{some(names)} and {last} tie on {NAMES[measure]}, at {value}"
    if all(race.verdict(best.name, arm.name) == "faster" for arm in tied):
        return best.name, f"Choose {best.name}: {tie}, and it is clearly the fastest of them."
    if all(clearly_better(info, best.name, arm.name, "answer_loss") for arm in tied):
        return best.name, f"Choose {best.name}: {tie}, and it has the lowest loss of them."
    return None, f"{tie}. Take any of them, or add harder rows to tell them apart."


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
        extent = f" It is between {-low:.1f}% faster and {abs(high):.1f}% slower."
    remedy = "If that is too wide for you, raise time_budget_s."
    return None, f"{first} cannot be told apart from {second} by its time.{extent} {remedy}"
