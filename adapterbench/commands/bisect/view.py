"""What `bisect` found."""

from adapterbench.commands.versions.view import figures_of_change
from adapterbench.schema.result import Result
from adapterbench.schema.versions import Aspect, Bisection, BisectStep
from adapterbench.views.document import Block, Grid, Heading, Items, Paragraph
from adapterbench.views.text import change_text, counted

_MOST_LISTED = 10


def describe(result: Result) -> list[Block]:
    found = result.bisection
    if not found or not found.steps:
        return []
    rows = (
        {"Commit": step.commit[:9], "Step": step.role, "Marked": step.outcome}
        | figures_of_change(step)
        for step in found.steps
    )
    good, bad = _ends(found)
    about = (
        f"Each commit is compared with --good, which is {good}. The first row is --bad, {bad}. "
        '"bad" marks a commit that has the change, even if that is a gain. The confirmation '
        "compares the answer with its parent."
    )
    blocks: list[Block] = [Grid.of(rows, left=3), Paragraph(f"{about} Intervals are 95%.")]
    if skipped := [step for step in found.steps if step.outcome == "skip"]:
        blocks += [Heading("Skipped", 4), Items([step_in_a_line(s, found.by) for s in skipped])]
    if not found.commit and len(found.steps) > 1 and len(found.range) <= _MOST_LISTED:
        lines = [f"{suspect.commit[:9]} {suspect.subject}" for suspect in found.range]
        blocks += [Heading("It is one of these", 4), Items(lines)]
    return blocks


def conclusion(result: Result) -> str | None:
    found = result.bisection
    if not found or result.run_info.status == "failed":
        return None
    if result.run_info.status != "success":
        return f"{_left(found)} Run the same command to go on."
    others = "".join(f" The ends also differ in {a}: use --by {a}." for a in found.also_differs)
    if not found.commit:
        return f"No commit can be named: {found.reason} {_left(found)}{others}"
    # The last step is the confirmation, and the first compared the ends.
    across = _change(found.steps[-1], found.by)
    whole = _change(found.steps[0], found.by)
    extent = across
    if found.by != "output":
        good, bad = _ends(found)
        extent = f"{across} against its parent, and {whole} from {good} to {bad}"
    return (
        f'Commit {found.commit[:9]}, "{found.subject}", changed the {found.by}: {extent}.{others}'
    )


def _ends(found: Bisection) -> tuple[str, str]:
    """Returns the names of --good and --bad, as the user gave them."""
    return found.good_ref or found.good[:9], found.bad_ref or found.bad[:9]


def step_in_a_line(step: BisectStep, by: Aspect | None) -> str:
    label = {"ends": "the ends", "confirmation": "against its parent"}.get(step.role, step.outcome)
    return f"{step.commit[:9]} ({label}): {step.skipped or step.error or _change(step, by)}"


def _change(step: BisectStep, by: Aspect | None) -> str:
    """Returns what a step found in the aspect `by`, as a phrase."""
    if step.new_failure and (by == "output" or step.outcome == "skip"):
        return f"it fails: {step.new_failure.rstrip('.')}"
    if by == "output":
        return "the output differs" if step.outputs_equal is False else "the output is equal"
    if by == "memory" and step.peak_memory:
        return f"{step.peak_memory.new_mb - step.peak_memory.old_mb:+,.1f} MiB"
    if step.outcome == "skip":
        return f"{change_text(step.change)}, too noisy to judge"
    return change_text(step.change)


def _left(found: Bisection) -> str:
    """Returns a sentence on the range of commits that is left, or "" if there is none."""
    if not found.range:
        return ""
    oldest = found.range[-1].commit[:9]
    newest = found.range[0].commit[:9]
    return f"The range is {counted(len(found.range), 'commit')}, {oldest} to {newest}."
