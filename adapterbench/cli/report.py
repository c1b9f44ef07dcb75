"""`run.py report [PATH...] --output FILE`"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from adapterbench.cli import options
from adapterbench.studies import view_of


def command(
    paths: Annotated[
        list[str] | None,
        typer.Argument(metavar="[PATH...]", help="Result files or folders. Default: results/."),
    ] = None,
    output: Annotated[
        Path,
        typer.Option("--output", "-o", metavar="FILE", help="A .html, .md, .csv or .svg file."),
    ] = Path("report.html"),
    as_json: options.AsJson = False,
    verbose: options.Verbose = False,
) -> None:
    """Write a leaderboard with charts, as one page that works offline."""
    from adapterbench.comparison.leaderboards import gather
    from adapterbench.experiment.jsonfile import label
    from adapterbench.experiment.paths import TRACKED, result_folder
    from adapterbench.experiment.suite import current_suite
    from adapterbench.schema.encode import encode
    from adapterbench.views.report import require_format, write_report
    from adapterbench.views.report.published import caveat
    from adapterbench.views.text import counted, say

    require_format(output)
    leaderboards = gather(paths or [label(result_folder(current_suite(), TRACKED))])
    for message in leaderboards.skipped:
        say(f"Skipped: {message}", stderr=True)
    if warning := caveat(leaderboards.published):
        say(f"Warning: {warning}", stderr=True)
    write_report(leaderboards, output, view_of)
    count = len(leaderboards.entries)
    if as_json:
        sys.stdout.write(
            encode({"path": str(output), "results": count, "skipped": leaderboards.skipped})
        )
    else:
        say(f"Wrote {output} from {counted(count, 'result')}.")
