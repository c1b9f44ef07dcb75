"""PEFT's published accuracies beside our overheads, as words, a table and rows of CSV."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from adapterbench.analysis.headline import overheads
from adapterbench.commands.report import tables
from adapterbench.commands.report.published import Joined
from adapterbench.experiment.arms import ADAPTER, NEED_AN_ADAPTER
from adapterbench.storage.comparability import Conditions
from adapterbench.views.document import Cell, Grid
from adapterbench.views.text import number, percent, share

HEADING = "Accuracy against the cost of inference"
ABOUT = (
    "Accuracy, forgetting and training memory are PEFT's, from one training each. The overheads "
    "are ours. A best trade-off has no rival that is both as accurate and as fast. That goes by "
    "the figures alone, so one whose interval reaches a best one's may be as good."
)


def finding(rows: Sequence[Joined]) -> str:
    if not (best := [row for row in rows if row.is_best]):
        return "None of PEFT's results has a figure of ours yet."
    measured = sum(row.ours is not None for row in rows)
    text = f"Of {measured} experiments with both figures, {_named(best[0])} is the most accurate"
    text += f", and {_named(best[-1])} the fastest." if len(best) > 1 else " and the fastest."
    return " ".join(filter(None, [text, caveat(rows)]))


def caveat(rows: Sequence[Joined]) -> str | None:
    """Returns a warning if our figures were not measured on their base and on an accelerator."""
    for row in rows:
        if row.ours:
            meta = row.ours.result.meta_info
            unlike = []
            if meta.model_id != row.theirs.model_id:
                unlike.append(f"from {meta.model_id}, not from their {row.theirs.model_id}")
            if meta.base_weights == "random":
                unlike.append("from random weights")
            if row.ours.result.run_info.hardware.device == "cpu":
                unlike.append("from a CPU, and a GPU may rank them otherwise")
            return f"Our overheads are {'; '.join(unlike)}." if unlike else None
    return None


def table(rows: Sequence[Joined]) -> Grid:
    return Grid.of(map(_cells, rows), left=2)


def csv_rows(rows: Sequence[Joined]) -> Iterator[dict[str, Any]]:
    for row in rows:
        found = row.theirs.model_dump() | {"best_trade_off": row.is_best if row.ours else None}
        by_arm = overheads(row.ours.result) if row.ours else {}
        for arm, prefix in ((ADAPTER, "inference"), ("merged", "merged")):
            value, bounds = by_arm.get(arm, (None, None))
            low, high = bounds or (None, None)
            found[f"{prefix}_overhead_pct"] = value
            found[f"{prefix}_overhead_low_pct"] = low
            found[f"{prefix}_overhead_high_pct"] = high
        if row.ours:
            found["inference_experiment"] = row.ours.name
            found["inference_model_id"] = row.ours.result.meta_info.model_id
            found["inference_hardware"] = tables.machine(Conditions.of(row.ours.result))
        yield found


def _named(row: Joined) -> str:
    theirs = row.theirs
    return f"{theirs.name} ({share(theirs.test_accuracy)} right, {percent(row.overhead)} time)"


def _cells(row: Joined) -> dict[str, Cell]:
    theirs, ours = row.theirs, row.ours
    link = tables.anchor(ours) if ours else ""
    if row.is_best:
        trade_off = "best"
    elif ours:
        trade_off = ""
    else:
        trade_off = "not timed"
    cells = {
        "Experiment": Cell(theirs.name, link=link, search=theirs.name),
        "Trade-off": Cell(trade_off),
        "Accuracy": tables.cell(theirs.test_accuracy, share),
    }
    cells |= tables.overhead_cells(ours.result if ours else None, NEED_AN_ADAPTER)
    cells["Forgetting"] = tables.cell(theirs.forgetting, partial(number, decimals=3))
    memory = theirs.accelerator_memory_max
    gib = memory / 2**30 if memory else memory
    cells["Training GiB"] = tables.cell(gib, partial(number, decimals=1))
    return cells
