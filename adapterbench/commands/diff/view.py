"""A diff for people: the answer first, then the figures, then what else differs."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby

from adapterbench.commands.diff.analysis import NOT_JUDGED, ArmChange, Diff, ExperimentDiff
from adapterbench.commands.diff.regressions import COUNTS
from adapterbench.errors import show
from adapterbench.stats.change import Change
from adapterbench.storage.comparability import Mismatch
from adapterbench.views.document import Block, Grid, Heading, Items, Paragraph
from adapterbench.views.text import (
    MISSING,
    change_text,
    counted,
    gate_verdict,
    interval,
    milliseconds,
    number,
    percent,
    rough,
    share,
    some,
)

_FIGURES: dict[str, tuple[str, Callable[[float | None], str]]] = {
    "peak_ram_memory_mb": ("Peak RAM MiB", number),
    "peak_accelerator_memory_mb": ("Peak GPU MiB", number),
    "adapter_size_mb": ("Adapter MiB", partial(number, decimals=2)),
    "answer_loss": ("Answer loss", partial(number, decimals=3)),
    "exact_match": ("Exact match", share),
    "score": ("Score", share),
    "forgetting": ("Forgetting", partial(number, decimals=3)),
    "perplexity": ("Perplexity", partial(number, decimals=2)),
    "kl_divergence": (
        "KL to base",
        lambda value: rough(None if value is None else round(value, 6)),
    ),
    "top1_agreement": ("Top-1 agreement", share),
    "cosine_similarity": ("Cosine to base", partial(number, decimals=4)),
    "measured_joules": ("Joules", rough),
    "estimated_joules": ("Joules, estimated", rough),
}
_TIMES = ("base_total_time", "total_time")
_BASE_MOVED_FACTOR = 1.15
# All figures of more experiments than this would bury the answer.
_MOST_IN_FULL = 10
# The statuses of an experiment that has two different, successful results.
_IN_BOTH = ("compared", "not comparable", "too noisy")


def describe_diff(diff: Diff, detailed: bool) -> Iterator[Block]:
    def having(*statuses: str) -> list[ExperimentDiff]:
        return [change for change in diff.experiments if change.status in statuses]

    both = sorted(having(*_IN_BOTH), key=lambda change: not change.regression)
    is_brief = len(both) > _MOST_IN_FULL and not detailed

    def is_in_full(change: ExperimentDiff) -> bool:
        return change.regression or not is_brief

    yield Heading(f"From {diff.old} to {diff.new}")
    yield Paragraph(_answer(diff), "bold" if diff.passed else "error")
    if lines := _differences(both, "unlike"):
        yield Heading("Not comparable, because of", 4)
        yield Items(lines)
    reasons = [
        f"{change.name}, {name}: {reason}"
        for change in diff.experiments
        for name, arm in change.arms.items()
        for reason in arm.reasons
    ]
    if reasons:
        yield Heading("Worse in other ways than time", 4)
        yield Items(reasons)
    if diff.could_not_tell and not diff.skipped:
        yield Heading("Could not tell", 4)
        yield Items(diff.could_not_tell)
    if timed := [each for each in both if is_in_full(each) or each.status != "not comparable"]:
        headings = ["Old", "New", "Change", "Interval", "Verdict", "Base ms", "Model ms"]
        yield _by_arm(timed, headings, _overheads)
        yield from _how_to_read(diff, timed)
    if counted_only := list(filter(is_in_full, _by_counts_alone(diff))):
        yield Heading("Work added to a step, in percent of the base's", 4)
        yield Grid.of(_counts(counted_only), left=3)
    if commands := [c.compare_command for c in timed if c.compare_command]:
        yield Heading("To settle it, time both adapters in one lockstep", 4)
        yield Items(commands, may_wrap=False)
        if any("_FOLDER" in command for command in commands):
            yield Paragraph("Where it says FOLDER, name a folder that holds that adapter.")
    if failed := having("failed"):
        yield Heading("Failed", 4)
        yield Items(
            [f"{change.name}: {change.error or 'no cause recorded'}" for change in failed],
            may_wrap=False,
        )
    for title, changes in (("Added", having("added")), ("No longer failing", having("mended"))):
        if changes:
            yield Heading(title, 4)
            yield _by_arm(changes, ["Overhead (95% interval)"], _new_overhead)
    if measured := [*filter(is_in_full, both), *having("added", "mended")]:
        yield Heading("Memory, size and quality", 4)
        yield _by_arm(measured, (heading for heading, _ in _FIGURES.values()), _figures)
    if is_brief:
        yield Paragraph("-v adds all figures of the experiments that show no regression.")
    if lines := _differences(both, "differs"):
        yield Heading("What else differs", 4)
        yield Items(lines)
    if stale := having("stale"):
        yield Heading("Not measured as the folder now is. Run these, without --set", 4)
        yield Items([", ".join(change.name for change in stale)])
    if removed := having("removed"):
        yield Heading("Removed", 4)
        yield Items([", ".join(change.name for change in removed)])
    if diff.skipped:
        yield Heading("Cannot be read. Mend or remove these", 4)
        yield Items(diff.skipped, may_wrap=False)


def _answer(diff: Diff) -> str:
    """Returns the opening lines: whether anything regressed, and what was compared."""
    counts = Counter(change.status for change in diff.experiments)
    tally = ", ".join(f"{count:,} {status}" for status, count in counts.most_common())
    return f"{_finding(diff)} Experiments: {tally or 'none'}."


def _finding(diff: Diff) -> str:
    regressions = counted(diff.regressions, "regression")
    if diff.skipped:
        files = some([message.partition(": ")[0] for message in diff.skipped])
        return f"No all-clear: {files} cannot be read. The other results show {regressions}."
    if diff.regressions:
        return f"The new results show {regressions}."
    if diff.could_not_tell:
        return "No all-clear: not everything could be judged."
    if not diff.comparisons and _by_counts_alone(diff):
        return "No regression was found in the counts of work. The times cannot be compared."
    if {change.status for change in diff.experiments} == {"unchanged"}:
        return "Both sides hold the same results of plain runs, so there is nothing to judge."
    if not diff.comparisons:
        return "There is nothing to judge, since no old result has a comparable new one."
    if any(change.status in NOT_JUDGED for change in diff.experiments):
        return "No regression was found in what could be compared."
    return "No regression was found."


def _by_counts_alone(diff: Diff) -> list[ExperimentDiff]:
    """Returns the experiments whose times were not compared, but whose counts of work were."""
    untimed = (change for change in diff.experiments if change.status != "compared")
    return [change for change in untimed if any(arm.counts for arm in change.arms.values())]


def _counts(changes: Sequence[ExperimentDiff]) -> Iterator[dict[str, str]]:
    for change in changes:
        for name, arm in change.arms.items():
            for phase, counts in groupby(arm.counts, lambda count: count.phase):
                row = {"Experiment": change.name, "Model": name, "Phase": phase}
                for count in counts:
                    old, new = percent(count.old_pct), percent(count.new_pct)
                    heading = COUNTS[count.count]
                    row[heading[0].upper() + heading[1:]] = new if old == new else f"{old} to {new}"
                yield row


def _by_arm(
    changes: Sequence[ExperimentDiff],
    headings: Iterable[str],
    cells: Callable[[ExperimentDiff, ArmChange], list[str]],
) -> Grid:
    """Returns a table with a row for each arm. Only an experiment's first row names it."""
    rows = [
        [change.name if index == 0 else "", name, *cells(change, arm)]
        for change in changes
        for index, (name, arm) in enumerate(change.arms.items())
    ]
    return Grid(["Experiment", "Model", *headings], rows, left=2)


