"""What `calibrate` found."""

from adapterbench.schema.calibration import Recovery
from adapterbench.schema.result import Result
from adapterbench.views.document import Block, Grid, Paragraph
from adapterbench.views.text import MISSING, interval, percent


def conclusion(result: Result) -> str | None:
    if not ((found := result.calibration) and found.smallest_detectable_pct) or found.error:
        return None
    if not found.passed:
        return "Failed: a recovered cost is further from the planted one than chance allows."
    smallest = found.smallest_detectable_pct
    return f"Passed. These settings detect an overhead of {smallest:.1f}% in 4 runs of 5."


def describe(result: Result) -> list[Block]:
    if (found := result.calibration) is None or found.error:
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
    outcome = "ok" if check.passed else "missed" if check.planted_pct else "false cost"
    figures = (
        percent(check.planted_pct),
        percent(check.overhead_pct),
        interval(check.overhead_ci_pct),
    )
    return [check.name, *figures, outcome if check.overhead_ci_pct else MISSING]
