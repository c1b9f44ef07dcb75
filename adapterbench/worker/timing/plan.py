"""Decides which input is timed next, by which arms, and when to stop. It has no clock."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from statistics import fmean
from typing import NamedTuple, Self

from adapterbench.experiment import Experiment
from adapterbench.experiment.arms import ArmSpec
from adapterbench.schema.messages import StopReason, Timed
from adapterbench.stats.disturbance import LEAST_UNDISTURBED, Part, count_pairs, undisturbed_share
from adapterbench.worker.timing.goals import Counts, Goal, Precision, Runs

ROUNDS_FOR_AN_INTERVAL = 3
_SELDOM_EVERY = 5
# Where under this share of the planned pairs was undisturbed, sampling goes on to make up for it:
# for twice as long again at most, but long enough to outlast a burst of other work.
_ENOUGH = 0.8
_MAKE_UP_FACTOR, _LEAST_MAKE_UP_S = 2, 10


def _with_making_up(seconds: float) -> float:
    return seconds + max(_MAKE_UP_FACTOR * seconds, _LEAST_MAKE_UP_S)


@dataclass(frozen=True)
class StoppingRule:
    goal: Goal
    budget_s: float = math.inf
    """In a group, each member has this much."""
    least_rounds: int = 1
    """These run whatever the budget."""
    overrun_s: float = 0.0
    """How far the first rounds, without which an interval is very wide, may exceed the budget."""
    seldom: Collection[str] = ()
    """Arms that sit most rounds out, if the budget is too short for the goal."""

    @classmethod
    def of(cls, experiment: Experiment, arms: int) -> Self:
        """As the settings ask."""
        aim, runs = experiment.settings.precision_pct, experiment.settings.num_inference_runs
        budget = (experiment.settings.time_budget_s or math.inf) * experiment.budget_factor(arms)
        return cls(Precision(aim) if aim else Runs(runs), budget)

    @classmethod
    def in_share_of(cls, experiment: Experiment, share: float) -> Self:
        """For a side measurement."""
        settings = experiment.settings
        return cls(Runs(settings.num_inference_runs), share * (settings.time_budget_s or math.inf))


class Due(NamedTuple):
    category: str
    input: int
    arms: list[str]


@dataclass
class _Account:
    """A member pays for its own arms and for the reference, as it would alone."""

    arms: list[str]
    spent: float = 0.0
    spent_on_own_arms: float = 0.0
    first: dict[str, float] = field(default_factory=dict)
    latest: dict[str, float] = field(default_factory=dict)
    """The cost of a generation, by category."""
    is_spent: bool = False


class Plan:
    """Categories take turns, so that drift hits all of them alike."""

    def __init__(self, rule: StoppingRule, arms: Sequence[ArmSpec], inputs: Counts) -> None:
        self.timed: list[Timed] = []
        self._rule, self._inputs = rule, inputs
        self._reference, others = arms[0].name, arms[1:]
        members = dict.fromkeys(arm.member for arm in others or arms)
        self._accounts = {
            member: _Account([arm.name for arm in others if arm.member == member])
            for member in members
        }
        self._done = Counter[str]()
        self._took: dict[str, float] = {}
        self._seconds = 0.0
        self._wait_per_second = 1.0
        self._limit_s: float | None = None
        self._wanted = self._ask_the_goal()

    def __iter__(self) -> Iterator[Due]:
        """Each must be recorded before the next is asked for."""
        for due in chain(self._as_planned(), self._making_up()):
            if self._is_hopeless():
                return
            yield due

    def _is_hopeless(self) -> bool:
        """Beside steady load, torch's threads wait for each other, and a round takes minutes."""
        if self._seconds < _with_making_up(self._rule.budget_s):
            return False
        share = undisturbed_share([event.generation for event in self.timed])
        return share is not None and share < LEAST_UNDISTURBED

    def _as_planned(self) -> Iterator[Due]:
        while categories := self._next_round():
            for category in categories:
                for account in self._accounts.values():
                    account.is_spent |= not self._can_pay(account, category)
                if not self._paying():
                    return
                yield self._due(category, self._arms_for(category))

    def _making_up(self) -> Iterator[Due]:
        others = [arm for account in self._accounts.values() for arm in account.arms]
        planned = {arm: self._pairs(arm)[1] for arm in others or [self._reference]}
        self._limit_s = _with_making_up(self._seconds)
        while lacking := self._lacking(planned):
            for category, arms in lacking.items():
                if self._seconds >= self._limit_s:
                    return
                yield self._due(category, list(dict.fromkeys([self._reference, *arms])))

    def _lacking(self, planned: dict[str, Counter[Part]]) -> dict[str, list[str]]:
        """By category, the arms that have too few undisturbed pairs in some phase of it."""
        lacking: dict[str, list[str]] = {}
        for arm, wanted in planned.items():
            undisturbed = self._pairs(arm)[0]
            short = (part for part, count in wanted.items() if undisturbed[part] < _ENOUGH * count)
            for category in dict.fromkeys(category for category, _ in short):
                lacking.setdefault(category, []).append(arm)
        return lacking

    def _pairs(self, arm: str) -> tuple[Counter[Part], Counter[Part]]:
        return count_pairs([event.generation for event in self.timed], arm, self._reference)

    def _due(self, category: str, arms: list[str]) -> Due:
        return Due(category, self._done[category] % self._inputs[category], arms)

    @property
    def is_making_up(self) -> bool:
        return self._limit_s is not None

    def record(self, timed: Timed, seconds: float, rehearsing: float = 0.0) -> None:
        """Bills a generation.

        `seconds` is all that it took, between the turns too. `rehearsing` is what untimed runs
        took before it, which lengthens the wait and spends no budget.
        """
        generation, category = timed.generation, timed.generation.category
        self.timed.append(timed)
        self._done[category] += 1
        self._took[category] = seconds
        self._seconds += seconds
        self._wait_per_second = 1 + rehearsing / max(seconds, 1e-9)
        totals = {arm: max(generation.total(arm), 1e-9) for arm in generation.arms}
        costs = {arm: seconds * total / sum(totals.values()) for arm, total in totals.items()}
        for account in self._paying():
            own = sum(costs.get(arm, 0.0) for arm in account.arms)
            account.latest[category] = own + costs[self._reference]
            account.first.setdefault(category, account.latest[category])
            account.spent += account.latest[category]
            account.spent_on_own_arms += own

    def stopped_by(self) -> dict[str | None, StopReason]:
        """By member."""
        return {
            member: "time_budget_s" if account.is_spent else self._rule.goal.reason
            for member, account in self._accounts.items()
        }

    def seconds_left(self) -> float | None:
        if self._limit_s is not None:
            return (self._limit_s - self._seconds) * self._wait_per_second
        left = min(self._seconds_to_the_goal(), self._seconds_of_budget())
        if self._took:
            # The first round ends whatever the budget.
            left = max(left, fmean(self._took.values()) * (len(self._inputs) - len(self._took)))
        return max(left, 0) * self._wait_per_second if math.isfinite(left) else None

    def _seconds_to_the_goal(self) -> float:
        if not self._took:
            return math.inf
        usual = fmean(self._took.values())
        return sum(
            (wanted - self._done[category]) * self._took.get(category, usual)
            for category, wanted in self._wanted.items()
        )

    def _seconds_of_budget(self) -> float:
        """The members' budgets overlap, since the reference runs only once for all."""
        if math.isinf(self._rule.budget_s):
            return math.inf
        own = shared = 0.0
        for account in self._paying():
            left = max(self._rule.budget_s - account.spent, 0)
            share = account.spent_on_own_arms / account.spent if account.spent else 0.5
            own += left * share
            shared = max(shared, left * (1 - share))
        return own + shared

    def _ask_the_goal(self) -> dict[str, int]:
        wanted = self._rule.goal.rounds(self._inputs, self.timed)
        return {name: max(wanted.get(name, 0), self._rule.least_rounds) for name in self._inputs}

    def _next_round(self) -> list[str]:
        if all(self._done[category] >= count for category, count in self._wanted.items()):
            self._wanted = self._ask_the_goal()
        return [category for category, n in self._wanted.items() if self._done[category] < n]

    def _paying(self) -> list[_Account]:
        return [account for account in self._accounts.values() if not account.is_spent]

    def _can_pay(self, account: _Account, category: str) -> bool:
        rule, rounds = self._rule, self._done[category]
        if rounds < rule.least_rounds:
            return True
        limit = rule.budget_s + (rule.overrun_s if rounds < ROUNDS_FOR_AN_INTERVAL else 0)
        return account.spent + account.latest[category] / 2 <= limit

    def _arms_for(self, category: str) -> list[str]:
        names = [self._reference]
        for account in self._paying():
            resting: Collection[str] = ()
            if self._done[category] % _SELDOM_EVERY and self._is_short_of_time(account):
                resting = self._rule.seldom
            names += [name for name in account.arms if name not in resting]
        return names

    def _is_short_of_time(self, account: _Account) -> bool:
        needed = sum(self._wanted[category] * cost for category, cost in account.first.items())
        return needed > self._rule.budget_s