def _overheads(change: ExperimentDiff, arm: ArmChange) -> list[str]:
    points = MISSING if arm.change_points is None else f"{arm.change_points:+z.1f}"
    old, new = percent(arm.old_pct), percent(arm.new_pct)
    times = (
        " to ".join(map(milliseconds, arm.figures[k])) if k in arm.figures else MISSING
        for k in _TIMES
    )
    return [old, new, points, interval(arm.change_ci_points), _verdict(change, arm), *times]


def _verdict(change: ExperimentDiff, arm: ArmChange) -> str:
    if verdict := gate_verdict(arm):
        return verdict
    if arm.old_pct is None or arm.new_pct is None:
        return "new model" if arm.old_pct is None else "model gone"
    if change.status != "compared":
        return change.status
    return arm.verdict or "too noisy"


def _how_to_read(diff: Diff, changes: Sequence[ExperimentDiff]) -> Iterator[Block]:
    if diff.comparisons:
        widened = (
            f", widened for the {diff.comparisons} comparisons" if diff.comparisons > 1 else ""
        )
        yield Paragraph(
            "Old and New are overheads, and Change is their difference in percentage points. "
            f"Intervals are 95%{widened}. A regression is a Change above {diff.threshold:+g} "
            "whose whole interval is above zero."
        )
    if moved := [change.name for change in changes if _base_moved(change)]:
        yield Paragraph(
            f"The base's own time changed by over {_BASE_MOVED_FACTOR - 1:.0%} in {some(moved)}. "
            "An overhead falls when the base slows, so look at the times, and at what else differs."
        )
    if any(change.status == "too noisy" for change in changes):
        yield Paragraph(
            "A result with no interval is too noisy to judge: timing the base and then the "
            "adapter can move an overhead by tens of points. Measure it again with adapterbench."
        )


def _base_moved(change: ExperimentDiff) -> bool:
    """Checks whether the base's own time rose or fell by more than `_BASE_MOVED_FACTOR`."""
    if change.status != "compared":
        return False
    times = (arm.figures.get("base_total_time", (None, None)) for arm in change.arms.values())
    ratios = (new / old for old, new in times if old and new)
    return any(max(ratio, 1 / ratio) > _BASE_MOVED_FACTOR for ratio in ratios)


def _new_overhead(change: ExperimentDiff, arm: ArmChange) -> list[str]:
    return [MISSING if arm.new_pct is None else change_text(Change(arm.new_pct, arm.new_ci_pct))]


def _figures(change: ExperimentDiff, arm: ArmChange) -> list[str]:
    cells = []
    for key, (_, write) in _FIGURES.items():
        old, new = map(write, arm.figures.get(key, (None, None)))
        cells.append(new if old == new or arm.old_pct is None else f"{old} to {new}")
    return cells


def _differences(changes: Sequence[ExperimentDiff], key: str) -> list[str]:
    """Returns a line for each difference in the field `key`, with the experiments that have it.

    So a new package or machine is mentioned once, and not for each experiment.
    """
    owners: dict[str, list[str]] = {}
    for change in changes:
        for difference in getattr(change, key):
            owners.setdefault(_sentence(difference), []).append(change.name)
    return [f"{sentence}{_whose(names, len(changes))}" for sentence, names in owners.items()]


def _sentence(difference: Mismatch) -> str:
    if difference.kind == "prompts":
        return "prompts: they are not the same"
    old = show(difference.old, limit=60)
    new = show(difference.new, limit=60)
    return f"{difference.kind}: {difference.key} {old} to {new}"


def _whose(names: Sequence[str], total: int) -> str:
    """Returns a suffix that says which of the `total` experiments have a difference."""
    if len(names) == total:
        return " (all)" if total > 1 else ""
    return f" ({some(names)})"
