"""When the timing of two copies of PEFT has gone on long enough."""

from dataclasses import replace

from adapterbench.experiment import Experiment
from adapterbench.studies.versions.events import SIDES, Order
from adapterbench.worker.timing.goals import Runs, UntilAnswered
from adapterbench.worker.timing.plan import StoppingRule

# One generation cannot tell a stall in its only prefill from a cost, whatever the budget.
_LEAST_ROUNDS = 2


def stopping_rule(experiment: Experiment, order: Order) -> StoppingRule:
    """Returns the experiment's rule, with the order's question in place of a number of runs."""
    rule = replace(StoppingRule.of(experiment, len(SIDES)), least_rounds=_LEAST_ROUNDS)
    if order.question and isinstance(rule.goal, Runs):
        return replace(rule, goal=UntilAnswered(order.question, rule.goal, order.earlier))
    return rule
