"""Times what a server does between requests: load, switch, hot-swap, merge and unmerge."""

import gc
from collections.abc import Callable
from typing import Any

from adapterbench.schema.messages import Progress, Report
from adapterbench.studies.serving.events import MERGED_IN_PLACE, OperationTimed, Unsupported
from adapterbench.studies.serving.pool import FIRST, AdapterPool, adapter_name, named_tensors
from adapterbench.worker.arms.methods import hot_swap
from adapterbench.worker.arms.refusals import why_not
from adapterbench.worker.arms.sharing import shared_copy, unshare
from adapterbench.worker.passes.bench import Bench
from adapterbench.worker.passes.timing import collector_paused
from adapterbench.worker.tensors import address, storage_of


class Operations:
    def __init__(self, bench: Bench, pool: AdapterPool, report: Report) -> None:
        self._bench, self._pool, self._report = bench, pool, report
        self._skipped: set[str] = set()
        self._skip("load", pool.cannot_load)
        before = named_tensors(bench.subject.model)
        merged = [named_tensors(arm.model) for arm in bench.arms if arm.name == MERGED_IN_PLACE]
        self._merge_writes = [
            name
            for after in merged
            for name, tensor in before.items()
            if address(after.get(name, tensor)) != address(tensor)
        ]
        if not merged:
            self._skipped |= {"merge", "unmerge"}

    def time(self, rounds: int) -> None:
        """A round visits every number of adapters, so that all see the machine's every mood."""
        with collector_paused():
            for _ in range(rounds):
                for count, model in self._pool.models.items():
                    self._report(Progress("operations"))
                    self._round(count, self._private(model))
                    gc.collect(0)

    def _round(self, count: int, model: Any) -> None:
        pool, device = self._pool, self._bench.device.first()
        last = adapter_name(count - 1)
        self._time(count, "hot_swap", lambda: hot_swap(model, pool.folder, FIRST, device))
        self._time(count, "switch", lambda: model.set_adapter(last))
        # In an older PEFT, a method that cannot merge lacks these.
        self._time(count, "merge", lambda: model.merge_adapter())
        self._time(count, "unmerge", lambda: model.unmerge_adapter())
        self._time(count, "load", lambda: pool.load(model, "newcomer"))

    def _time(self, count: int, name: str, operation: Callable[[], object]) -> None:
        if name in self._skipped:
            return
        clock, device = self._bench.engine.clock, self._bench.device
        device.synchronize()
        started = clock()
        try:
            operation()
        except Exception as error:
            reason = why_not(error)
            for each in (name, "unmerge") if name == "merge" else (name,):
                self._skip(each, reason)
        else:
            device.synchronize()
            self._report(OperationTimed(count, name, clock() - started))

    def _skip(self, name: str, reason: str | None) -> None:
        if reason and name not in self._skipped:
            self._skipped.add(name)
            self._report(Unsupported(name, reason))

    def _private(self, model: Any) -> Any:
        """A copy that owns what merging writes to, since the other arms share those weights."""
        tensors = named_tensors(model)
        written = {storage_of(tensors[name]) for name in self._merge_writes if name in tensors}
        return unshare(shared_copy(model), written)
