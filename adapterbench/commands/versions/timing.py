"""Times inject, load and merge on each side, and says when to stop timing the two arms."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from adapterbench.commands.versions.events import SIDES, Order
from adapterbench.commands.versions.sides import Side, load_saved
from adapterbench.engines.transformers.arms.adapter import inject
from adapterbench.engines.transformers.arms.sharing import shared_copy, unshare
from adapterbench.engines.transformers.passes.bench import Bench
from adapterbench.experiment.experiment import Experiment
from adapterbench.schema.events import Report
from adapterbench.worker.timing.goals import Runs, UntilAnswered
from adapterbench.worker.timing.loop import Lineup, time_arms
from adapterbench.worker.timing.rule import StoppingRule
from adapterbench.worker.timing.turns import Request

# Inject, load and merge get this many rounds at most, and this share of the time budget.
_MOST_ROUNDS = 10
_SHARE_OF_BUDGET = 0.1
# To get an interval, timing may run to this many times that share. The limit is for methods that
# take very long to build.
_OVERRUN = 5

# The arms get this many rounds whatever the budget. One generation has only one prefill, in which
# a stall would look like a cost.
_LEAST_ROUNDS = 2


def time_operations(
    bench: Bench, sides: Sequence[Side], weights: Path | None, can_merge: bool, report: Report
) -> None:
    """Times inject, load and merge on each side.

    Each has been done once before, which warmed it up and showed which weights it writes to.
    """
    workload = bench.workload
    by_name = {side.spec.name: side for side in sides}

    def run(name: str, request: Request) -> tuple[dict[str, float], None]:
        side = by_name[name]
        seconds: dict[str, float] = {}
        timing = partial(bench.timer.timing, seconds=seconds)
        with side.active():
            copy = unshare(shared_copy(workload.model), workload.written)
            model = inject(copy, workload, side.spec, lambda event: None, timing("inject"))
            if weights:
                with timing("load"):
                    load_saved(model, side.spec, weights)
            if can_merge:
                with timing("merge"):
                    model.merge_and_unload()
        return seconds, None

    experiment = bench.experiment
    rounds = Runs(min(_MOST_ROUNDS, experiment.settings.num_inference_runs))
    budget = StoppingRule.in_share_of(experiment, _SHARE_OF_BUDGET).budget_s
    lineup = Lineup.in_blocks(experiment, [side.spec for side in sides], run, bench.device)
    rule = StoppingRule(rounds, budget, overrun_s=_OVERRUN * budget)
    placeholder = Request(category="all", index=0, size=1, payload=None)
    time_arms(lineup, {"all": [placeholder]}, rule, report, "operations")


def stopping_rule(experiment: Experiment, order: Order) -> StoppingRule:
    """Returns the experiment's rule, with the order's question in place of a number of runs."""
    rule = replace(StoppingRule.of(experiment, len(SIDES)), least_rounds=_LEAST_ROUNDS)
    if order.question and isinstance(rule.goal, Runs):
        return replace(rule, goal=UntilAnswered(order.question, rule.goal, order.earlier))
    return rule
