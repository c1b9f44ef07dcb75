"""`run.py diff [OLD [NEW]]`"""

import math
import sys
from functools import partial
from typing import Annotated

import typer

from adapterbench.cli import options
from adapterbench.errors import InputError
from adapterbench.studies.flags import MaxForgetting, MinExactMatch


def command(
    old: Annotated[
        str | None,
        typer.Argument(
            metavar="[OLD]", help="A file, a folder, a git ref or REF:PATH. Default: main."
        ),
    ] = None,
    new: Annotated[
        str | None,
        typer.Argument(metavar="[NEW]", help="The same. Default: the newest local results."),
    ] = None,
    threshold: Annotated[
        float,
        typer.Option(metavar="POINTS", help="The rise in overhead that counts as a regression."),
    ] = 1.0,
    strict: Annotated[
        bool, typer.Option("--strict", help="Also exit 1 if anything could not be compared.")
    ] = False,
    min_exact_match: MinExactMatch = None,
    max_forgetting: MaxForgetting = None,
    as_markdown: options.AsMarkdown = False,
    as_json: options.AsJson = False,
    verbose: options.Verbose = False,
) -> None:
    """Compare two sets of results.

    Exits 1 if an overhead rose past the threshold by more than chance allows over the whole suite,
    or if an experiment, a merge, its answers or its memory got worse. Exits 2 if a file is damaged.
    """
    if not 0 <= threshold < math.inf:
        raise InputError(f"--threshold {threshold:g}: give points of overhead, 0 or more.")
    options.require_one_format(as_json, as_markdown)

    from adapterbench.comparison import result_sets as result_sets
    from adapterbench.comparison.compare_command import compare_command
    from adapterbench.comparison.diff import diff
    from adapterbench.comparison.gates import Limits
    from adapterbench.comparison.staleness import Folders
    from adapterbench.experiment.suite import current_suite
    from adapterbench.schema.encode import encode
    from adapterbench.views.diff import describe_diff
    from adapterbench.views.markdown import markdown
    from adapterbench.views.terminal import show
    from adapterbench.views.text import console, say

    root = current_suite()
    limits = Limits(min_exact_match, max_forgetting)
    before = result_sets.on_main(root) if old is None else result_sets.from_anywhere(old, root)
    after = result_sets.local(root) if new is None else result_sets.from_anywhere(new, root)
    folders = Folders(root)
    settle = partial(compare_command, options.program(), folders)
    found = diff(
        before,
        after,
        threshold,
        folders=folders if new is None else None,
        only_newer=old is None,
        settle=settle,
        limits=limits,
    )
    if as_json:
        sys.stdout.write(encode(found.model_dump(mode="json")))
    elif as_markdown:
        sys.stdout.write(markdown(describe_diff(found)))
    else:
        show(console(), describe_diff(found))
    if found.skipped:
        raise typer.Exit(options.BAD_INPUT)
    incomplete = strict and not found.is_complete
    if incomplete:
        say("--strict: something could not be compared, or nothing was.", stderr=True)
    raise typer.Exit(options.FAILED if found.regressions or incomplete else options.SUCCESS)
