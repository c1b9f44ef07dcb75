"""`report [PATH...] --output FILE` writes the format that the file's extension names."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from adapterbench.commands import options
from adapterbench.commands.report.formats import as_csv, as_markdown, as_page, leading_chart
from adapterbench.commands.report.leaderboards import gather
from adapterbench.commands.report.published_view import caveat
from adapterbench.errors import InputError
from adapterbench.experiment.paths import TRACKED, result_folder
from adapterbench.experiment.suite import current_suite
from adapterbench.files import label, write_atomically
from adapterbench.jsonfile import encode
from adapterbench.views.text import counted, say

_FORMATS = {
    ".html": as_page,
    ".htm": as_page,
    ".md": as_markdown,
    ".markdown": as_markdown,
    ".csv": as_csv,
    ".svg": leading_chart,
}


def command(
    paths: Annotated[
        list[str] | None,
        typer.Argument(metavar="[PATH...]", help="Result files or folders. Default: results/."),
    ] = None,
    output: Annotated[
        Path,
        typer.Option("--output", "-o", metavar="FILE", help="A .html, .md, .csv or .svg file."),
    ] = Path("report.html"),
    keep_text: options.KeepText = False,
    as_json: options.AsJson = False,
    verbose: options.Verbose = False,
) -> None:
    """Write a leaderboard with charts, as one page that works offline.

    A leaderboard holds the newest run of each experiment that did the same work on the same
    hardware. Models that run the same operators are shown as equal, unless their times clearly
    differ. The page also has sweeps, the other commands' results, and each experiment's last 30
    results in git.

    A .md file has the tables, and a .svg file the chart of the largest leaderboard. A .csv file has
    a row for each model as it was measured, and only rows of one group may be ranked together.

    --json prints the path, the number of results, and the files skipped.
    """

    render = _FORMATS.get(output.suffix.lower())
    if render is None:
        raise InputError(f"--output {output}: name a .html, .md, .csv or .svg file.")
    leaderboards = gather(paths or [label(result_folder(current_suite(), TRACKED))], keep_text)
    for message in leaderboards.skipped:
        say(f"Skipped: {message}", stderr=True)
    if warning := caveat(leaderboards.published):
        say(f"Warning: {warning}", stderr=True)
    text = render(leaderboards)
    try:
        write_atomically(output, text)
    except OSError as error:
        raise InputError(f"--output {output}: cannot be written: {error.strerror}.") from None
    count = len(leaderboards.entries)
    if as_json:
        sys.stdout.write(
            encode({"path": str(output), "results": count, "skipped": leaderboards.skipped})
        )
    else:
        say(f"Wrote {output} from {counted(count, 'result')}.")
