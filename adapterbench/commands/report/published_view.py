"""PEFT's published accuracies beside our overheads, as words, a table and rows of CSV."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from adapterbench.analysis.headline import overheads
from adapterbench.commands.report import tables
from adapterbench.commands.report.leaderboards import Group
from adapterbench.commands.report.overview import too_close_to_rank
from adapterbench.commands.report.published import Joined
from adapterbench.experiment.arms import ADAPTER, NEED_AN_ADAPTER
from adapterbench.storage.comparability import Conditions
from adapterbench.views.document import Cell, Grid
from adapterbench.views.text import counted, number, percent, share, some

HEADING = "Accuracy against the cost of inference"
ABOUT = (
    "PEFT trained each adapter once on the task of this folder, and published three figures. "
    "Accuracy is the share of its test questions that the adapter got right. Forgetting is the "
    "rise in loss on general text. Training GiB is the peak of GPU memory while it trained. The "
    "overheads are ours. Experiments that differ only in their training were timed once, under "
    "the name in Timed as. A best trade-off has no rival that is both as accurate and as fast. "
    "That goes by the figures alone, so one whose interval reaches a best one's may be as good."
)


def finding(rows: Sequence[Joined]) -> str:
    if not (best := [row for row in rows if row.is_best]):
        return "None of PEFT's results has a figure of ours yet."
    measured = sum(row.ours is not None for row in rows)
    text = f"Of {measured} experiments with both figures, {_named(best[0])} is the most accurate."
    text += f" {_the_fastest(best[-1], rows)}"
    if untimed := [row.theirs for row in rows if row.ours is None]:
        text += f" {len(untimed)} of PEFT's {len(rows)} were not timed"
        better = [
            each.name for each in untimed if each.test_accuracy > best[0].theirs.test_accuracy
        ]
        text += f", and of those {some(better)} scored higher." if better else "."
    return " ".join(filter(None, [text, caveat(rows)]))


def _the_fastest(least: Joined, rows: Sequence[Joined]) -> str:
    """Returns a sentence on the row of the least overhead, and on those that may be as fast."""
    assert least.change
    # A twin of it has the very same figure, and is no rival.
    others = [row.change for row in rows if row.change and row.ours is not least.ours]
    if close := too_close_to_rank(least.change, others):
        rivals = counted(len(close), "other")
        return f"The fastest are {least.theirs.name} and {rivals}, which are too close to rank."
    return f"{_named(least)} is the fastest."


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
            return f"Our overheads are {'. They are '.join(unlike)}." if unlike else None
    return None


def table(rows: Sequence[Joined], group: Group) -> Grid:
    return Grid.of((_cells(row, group) for row in rows), left=2)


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


def _cells(row: Joined, group: Group) -> dict[str, Cell]:
    theirs, ours = row.theirs, row.ours
    name = Cell(theirs.name, search=theirs.name)
    timed_as = Cell("")
    if ours and ours.name == theirs.name:
        name = tables.name_cell(ours)
    elif ours:
        timed_as = Cell(ours.name, link=tables.anchor(ours))
    if row.is_best:
        trade_off = "best"
    elif ours:
        trade_off = ""
    else:
        trade_off = "not timed"
    cells = {
        "Experiment": name,
        "Trade-off": Cell(trade_off),
        "Accuracy": tables.cell(theirs.test_accuracy, share),
    }
    cells |= tables.overhead_cells(None, NEED_AN_ADAPTER)
    if ours:
        cells |= tables.ranked_cells(ours, group, NEED_AN_ADAPTER)
    cells["Forgetting"] = tables.cell(theirs.forgetting, partial(number, decimals=3))
    memory = theirs.accelerator_memory_max
    gib = memory / 2**30 if memory else memory
    cells["Training GiB"] = tables.cell(gib, partial(number, decimals=1))
    cells["Timed as"] = timed_as
    return cells
