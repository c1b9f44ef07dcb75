"""Decides which input is timed next, by which arms, and when to stop. It has no clock."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from statistics import fmean
from typing import NamedTuple

from adapterbench.experiment.arms import ArmSpec
from adapterbench.schema.events import StopReason, Timed
from adapterbench.stats.change import judge
from adapterbench.stats.disturbance import LEAST_UNDISTURBED, Part, count_pairs, undisturbed_share
from adapterbench.stats.overhead import overall
from adapterbench.stats.samples import with_arms
from adapterbench.worker.timing.goals import Counts, Need, Runs
from adapterbench.worker.timing.rule import ROUNDS_FOR_AN_INTERVAL, StoppingRule

# An arm that is only checked runs in the first generation of one round in this many.
_CHECK_EVERY = 5
# Where under this share of the planned pairs was undisturbed, sampling goes on to make up for it:
# for twice as long again at most, but long enough to outlast a burst of other work.
_ENOUGH_UNDISTURBED = 0.8
_MAKE_UP_FACTOR = 2
_LEAST_MAKE_UP_S = 10


def _with_making_up(seconds: float) -> float:
    """Returns `seconds` plus the longest time allowed to make up for disturbed pairs."""
    return seconds + max(_MAKE_UP_FACTOR * seconds, _LEAST_MAKE_UP_S)


class Due(NamedTuple):
    """The next generation to time: which input of which category, and in which arms."""

    category: str
    input: int
    arms: list[str]


@dataclass
class _Account:
    """What a member wants and has spent. It pays for its arms and the reference, as if alone."""

    arms: list[str]
    spent: float = 0.0
    spent_on_own_arms: float = 0.0
    first: dict[str, float] = field(default_factory=dict)
    latest: dict[str, float] = field(default_factory=dict)
    """`first` and `latest` hold the cost of the first and the latest generation, by category."""
    wanted: Counts = field(default_factory=dict)
    done: Counter[str] = field(default_factory=Counter)
    timed: list[Timed] = field(default_factory=list)
    """Its generations, with only the arms by which its goal is judged."""
    stopped_by: StopReason | None = None

    def wants(self, category: str) -> bool:
        return self.done[category] < self.wanted[category]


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
        for account in self._accounts.values():
            self._ask_the_goal(account)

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
        while self._paying():
            for category in self._inputs:
                for account in self._paying():
                    if account.wants(category) and not self._can_pay(account, category):
                        account.stopped_by = "time_budget_s"
                if wanting := [account for account in self._paying() if account.wants(category)]:
                    own = (arm for each in wanting for arm in self._arms_of(each, category))
                    place = self._done[category] % self._inputs[category]
                    yield Due(category, input=place, arms=[self._reference, *own])
            for account in self._paying():
                if not any(map(account.wants, self._inputs)):
                    self._ask_the_goal(account)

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
                # Members that left early go on with their own next input, and so skip none.
                inputs = {arm: self._next_input_of(arm, category) for arm in arms}
                first = inputs[arms[0]]
                alike = [self._reference, *(arm for arm in arms if inputs[arm] == first)]
                yield Due(category, input=first, arms=list(dict.fromkeys(alike)))

    def _next_input_of(self, arm: str, category: str) -> int:
        """Returns the input that follows those which the arm's member has had."""
        own = next((each.arms for each in self._accounts.values() if arm in each.arms), [arm])
        generations = (event.generation for event in self.timed)
        had = sum(g.category == category and not set(own).isdisjoint(g.arms) for g in generations)
        return had % self._inputs[category]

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
            if self.is_making_up or not account.wants(category):
                continue
            judged = [self._reference, *(a for a in account.arms if a not in self._rule.checked)]
            account.timed.append(replace(timed, generation=generation.only(judged)))
            account.done[category] += 1
            own = sum(costs.get(arm, 0.0) for arm in account.arms)
            account.latest[category] = own + costs[self._reference]
            account.first.setdefault(category, account.latest[category])
            account.spent += account.latest[category]
            account.spent_on_own_arms += own

    def stopped_by(self) -> dict[str | None, StopReason]:
        """Returns the reason for which each member stopped."""
        return {
            member: account.stopped_by or self._rule.goal.reason
            for member, account in self._accounts.items()
        }

    def seconds_left(self) -> float | None:
        if self._limit_s is not None:
            return (self._limit_s - self._seconds) * self._wait_per_second
        if not self._took and not isinstance(self._rule.goal, Runs):
            # The budget is only a limit here, and most runs end long before it.
            return None
        left = min(self._seconds_to_the_goal(), self._seconds_of_budget())
        if self._took:
            # The first round ends whatever the budget.
            left = max(left, fmean(self._took.values()) * (len(self._inputs) - len(self._took)))
        return max(left, 0) * self._wait_per_second if math.isfinite(left) else None

    def _seconds_to_the_goal(self) -> float:
        if not self._took:
            return math.inf
        usual = fmean(self._took.values())
        seconds = 0.0
        for category in self._inputs:
            rounds = (each.wanted[category] - each.done[category] for each in self._paying())
            seconds += max(rounds, default=0) * self._took.get(category, usual)
        return seconds

    def _seconds_of_budget(self) -> float:
        """Returns the seconds until every member's budget is spent.

        The members' budgets overlap, since the reference runs only once for all.
        """
        if math.isinf(self._rule.budget_s):
            return math.inf
        own = shared = 0.0
        for account in self._paying():
            left = self._still_to_spend(account)
            share = account.spent_on_own_arms / account.spent if account.spent else 0.5
            own += left * share
            shared = max(shared, left * (1 - share))
        return own + shared

    def _still_to_spend(self, account: _Account) -> float:
        """Returns what is left of a member's budget, or more if its first rounds overrun it."""
        within_the_budget = self._rule.budget_s - account.spent
        for_the_first_rounds = sum(
            cost * max(ROUNDS_FOR_AN_INTERVAL - account.done[category], 0)
            for category, cost in account.latest.items()
        )
        with_the_overrun = min(for_the_first_rounds, within_the_budget + self._rule.overrun_s)
        return max(within_the_budget, with_the_overrun, 0)

    def _ask_the_goal(self, account: _Account) -> None:
        """Sets the rounds that a member wants. If it has had them all, it leaves the group."""
        rule = self._rule
        wanted = rule.goal.rounds(self._inputs, account.timed)
        account.wanted = {
            name: max(wanted.get(name, 0), rule.least_rounds) for name in self._inputs
        }
        if not any(map(account.wants, self._inputs)):
            account.stopped_by = rule.goal.reason

    def _paying(self) -> list[_Account]:
        return [account for account in self._accounts.values() if not account.stopped_by]

    def _can_pay(self, account: _Account, category: str) -> bool:
        """Returns whether at least half of another generation fits in the member's budget."""
        rule = self._rule
        rounds = account.done[category]
        if rounds < rule.least_rounds:
            return True
        limit = rule.budget_s
        if rounds < ROUNDS_FOR_AN_INTERVAL:
            limit += rule.overrun_s
        return account.spent + account.latest[category] / 2 <= limit

    def _arms_of(self, account: _Account, category: str) -> list[str]:
        """Returns the member's arms that run in the next generation."""
        is_first = category == next(iter(self._inputs))
        is_check_due = is_first and account.done[category] % _CHECK_EVERY == 0
        if is_check_due or not self._is_short_of_time(account):
            return account.arms
        return [arm for arm in account.arms if not self._passes_its_check(arm)]

    def _passes_its_check(self, arm: str) -> bool:
        if arm not in self._rule.checked:
            return False
        generations = with_arms((event.generation for event in self.timed), arm)
        overhead = overall(generations, arm, self._reference).as_change()
        return judge(overhead, equal_work=True) == "same"

    def _is_short_of_time(self, account: _Account) -> bool:
        if isinstance(self._rule.goal, Need):
            return True
        needed = sum(account.wanted[category] * cost for category, cost in account.first.items())
        return needed > self._rule.budget_s
