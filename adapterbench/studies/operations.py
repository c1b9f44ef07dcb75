"""Times what a server does between requests: load, switch, hot-swap, merge and unmerge."""

import gc
from collections.abc import Callable
from typing import Any

from peft.utils.hotswap import CONFIG_KEYS_TO_CHECK, hotswap_adapter

from adapterbench.arms.sharing import shared_copy
from adapterbench.events import Progress, Report
from adapterbench.measure.bench import Bench
from adapterbench.measure.timing import collector_paused
from adapterbench.observations import Operated, Unsupported
from adapterbench.studies.stock import FIRST, Stock, adapter_name, named_tensors
from adapterbench.studies.trials import why_not
from adapterbench.tensors import place, tensors_of


class Operations:
    def __init__(self, bench: Bench, stock: Stock, report: Report) -> None:
        self._bench, self._stock, self._report = bench, stock, report
        self._skipped: set[str] = set()
        self._skip("load", stock.cannot_load)
        self._skip("merge", stock.cannot_merge)
        self._skip("unmerge", stock.cannot_merge)
        if stock.method not in CONFIG_KEYS_TO_CHECK:
            able = " and ".join(kind.value for kind in CONFIG_KEYS_TO_CHECK)
            self._skip("hot_swap", f"PEFT hot-swaps only {able}")
        for field in ("modules_to_save", "use_dora"):
            if bench.adapted and bench.adapted.config.get(field):
                self._skip("hot_swap", f"PEFT cannot hot-swap an adapter with {field}")

    def time(self, rounds: int) -> None:
        """A round visits every number of adapters, so that all see the machine's every mood."""
        with collector_paused():
            for _ in range(rounds):
                for count, model in self._stock.models.items():
                    self._report(Progress("operations"))
                    self._round(count, self._private(model))
                    gc.collect(0)

    def _round(self, count: int, model: Any) -> None:
        stock, device = self._stock, self._bench.device.first()
        last = adapter_name(count - 1)
        self._time(count, "hot_swap", lambda: hotswap_adapter(model, stock.folder, FIRST, device))
        self._time(count, "switch", lambda: model.set_adapter(last))
        self._time(count, "merge", model.merge_adapter)
        self._time(count, "unmerge", model.unmerge_adapter)
        self._time(count, "load", lambda: stock.load(model, "newcomer"))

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
            self._report(Operated(count, name, clock() - started))

    def _skip(self, name: str, reason: str | None) -> None:
        if reason and name not in self._skipped:
            self._skipped.add(name)
            self._report(Unsupported(name, reason))

    def _private(self, model: Any) -> Any:
        """A copy that owns what merging writes to, since the other arms share those weights."""
        copy = shared_copy(model)
        tensors = named_tensors(copy)
        written = {place(tensors[name]) for name in self._stock.merged_tensors if name in tensors}
        for tensor in list(tensors_of(copy)):
            if place(tensor) in written:
                tensor.data = tensor.data.clone()
        return copy
