"""Times what a server does between requests: load, switch, hot-swap, merge and unmerge."""

import gc
from collections.abc import Callable
from typing import Any

from peft.utils.hotswap import CONFIG_KEYS_TO_CHECK, hotswap_adapter

from adapterbench.schema.messages import Progress, Report
from adapterbench.studies.explain.events import OperationTimed, Unsupported
from adapterbench.studies.serving.pool import FIRST, AdapterPool, adapter_name, named_tensors
from adapterbench.worker.arms.sharing import shared_copy
from adapterbench.worker.passes.bench import Bench
from adapterbench.worker.passes.smoke_runs import why_not
from adapterbench.worker.passes.timing import collector_paused
from adapterbench.worker.tensors import address, tensors_of


class Operations:
    def __init__(self, bench: Bench, pool: AdapterPool, report: Report) -> None:
        self._bench, self._pool, self._report = bench, pool, report
        self._skipped: set[str] = set()
        self._skip("load", pool.cannot_load)
        self._skip("merge", pool.cannot_merge)
        self._skip("unmerge", pool.cannot_merge)
        if pool.method not in CONFIG_KEYS_TO_CHECK:
            able = " and ".join(kind.value for kind in CONFIG_KEYS_TO_CHECK)
            self._skip("hot_swap", f"PEFT hot-swaps only {able}")
        for field in ("modules_to_save", "use_dora"):
            if bench.adapted and bench.adapted.config.get(field):
                self._skip("hot_swap", f"PEFT cannot hot-swap an adapter with {field}")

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
        self._time(count, "hot_swap", lambda: hotswap_adapter(model, pool.folder, FIRST, device))
        self._time(count, "switch", lambda: model.set_adapter(last))
        self._time(count, "merge", model.merge_adapter)
        self._time(count, "unmerge", model.unmerge_adapter)
        self._time(count, "load", lambda: pool.load(model, "newcomer"))

    def _time(self, count: int, name: str, operation: Callable[[], object]) -> None:
        if name in self._skipped:
            return
        clock, device = self._bench.scheduler.clock, self._bench.device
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
        copy = shared_copy(model)
        tensors = named_tensors(copy)
        written = {address(tensors[name]) for name in self._pool.merged_tensors if name in tensors}
        for tensor in list(tensors_of(copy)):
            if address(tensor) in written:
                tensor.data = tensor.data.clone()
        return copy
