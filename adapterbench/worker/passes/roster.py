"""Decides which arms take part in each generation, so that samples go where they are needed."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from adapterbench.experiment.arms import ArmSpec
from adapterbench.experiment.settings import BenchmarkConfig
from adapterbench.stats.samples import Generation
from adapterbench.worker.passes.sampling import ROUNDS_FOR_AN_INTERVAL

_ROUNDS_APART = 5


class Roster:
    def __init__(
        self,
        arms: Sequence[ArmSpec],
        like_the_base: Collection[str],
        settings: BenchmarkConfig,
        prompt_counts: Mapping[str, int],
        grace_s: float = 0.0,
    ) -> None:
        """`like_the_base` are the arms that were counted to do exactly the base's work."""
        self._base, *self._others = arms
        self._settings, self._counts, self._grace = settings, prompt_counts, grace_s
        names = {arm.name for arm in arms}
        self._seldom = {a.name for a in arms if a.name in like_the_base and a.variant_of in names}
        self._rounds: Counter[str] = Counter()
        self._spent = {arm.member: 0.0 for arm in self._others}
        self._own = dict.fromkeys(self._spent, 0.0)
        self._left: set[str | None] = set()
        self._latest: dict[tuple[str | None, str], float] = {}
        self._whole_plan: dict[tuple[str | None, str], float] = {}

    def arms_for(self, category: str) -> list[str]:
        """The first round has every arm."""
        number = self._rounds[category]
        return [self._base.name] + [
            arm.name
            for arm in self._others
            if not number or self._has_time(arm.member, category)
            if not (
                arm.name in self._seldom and number % _ROUNDS_APART and self._is_short(arm.member)
            )
        ]

    def record(self, generation: Generation) -> None:
        category = generation.category
        self._rounds[category] += 1
        wanted = self._settings.num_inference_runs * self._counts[category]
        for member in self._spent:
            own = [a.name for a in self._others if a.member == member and a.name in generation.arms]
            if own:
                seconds = sum(map(generation.total, [self._base.name, *own]))
                self._spent[member] += seconds
                self._own[member] += seconds - generation.total(self._base.name)
                self._latest[member, category] = seconds
                self._whole_plan.setdefault((member, category), wanted * seconds)
            else:
                self._left.add(member)

    @property
    def is_done(self) -> bool:
        upcoming = min(self._counts, key=self._rounds.__getitem__)
        return bool(self._others) and len(self.arms_for(upcoming)) == 1

    def seconds_left(self) -> float:
        """Of the members' budgets, where they pay for the base only once."""
        own, base = 0.0, 0.0
        for member in self._spent.keys() - self._left:
            spent = self._spent[member]
            left, share = max(self._budget - spent, 0), self._own[member] / spent if spent else 0.5
            own, base = own + left * share, max(base, left * (1 - share))
        return own + base

    @property
    def _budget(self) -> float:
        return self._settings.time_budget_s or math.inf

    def _has_time(self, member: str | None, category: str) -> bool:
        """In a shared lockstep, each experiment has the budget that it would have alone."""
        needed = self._spent[member] + self._latest[member, category] / 2
        grace = self._grace * (self._rounds[category] < ROUNDS_FOR_AN_INTERVAL)
        return not member or (needed < self._budget + grace and member not in self._left)

    def _is_short(self, member: str | None) -> bool:
        needed = sum(self._whole_plan[member, category] for category in self._counts)
        return needed > self._budget and not self._settings.precision_pct
