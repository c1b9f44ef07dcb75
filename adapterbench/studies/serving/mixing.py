"""A batch whose rows use different adapters, against one whose rows all use the same."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from adapterbench.schema.messages import Note, Progress, Report
from adapterbench.stats.samples import BASE
from adapterbench.studies.explain.events import Mixed, MixedTimed, Unsupported
from adapterbench.studies.serving.pool import AdapterPool, adapter_name
from adapterbench.worker.arms import Arm, Unavailable, methods
from adapterbench.worker.arms.sharing import shared_copy
from adapterbench.worker.passes.bench import Bench
from adapterbench.worker.passes.quality import difference_between
from adapterbench.worker.passes.smoke_runs import smallest, why_not
from adapterbench.worker.passes.timing import time_aside
from adapterbench.worker.workloads.interface import Request, StepCallbacks

_ROWS = 8
_SHARE_OF_BUDGET = 0.25


def measure_mixed_batch(bench: Bench, pool: AdapterPool, report: Report) -> None:
    report(Progress("mixed_check"))
    size = bench.workload.experiment.settings.batch_size
    rows = size if size > 1 else _ROWS
    try:
        count = _adapters_for(rows, bench, pool)
        model, names = pool.models[count], [adapter_name(row % count) for row in range(rows)]
        bench = _in_batches(bench, rows, model)
        _check(bench, model, names, report)
    except Exception as error:
        report(Unsupported("mixed_batch", why_not(error)))
        return

    def run_mixed(model: nn.Module, request: Request, callbacks: StepCallbacks) -> Any:
        return bench.workload.run(model, _by_row(request, names), callbacks)

    arms = [Arm(BASE, model, bench.workload.run), Arm("mixed", model, run_mixed)]
    for generation in time_aside(
        replace(bench, arms=arms), _SHARE_OF_BUDGET, "mixed_batch", report
    ):
        report(MixedTimed(generation))


def _adapters_for(rows: int, bench: Bench, pool: AdapterPool) -> int:
    """The fewest that give each row its own, or else the most."""
    assert bench.adapted
    if not methods.can_mix(bench.adapted.model):
        raise Unavailable(f"PEFT cannot mix {pool.method} adapters in one batch")
    if bench.adapted.config.get("use_dora"):
        raise Unavailable("PEFT cannot mix DoRA adapters in one batch")
    if (most := max(pool.models, default=1)) == 1:
        raise Unavailable("it takes two or more loaded adapters")
    return min((count for count in pool.models if count >= rows), default=most)


def _in_batches(bench: Bench, rows: int, model: nn.Module) -> Bench:
    """Of the category with the smallest input, since a batch multiplies the time of prefill."""
    workload = copy.copy(bench.workload)
    experiment = workload.experiment
    settings = experiment.settings.model_copy(update={"batch_size": rows, "batch_sizes": None})
    workload.experiment = replace(experiment, settings=settings)
    requests = workload.requests([bench.arms[0].model, model], lambda event: None)
    category = smallest(requests).category
    return replace(bench, workload=workload, requests={category: requests[category]}, last_took={})


def _by_row(request: Request, names: list[str]) -> Request:
    return replace(request, arguments={"adapter_names": names})


def _check(bench: Bench, model: Any, names: list[str], report: Report) -> None:
    workload, request = bench.workload, smallest(bench.requests)
    mixed = workload.by_sample(shared_copy(model), _by_row(request, names))
    switched, alone, uniform = shared_copy(model), list(mixed), mixed
    for name in dict.fromkeys(names):
        report(Progress("mixed_check"))
        switched.set_adapter(name)
        switched.requires_grad_(False)
        own = workload.by_sample(switched, request)
        alone = [own[row] if names[row] == name else kept for row, kept in enumerate(alone)]
        uniform = own if name == names[0] else uniform
    against_alone, against_uniform = (
        difference_between(workload.output, torch.cat(list(mixed)), torch.cat(list(other)))
        for other in (alone, uniform)
    )
    report(Mixed(len(names), len(set(names)), request.category, against_alone, against_uniform))
    if not against_alone.unchanged:
        report(
            Note(
                "A mixed batch's outputs differ from those of each adapter alone. In half "
                "precision, rounding can do that; check with --set dtype=float32."
            )
        )
    elif against_uniform.unchanged:
        report(Note("All adapters give the same output, so a mixed batch could not be checked."))
