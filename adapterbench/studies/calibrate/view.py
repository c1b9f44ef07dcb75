"""What `calibrate` found."""

from adapterbench.schema.calibration import Recovery
from adapterbench.schema.result import Result
from adapterbench.views.document import Block, Grid, Paragraph
from adapterbench.views.text import MISSING, interval, percent


def conclusion(result: Result) -> str | None:
    found = result.calibration
    if not found or not found.smallest_detectable_pct or found.error:
        return None
    if not found.passed:
        return "Failed: a recovered cost is further from the planted one than chance allows."
    smallest = found.smallest_detectable_pct
    return f"Passed. These settings detect an overhead of {smallest:.1f}% in 4 runs of 5."


def describe(result: Result) -> list[Block]:
    found = result.calibration
    if found is None or found.error:
        return []
    headings = ["Cost", "Planted", "Recovered", "95% interval", "Check"]
    blocks: list[Block] = [Grid(headings, [_row(check) for check in found.checks])]
    blocks.append(Paragraph(found.advice[0]))
    if scatter := found.between_runs:
        blocks.append(
            Paragraph(
                f"{scatter.processes} fresh runs scatter by {scatter.points:.2f} points and "
                f"{scatter.share:.1%} of the overhead. Later runs on this machine allow for that."
            )
        )
    return blocks


def _row(check: Recovery) -> list[str]:
    if not check.overhead_ci_pct:
        outcome = MISSING
    elif check.passed:
        outcome = "ok"
    elif check.planted_pct:
        outcome = "missed"
    else:
        outcome = "false cost"
    return [
        check.name,
        percent(check.planted_pct),
        percent(check.overhead_pct),
        interval(check.overhead_ci_pct),
        outcome,
    ]
