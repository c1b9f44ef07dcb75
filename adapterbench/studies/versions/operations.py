"""Times what happens before an adapter serves: inject, load and merge."""

import gc
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from adapterbench.schema.messages import Progress, Report
from adapterbench.stats.samples import Generation, Steps
from adapterbench.studies.versions.events import SIDES, OperationsTimed
from adapterbench.studies.versions.sides import Side, load_saved
from adapterbench.worker.arms.adapter import inject
from adapterbench.worker.arms.sharing import shared_copy, unshare
from adapterbench.worker.passes.bench import Bench
from adapterbench.worker.passes.timing import collector_paused

_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 10
_SHARE_OF_BUDGET = 0.1


def time_operations(
    bench: Bench, sides: Sequence[Side], weights: Path | None, can_merge: bool, report: Report
) -> None:
    """Each has been done once before, which warmed it up and showed which weights it writes to."""
    clock, settings = bench.engine.clock, bench.experiment.settings
    started, allowed = clock(), _SHARE_OF_BUDGET * (settings.time_budget_s or math.inf)
    for done in range(1, min(_MOST_ROUNDS, settings.num_inference_runs) + 1):
        report(Progress("operations"))
        times: dict[str, dict[str, Steps]] = defaultdict(lambda: {side: [] for side in SIDES})
        for side in bench.scheduler.rng.sample(list(sides), len(sides)):
            for name, seconds in _once(bench, side, weights, can_merge).items():
                times[name][side.spec.name] = [[seconds]]
        rounds = [Generation(name, 0, 1, {name: t}, lockstep=False) for name, t in times.items()]
        report(OperationsTimed(rounds))
        # An interval is worth going over, unless the method takes very long to build.
        if clock() - started > allowed * (1 if done >= _FEWEST_ROUNDS else 2 * _FEWEST_ROUNDS):
            return


def _once(bench: Bench, side: Side, weights: Path | None, can_merge: bool) -> dict[str, float]:
    workload, seconds = bench.workload, {}

    @contextmanager
    def timed(name: str) -> Iterator[None]:
        bench.device.synchronize()
        started = bench.engine.clock()
        yield
        bench.device.synchronize()
        seconds[name] = bench.engine.clock() - started

    with side.active(), collector_paused():
        copy = unshare(shared_copy(workload.model), workload.written)
        model = inject(copy, workload, side.spec, lambda event: None, timed("inject"))
        if weights:
            with timed("load"):
                load_saved(model, side.spec, weights)
        if can_merge:
            with timed("merge"):
                model.merge_and_unload()
    gc.collect(0)
    return seconds
