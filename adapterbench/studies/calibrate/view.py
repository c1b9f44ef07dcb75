"""A calibration on one screen."""

from rich.console import Console
from rich.text import Text

from adapterbench.studies.calibrate.analysis import Calibration
from adapterbench.views.text import interval, percent, printable, table


def show_calibration(screen: Console, calibration: Calibration) -> None:
    def say(sentence: str, style: str = "") -> None:
        screen.print(Text(printable(sentence), style), soft_wrap=True)

    if calibration.error:
        say(calibration.error, "bold red")
        return
    where = calibration.hardware.accelerator_type
    say(f"Calibration on {calibration.model_id} ({where}), {calibration.generations} generations")
    grid = table("Cost", "Planted", "Recovered", "95% interval", "Check")
    for check in calibration.checks:
        fault = "missed" if check.planted_pct else "false cost"
        grid.add_row(
            check.name,
            percent(check.planted_pct),
            percent(check.overhead_pct),
            interval(check.overhead_ci_pct),
            "-" if check.overhead_ci_pct is None else "ok" if check.passed else fault,
        )
    screen.print("", grid, "")
    if not calibration.passed:
        say("Failed: a recovered cost is further from the planted one than chance allows.", "bold")
    elif smallest := calibration.smallest_detectable_pct:
        say(f"Passed. These settings detect an overhead of {smallest:.1f}% in 4 runs of 5.", "bold")
    for advice in calibration.advice:
        say(advice)
