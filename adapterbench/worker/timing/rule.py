"""The rule by which timing stops: a goal, and the time that may be spent on it."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from adapterbench.experiment.experiment import Experiment
from adapterbench.stats.stopping import BUDGETS_BY_NEED
from adapterbench.worker.timing.goals import Goal, Need, Precision, Runs

ROUNDS_FOR_AN_INTERVAL = 3
# The default budget is for three arms. Where one of them is only checked, this much of it is spent.
_SHARE_BESIDE_A_CHECK = 0.78


@dataclass(frozen=True)
class StoppingRule:
    goal: Goal
    budget_s: float = math.inf
    """Where several experiments are timed together, each of these members has this much."""
    least_rounds: int = 1
    """These run whatever the budget."""
    overrun_s: float = 0.0
    """How far the first rounds, without which an interval is very wide, may exceed the budget."""
    checked: Collection[str] = ()
    """Arms that were counted to do the reference's work, so that they need only a check.

    They sit most generations out where time is short, unless their times clearly differ.
    """

    @classmethod
    def of(cls, experiment: Experiment, arms: int, checked: Collection[str] = ()) -> Self:
        """Returns the rule that the settings ask for, with a budget for this many arms."""
        settings = experiment.settings
        budget_s = settings.time_budget_s or math.inf
        budget_s *= experiment.budget_factor(arms)
        # Where a whole generation is one sample, one round gives no interval at all.
        overrun_s = 0.0 if experiment.is_timed_in_steps else budget_s
        if settings.precision_pct:
            # The aim holds for every arm, so none is only checked.
            return cls(Precision(settings.precision_pct), budget_s, overrun_s=overrun_s)
        if experiment.is_timed_by_need:
            has_own_inputs = settings.prompts_file or settings.dataset or experiment.attachments
            goal = Need(inputs_are_alike=not has_own_inputs)
            return cls(goal, BUDGETS_BY_NEED * budget_s, checked=checked)
        if checked and not experiment.was_given("time_budget_s"):
            budget_s *= _SHARE_BESIDE_A_CHECK
        runs = Runs(settings.num_inference_runs)
        return cls(runs, budget_s, overrun_s=overrun_s, checked=checked)

    @classmethod
    def in_share_of(cls, experiment: Experiment, share: float) -> Self:
        """Returns the rule for a side measurement, which gets this share of the time budget."""
        settings = experiment.settings
        budget_s = settings.time_budget_s or math.inf
        return cls(Runs(settings.num_inference_runs), budget_s=share * budget_s)
