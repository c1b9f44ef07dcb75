"""`run.py report [PATH...] --output FILE`"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from adapterbench.cli import options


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
    from adapterbench.experiment.jsonfile import label
    from adapterbench.experiment.suite import current_suite
    from adapterbench.results.board import gather
    from adapterbench.results.encode import encode
    from adapterbench.results.store import TRACKED
    from adapterbench.views.report import require_format, write_report
    from adapterbench.views.text import console, counted, printable

    require_format(output)
    board = gather(paths or [label(current_suite() / TRACKED)])
    for message in board.skipped:
        console(stderr=True).print(printable(f"Skipped: {message}"), soft_wrap=True)
    write_report(board, output)
    count = len(board.entries)
    if as_json:
        sys.stdout.write(encode({"path": str(output), "results": count, "skipped": board.skipped}))
    else:
        console().print(
            printable(f"Wrote {output} from {counted(count, 'result')}."), soft_wrap=True
        )
