"""What `versions` found, for the terminal, a pull request and the page."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from adapterbench.schema.result import Result
from adapterbench.schema.versions import ExperimentChange, PeftVersion, VersionChange, Versions
from adapterbench.stats.change import SAME_WITHIN_PCT
from adapterbench.views.document import Block, Figure, Grid, Heading, Items, Paragraph
from adapterbench.views.grids import spoken
from adapterbench.views.text import (
    MISSING,
    change_text,
    counted,
    gate_verdict,
    milliseconds,
    percent,
    some,
)

_OUTPUTS = {True: "equal", False: "CHANGED", None: MISSING}


def describe(result: Result) -> list[Block]:
    return list(_blocks(result.versions)) if result.versions else []


def conclusion(result: Result) -> str | None:
    found = result.versions
    if not found or result.run_info.status == "failed":
        return None
    between = f"from {_short_name(found.old)} to {_short_name(found.new)}"
    timed = [change for change in found.experiments if change.change_pct is not None]
    if worse := [change.name for change in found.experiments if change.regression]:
        sentences = [f"{counted(len(worse), 'experiment')} regressed {between}: {some(worse)}."]
    elif timed and found.could_not_tell:
        sentences = [
            f"No all-clear {between}: not everything could be judged.",
            "What was judged shows no regression.",
        ]
    elif timed:
        sentences = [f"No regression was found {between} in {counted(len(timed), 'experiment')}."]
    elif found.unaffected and not found.experiments:
        sentences = [f"No experiment runs a file that changed {between}."]
    else:
        sentences = [f"Nothing was compared {between}."]
    if faster := [change.name for change in timed if change.verdict == "faster"]:
        sentences.append(f"The new PEFT is faster in {some(faster)}.")
    unsure = [c.name for c in timed if not c.regression and _may_be_slower(c, found.threshold)]
    if unsure:
        least = max(found.threshold, SAME_WITHIN_PCT)
        sentences.append(
            f"The times are too noisy to rule out a rise of {least:g}% in {some(unsure)}. "
            "Raise time_budget_s."
        )
    failed = [change.name for change in found.experiments if change.error]
    if missing := failed + found.not_run:
        sentences.append(f"There is no answer for {some(missing)}.")
    return " ".join(sentences)


def in_a_line(change: ExperimentChange) -> str:
    """Returns what became of one experiment, in a line."""
    if change.error:
        return f"failed: {change.error}"
    if change.skipped:
        return f"skipped: {change.skipped}"
    if change.regression:
        return f"REGRESSION: {'; '.join(change.reasons)}"
    return f"{change_text(change.change)}, {change.verdict}"


def figures_of_change(change: ExperimentChange) -> dict[str, str]:
    """Returns the table cells for time, output and memory, by their headings."""
    peak_text = MISSING
    if peak := change.peak_memory:
        old = f"{peak.old_mb:,.1f}"
        new = f"{peak.new_mb:,.1f}"
        peak_text = old if old == new else f"{old} to {new}"
    output_heading = "Output" if change.gradients_equal is None else "Gradients"
    return {
        "Change in time": change_text(change.change),
        output_heading: _OUTPUTS[change.outputs_equal],
        "Peak MiB": peak_text,
    }


def _may_be_slower(change: ExperimentChange, threshold: float) -> bool:
    return change.change_ci_pct is None or change.change_ci_pct[1] > max(threshold, SAME_WITHIN_PCT)


def _blocks(found: Versions) -> Iterator[Block]:
    yield Paragraph(f"Old: PEFT {_named(found.old)}. New: PEFT {_named(found.new)}.")
    changes = sorted(found.experiments, key=lambda change: not change.regression)
    if measured := [change for change in changes if change.peak_memory or change.regression]:
        yield Grid.of(map(_row, measured), left=2)
        widened = (
            f", widened for the {found.comparisons} experiments" if found.comparisons > 1 else ""
        )
        yield Paragraph(
            f"Intervals are 95%{widened}. Peak memory counts tensors only, and is given once "
            "where both copies need the same."
        )
        yield from _parts("Change by phase", measured, lambda c: c.phases, _phase_text)
        yield from _parts("Set-up, in ms", measured, lambda c: c.operations, _set_up_text)
    lists = {
        "Regressions": [f"{c.name}: {reason}" for c in changes for reason in c.reasons],
        "Could not tell": [f"{c.name}: {doubt}" for c in changes for doubt in c.could_not_tell],
        "Failed": [f"{c.name}: {c.error}" for c in changes if c.error],
        "Skipped": [f"{c.name}: {c.skipped}" for c in changes if c.skipped],
        "Not affected": [some(found.unaffected)] if found.unaffected else [],
        "Warnings": [f"{c.name}: {text}" for c in changes for text in c.warnings],
    }
    for heading, items in lists.items():
        if items:
            yield Heading(heading, 4)
            yield Items(items, may_wrap=heading == "Warnings")


def _row(change: ExperimentChange) -> dict[str, str]:
    verdict = gate_verdict(change) or change.verdict or MISSING
    return {"Experiment": change.name, "Verdict": verdict} | figures_of_change(change)


def _parts(
    heading: str,
    changes: Sequence[ExperimentChange],
    parts_of: Callable[[ExperimentChange], Mapping[str, VersionChange]],
    text: Callable[[VersionChange], str],
) -> Iterator[Block]:
    """Yields a heading and a table with a column for each part, such as a phase, if any has one."""
    rows = [
        {"Experiment": change.name} | {spoken(name): text(part) for name, part in parts.items()}
        for change in changes
        if (parts := parts_of(change))
    ]
    if rows:
        yield Heading(heading, 4, is_detail=True)
        yield Grid.of(rows)


def _phase_text(phase: VersionChange) -> str:
    return change_text(phase.change)


def _set_up_text(change: VersionChange) -> str:
    clear = f" ({percent(change.change_pct)})" if change.verdict in ("slower", "faster") else ""
    return f"{milliseconds(change.old_time)} to {milliseconds(change.new_time)}{clear}"


def _short_name(peft: PeftVersion) -> str:
    return "the edited checkout" if peft.dirty else peft.ref or peft.name


def _named(peft: PeftVersion) -> str:
    commit = f" at {peft.commit[:9]}" if peft.commit else ""
    if peft.ref:
        commit += f" ({peft.ref})"
    edits = " with edits" if peft.dirty else ""
    return f"{peft.version or 'of unknown version'}{commit}{edits}"


def charts(result: Result) -> Iterator[Figure]:
    from adapterbench.views.charts import bar_chart, interval_row

    experiments = result.versions.experiments if result.versions else []
    rows = [interval_row(each.name, "change", each.change) for each in experiments if each.change]
    if rows:
        chart = bar_chart(sorted(rows, key=lambda row: -row["y"]), "Change in time, %")
        yield "Change in time", "The new PEFT against the old, with intervals.", chart
