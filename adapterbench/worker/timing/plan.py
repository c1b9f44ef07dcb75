"""Decides which input is timed next, by which arms, and when to stop. It has no clock."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from statistics import fmean
from typing import NamedTuple, Self

from adapterbench.experiment.arms import ArmSpec
from adapterbench.experiment.experiment import Experiment
from adapterbench.schema.events import StopReason, Timed
from adapterbench.stats.disturbance import LEAST_UNDISTURBED, Part, count_pairs, undisturbed_share
from adapterbench.worker.timing.goals import Counts, Goal, Precision, Runs

ROUNDS_FOR_AN_INTERVAL = 3
# The arms in `StoppingRule.seldom` still run in one round of this many.
_SELDOM_EVERY = 5
# Where under this share of the planned pairs was undisturbed, sampling goes on to make up for it:
# for twice as long again at most, but long enough to outlast a burst of other work.
_ENOUGH_UNDISTURBED = 0.8
_MAKE_UP_FACTOR = 2
_LEAST_MAKE_UP_S = 10


def _with_making_up(seconds: float) -> float:
    """Returns `seconds` plus the longest time allowed to make up for disturbed pairs."""
    return seconds + max(_MAKE_UP_FACTOR * seconds, _LEAST_MAKE_UP_S)


@dataclass(frozen=True)
class StoppingRule:
    goal: Goal
    budget_s: float = math.inf
    """Where several experiments are timed together, each of these members has this much."""
    least_rounds: int = 1
    """These run whatever the budget."""
    overrun_s: float = 0.0
    """How far the first rounds, without which an interval is very wide, may exceed the budget."""
    seldom: Collection[str] = ()
    """Arms that sit most rounds out, if the budget is too short for the goal."""

    @classmethod
    def of(cls, experiment: Experiment, arms: int) -> Self:
        """Returns the rule that the settings ask for, with a budget for this many arms."""
        settings = experiment.settings
        aim = settings.precision_pct
        goal = Precision(aim) if aim else Runs(settings.num_inference_runs)
        budget_s = settings.time_budget_s or math.inf
        return cls(goal, budget_s=budget_s * experiment.budget_factor(arms))

    @classmethod
    def in_share_of(cls, experiment: Experiment, share: float) -> Self:
        """Returns the rule for a side measurement, which gets this share of the time budget."""
        settings = experiment.settings
        budget_s = settings.time_budget_s or math.inf
        return cls(Runs(settings.num_inference_runs), budget_s=share * budget_s)


class Due(NamedTuple):
    """The next generation to time: which input of which category, and in which arms."""

    category: str
    input: int
    arms: list[str]


@dataclass
class _Account:
    """The budget that a member has spent. It pays for its arms and the reference, as if alone."""

    arms: list[str]
    spent: float = 0.0
    spent_on_own_arms: float = 0.0
    first: dict[str, float] = field(default_factory=dict)
    latest: dict[str, float] = field(default_factory=dict)
    """`first` and `latest` hold the cost of the first and the latest generation, by category."""
    is_spent: bool = False


class Plan:
    """Yields the generations to time. Categories take turns, so that drift hits all alike."""

    def __init__(self, rule: StoppingRule, arms: Sequence[ArmSpec], inputs: Counts) -> None:
        self.timed: list[Timed] = []
        self._rule = rule
        self._inputs = inputs
        self._reference = arms[0].name
        others = arms[1:]
        members = dict.fromkeys(arm.member for arm in others or arms)
        self._accounts = {
            member: _Account([arm.name for arm in others if arm.member == member])
            for member in members
        }
        self._done = Counter[str]()
        self._took: dict[str, float] = {}
        """The seconds of the latest generation, by category."""
        self._seconds = 0.0
        self._wait_per_second = 1.0
        """The seconds that pass for each one billed, since rehearsals are not billed."""
        self._limit_s: float | None = None
        """The billed seconds at which making up must end, or None until it begins."""
        self._wanted = self._ask_the_goal()

    def __iter__(self) -> Iterator[Due]:
        """Yields what is due. Each must be recorded before the next is asked for."""
        for due in chain(self._as_planned(), self._making_up()):
            if self._is_hopeless():
                return
            yield due

    def _is_hopeless(self) -> bool:
        """Returns whether the run is far over its budget with too few undisturbed pairs.

        Beside steady load, torch's threads wait for each other, and a round takes minutes.
        """
        if self._seconds < _with_making_up(self._rule.budget_s):
            return False
        share = undisturbed_share([event.generation for event in self.timed])
        return share is not None and share < LEAST_UNDISTURBED

    def _as_planned(self) -> Iterator[Due]:
        while categories := self._next_round():
            for category in categories:
                for account in self._accounts.values():
                    if not self._can_pay(account, category):
                        account.is_spent = True
                if not self._paying():
                    return
                yield self._due(category, self._arms_for(category))

    def _making_up(self) -> Iterator[Due]:
        """Yields further generations to replace disturbed pairs, up to a time limit."""
        others = [arm for account in self._accounts.values() for arm in account.arms]
        planned: dict[str, Counter[Part]] = {}
        for arm in others or [self._reference]:
            _, all_pairs = self._pairs(arm)
            planned[arm] = all_pairs
        self._limit_s = _with_making_up(self._seconds)
        while lacking := self._lacking(planned):
            for category, arms in lacking.items():
                if self._seconds >= self._limit_s:
                    return
                yield self._due(category, list(dict.fromkeys([self._reference, *arms])))

    def _lacking(self, planned: dict[str, Counter[Part]]) -> dict[str, list[str]]:
        """Returns, by category, the arms that have too few undisturbed pairs in some phase."""
        lacking: dict[str, list[str]] = {}
        for arm, wanted in planned.items():
            undisturbed, _ = self._pairs(arm)
            short = (
                part
                for part, count in wanted.items()
                if undisturbed[part] < _ENOUGH_UNDISTURBED * count
            )
            for category in dict.fromkeys(category for category, _ in short):
                lacking.setdefault(category, []).append(arm)
        return lacking

    def _pairs(self, arm: str) -> tuple[Counter[Part], Counter[Part]]:
        """Counts an arm's undisturbed pairs with the reference, and all of its pairs."""
        return count_pairs([event.generation for event in self.timed], arm, self._reference)

    def _due(self, category: str, arms: list[str]) -> Due:
        return Due(category, input=self._done[category] % self._inputs[category], arms=arms)

    @property
    def is_making_up(self) -> bool:
        return self._limit_s is not None

    def record(self, timed: Timed, seconds: float, rehearsing: float = 0.0) -> None:
        """Bills a generation.

        `seconds` is all that it took, between the turns too. `rehearsing` is what untimed runs
        took before it, which lengthens the wait and spends no budget.
        """
        generation = timed.generation
        category = generation.category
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
        """Returns the reason for which each member stopped."""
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
        """Returns the seconds until every member's budget is spent.

        The members' budgets overlap, since the reference runs only once for all.
        """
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
        """Returns the categories that need another round."""
        if all(self._done[category] >= count for category, count in self._wanted.items()):
            self._wanted = self._ask_the_goal()
        return [category for category, n in self._wanted.items() if self._done[category] < n]

    def _paying(self) -> list[_Account]:
        return [account for account in self._accounts.values() if not account.is_spent]

    def _can_pay(self, account: _Account, category: str) -> bool:
        """Returns whether at least half of another generation fits in the member's budget."""
        rule = self._rule
        rounds = self._done[category]
        if rounds < rule.least_rounds:
            return True
        limit = rule.budget_s
        if rounds < ROUNDS_FOR_AN_INTERVAL:
            limit += rule.overrun_s
        return account.spent + account.latest[category] / 2 <= limit

    def _arms_for(self, category: str) -> list[str]:
        names = [self._reference]
        is_full_round = self._done[category] % _SELDOM_EVERY == 0
        for account in self._paying():
            resting: Collection[str] = ()
            if not is_full_round and self._is_short_of_time(account):
                resting = self._rule.seldom
            names += [name for name in account.arms if name not in resting]
        return names

    def _is_short_of_time(self, account: _Account) -> bool:
        needed = sum(self._wanted[category] * cost for category, cost in account.first.items())
        return needed > self._rule.budget_s
