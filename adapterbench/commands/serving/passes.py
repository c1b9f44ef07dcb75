"""The worker of `serving`. It times generation, and what a server does between requests."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from adapterbench.commands.serving.events import MERGED_IN_PLACE, REPEATS, Unsupported
from adapterbench.commands.serving.mixing import measure_mixed_batch
from adapterbench.commands.serving.pool import FIRST, AdapterPool, adapter_name
from adapterbench.engines.transformers.arms.methods import hot_swap
from adapterbench.engines.transformers.arms.refusals import why_not
from adapterbench.engines.transformers.arms.sharing import shared_copy, unshare
from adapterbench.engines.transformers.passes import run_passes
from adapterbench.engines.transformers.passes.bench import Bench, set_up
from adapterbench.engines.transformers.tensors import address, named_tensors, storage_of
from adapterbench.experiment.experiment import Experiment
from adapterbench.schema.events import Report
from adapterbench.worker.timing.goals import Runs
from adapterbench.worker.timing.loop import Lineup, time_arms
from adapterbench.worker.timing.rule import StoppingRule
from adapterbench.worker.timing.turns import Request


def serving(experiment: Experiment, report: Report) -> None:
    with set_up(experiment, report) as bench, tempfile.TemporaryDirectory() as folder:
        pool = AdapterPool(bench, folder, report)
        everything = replace(bench, arms=[*bench.arms, *pool.arms])
        operations = Operations(bench, pool, report)
        run_passes(everything, {"warm_up"}, report)
        # Merging is set against decoding, so it is timed on either side of it.
        operations.time(REPEATS // 2)
        run_passes(everything, {"timing"}, report)
        operations.time(REPEATS - REPEATS // 2)
        measure_mixed_batch(bench, pool, report)


class Operations:
    """Times what a server does between requests. An operation that fails is not tried again."""

    def __init__(self, bench: Bench, pool: AdapterPool, report: Report) -> None:
        self._bench = bench
        self._pool = pool
        self._report = report
        self._skipped: set[str] = set()
        self._skip("load", pool.cannot_load)
        before = named_tensors(bench.subject.model)
        merged = [named_tensors(arm.model) for arm in bench.arms if arm.name == MERGED_IN_PLACE]
        # These are the names of the tensors that merging writes to.
        self._merge_writes = [
            name
            for after in merged
            for name, tensor in before.items()
            if address(after.get(name, tensor)) != address(tensor)
        ]
        if not merged:
            self._skipped |= {"merge", "unmerge"}

    def time(self, rounds: int) -> None:
        """Times each operation as a phase, with a category for each number of adapters."""
        bench = self._bench
        requests = {
            str(count): [Request(category=str(count), index=0, size=count, payload=model)]
            for count, model in self._pool.models.items()
        }
        lineup = Lineup.in_blocks(bench.experiment, [bench.subject.spec], self._run, bench.device)
        time_arms(lineup, requests, StoppingRule(Runs(rounds)), self._report, "operations")

    def _run(self, arm: str, request: Request) -> tuple[dict[str, float], None]:
        """Returns the seconds of each operation on a copy of the request's model, and no output."""
        pool = self._pool
        device = self._bench.device.first()
        model = self._private_copy(request.payload)
        operations: dict[str, Callable[[], object]] = {
            "hot_swap": lambda: hot_swap(model, pool.folder, FIRST, device),
            "switch": lambda: model.set_adapter(adapter_name(request.size - 1)),
            # In an older PEFT, a method that cannot merge lacks these.
            "merge": lambda: model.merge_adapter(),
            "unmerge": lambda: model.unmerge_adapter(),
            "load": lambda: pool.load(model, "newcomer"),
        }
        seconds: dict[str, float] = {}
        for name, operation in operations.items():
            if name in self._skipped:
                continue
            try:
                with self._bench.timer.timing(name, seconds):
                    operation()
            except Exception as error:
                self._skip(name, why_not(error))
                if name == "merge":
                    self._skip("unmerge", why_not(error))
        return seconds, None

    def _skip(self, name: str, reason: str | None) -> None:
        if reason and name not in self._skipped:
            self._skipped.add(name)
            self._report(Unsupported(name, reason))

    def _private_copy(self, model: Any) -> Any:
        """Returns a copy that owns the weights that merging writes to, which the arms share."""
        tensors = named_tensors(model)
        written = {storage_of(tensors[name]) for name in self._merge_writes if name in tensors}
        return unshare(shared_copy(model), written)
