"""A mixed batch, whose rows use different adapters, against a uniform one, with one adapter."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from adapterbench.commands.serving.events import MixedChecked, Unsupported
from adapterbench.commands.serving.pool import AdapterPool, adapter_name
from adapterbench.engines.transformers.arms import Arm
from adapterbench.engines.transformers.arms.methods import why_not_mix
from adapterbench.engines.transformers.arms.refusals import Unavailable, why_not
from adapterbench.engines.transformers.arms.sharing import shared_copy
from adapterbench.engines.transformers.passes.bench import Bench
from adapterbench.engines.transformers.passes.gaps import Gap, while_alike
from adapterbench.engines.transformers.passes.timing import lineup_of, warm_up
from adapterbench.engines.transformers.passes.untimed import Rehearsals
from adapterbench.engines.transformers.tasks.interface import Workload
from adapterbench.experiment.arms import ArmSpec
from adapterbench.schema.causes import MixedBatch
from adapterbench.schema.events import Note, Progress, Report
from adapterbench.schema.sections import OutputDifference
from adapterbench.stats.samples import BASE
from adapterbench.worker.timing.loop import time_arms
from adapterbench.worker.timing.rule import StoppingRule
from adapterbench.worker.timing.turns import Request, StepCallbacks, smallest

# The rows of the batch, unless `batch_size` is over 1.
_ROWS = 8
_SHARE_OF_BUDGET = 0.25


def measure_mixed_batch(bench: Bench, pool: AdapterPool, report: Report) -> None:
    report(Progress("mixed_check"))
    size = bench.experiment.settings.batch_size
    rows = size if size > 1 else _ROWS
    try:
        count = _adapters_for(rows, bench, pool)
        model = pool.models[count]
        names = [adapter_name(row % count) for row in range(rows)]
        bench = _in_batches(bench, rows, model)
        _check(bench, model, names, report)
    except Exception as error:
        report(Unsupported("mixed_batch", why_not(error)))
        return

    def run_mixed(model: nn.Module, request: Request, callbacks: StepCallbacks) -> Any:
        return bench.workload.run(model, _by_row(request, names), callbacks)

    # The uniform batch is named BASE, since every overhead is taken against that arm.
    arms = [Arm(ArmSpec(BASE), model, bench.workload.run), Arm(ArmSpec("mixed"), model, run_mixed)]
    bench = replace(bench, arms=arms)
    warm_up(bench, runs=1, report=report)
    rule = StoppingRule.in_share_of(bench.experiment, _SHARE_OF_BUDGET)
    time_arms(lineup_of(bench), bench.requests, rule, report, "mixed_batch")


def _adapters_for(rows: int, bench: Bench, pool: AdapterPool) -> int:
    """Returns the pool's lowest count of adapters that gives each row its own, or its highest."""
    if reason := why_not_mix(bench.subject.model):
        raise Unavailable(reason)
    most = max(pool.models, default=1)
    if most == 1:
        raise Unavailable("it takes two or more loaded adapters")
    return min((count for count in pool.models if count >= rows), default=most)


def _in_batches(bench: Bench, rows: int, model: nn.Module) -> Bench:
    """Returns a bench whose requests are batches of this many rows.

    It keeps only the category with the smallest input, since a batch multiplies prefill time.
    """
    workload = copy.copy(bench.workload)
    workload.experiment = workload.experiment.changed(batch_size=rows, batch_sizes=None)
    requests = workload.requests([bench.arms[0].model, model], lambda event: None)
    category = smallest(requests).category
    chosen = {category: requests[category]}
    return replace(bench, workload=workload, requests=chosen, rehearsals=Rehearsals())


def _by_row(request: Request, names: list[str]) -> Request:
    """Returns the request with an adapter named for each row."""
    return replace(request, arguments={"adapter_names": names})


def _check(bench: Bench, model: Any, names: list[str], report: Report) -> None:
    """Compares a mixed batch's outputs with those of each adapter alone, and of a uniform batch."""
    workload = bench.workload
    request = smallest(bench.requests)
    mixed = workload.by_sample(shared_copy(model), _by_row(request, names))
    switched = shared_copy(model)
    # The loop replaces both: each row by its own adapter's output, and all rows by the first's.
    alone = list(mixed)
    uniform = mixed
    for name in dict.fromkeys(names):
        report(Progress("mixed_check"))
        switched.set_adapter(name)
        switched.requires_grad_(False)
        rows = workload.by_sample(switched, request)
        alone = [rows[row] if names[row] == name else kept for row, kept in enumerate(alone)]
        if name == names[0]:
            uniform = rows
    against_alone = _difference(workload, mixed, alone)
    against_uniform = _difference(workload, mixed, uniform)
    batch = MixedBatch(rows=len(names), adapters=len(set(names)), category=request.category)
    batch.against_alone = against_alone
    batch.against_uniform = against_uniform
    report(MixedChecked(batch))
    if not against_alone.unchanged:
        report(Note("A mixed batch's outputs differ from those of each adapter alone."))
    elif against_uniform.unchanged:
        report(Note("All adapters give the same output, so a mixed batch could not be checked."))


def _difference(
    workload: Workload, samples: Sequence[Tensor], references: Sequence[Tensor]
) -> OutputDifference:
    gap = Gap(workload)
    for sample, reference in zip(samples, references, strict=True):
        if workload.unit == "tokens":
            gap.add(*while_alike(sample, reference))
        else:
            gap.add(sample, reference)
    return gap.difference()
