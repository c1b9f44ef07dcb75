"""`diff [OLD [NEW]]`, and the `compare` command that it suggests where it cannot decide."""

import math
import os
import shlex
import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from adapterbench.answers.gates import Limits
from adapterbench.commands import options
from adapterbench.commands.diff.analysis import diff
from adapterbench.commands.diff.view import describe_diff
from adapterbench.commands.options import MaxForgetting, MinExactMatch, MinScore
from adapterbench.errors import InputError, program
from adapterbench.experiment.sources import FILE_SETTINGS
from adapterbench.experiment.suite import absolute, current_suite
from adapterbench.experiment.sweep import plain
from adapterbench.files import label
from adapterbench.jsonfile import encode
from adapterbench.settings.layers import default_settings
from adapterbench.storage.comparability import NOT_THE_WORK, Conditions, settings_of
from adapterbench.storage.result_sets import Entry, from_anywhere, local_results, on_main
from adapterbench.storage.staleness import Folders
from adapterbench.views.markdown import markdown
from adapterbench.views.terminal import print_blocks
from adapterbench.views.text import console


def command(
    old: Annotated[
        str | None,
        typer.Argument(
            metavar="[OLD]", help="A file, a folder, a git ref or REF:PATH. Default: main."
        ),
    ] = None,
    new: Annotated[
        str | None,
        typer.Argument(metavar="[NEW]", help="Like OLD. Default: the newest local results."),
    ] = None,
    threshold: Annotated[
        float,
        typer.Option(metavar="POINTS", help="The rise in overhead that counts as a regression."),
    ] = 1.0,
    strict: Annotated[
        bool, typer.Option("--strict", help="Also exit 1 if anything could not be compared.")
    ] = False,
    min_exact_match: MinExactMatch = None,
    min_score: MinScore = None,
    max_forgetting: MaxForgetting = None,
    as_markdown: options.AsMarkdown = False,
    as_json: options.AsJson = False,
    verbose: options.Verbose = False,
) -> None:
    """Compare two sets of results.

    Results are matched by experiment. Only plain runs count, and of local ones only the newest of a
    folder as it now is. Times are compared only for the same work on the same hardware. From
    another machine, the counts of operators, FLOPs and bytes are compared instead.

    Exits 1 if an overhead rose past the threshold by more than chance allows over the whole suite,
    or if those counts rose. It also does so if something that ran now fails, if the answers got
    worse or cannot be judged, if a merge now changes the output, or if peak memory rose by over a
    quarter. For the same weights, the outputs may move by 0.2%, or by 5% outside float32. Exits 2
    if a file is damaged.

    --json prints old, new, threshold, passed, could_not_tell, regressions, comparisons, skipped and
    experiments. An experiment has name, status, regression, error, old_file, new_file,
    compare_command, unlike, differs and arms. An entry of unlike or differs has kind, key, old and
    new. An arm has old_pct, old_ci_pct, new_pct, new_ci_pct, change_points, change_ci_points,
    verdict, regression, reasons, could_not_tell, figures as pairs of old and new, and counts with
    phase, count, old_pct and new_pct.
    """
    if not 0 <= threshold < math.inf:
        raise InputError(f"--threshold {threshold:g}: give points of overhead, 0 or more.")
    options.require_one_format(as_json, as_markdown)

    root = current_suite()
    limits = Limits(min_exact_match, min_score, max_forgetting)
    before = on_main(root) if old is None else from_anywhere(old, root)
    after = local_results(root) if new is None else from_anywhere(new, root)
    folders = Folders(root)
    settle = partial(compare_command, folders)
    found = diff(
        before,
        after,
        threshold,
        folders=folders if new is None else None,
        only_newer=old is None,
        settle=settle,
        limits=limits,
        strict=strict,
    )
    if as_json:
        sys.stdout.write(encode(found.model_dump(mode="json")))
    elif as_markdown:
        sys.stdout.write(markdown(describe_diff(found, detailed=verbose)))
    else:
        print_blocks(console(), describe_diff(found, detailed=verbose))
    if found.skipped:
        raise typer.Exit(options.BAD_INPUT)
    raise typer.Exit(options.SUCCESS if found.passed else options.FAILED)


def compare_command(known: Folders, old: Entry, new: Entry) -> str:
    """Returns the command line that compares the adapters of two results.

    An adapter that neither git nor a folder holds gets a placeholder for the user to fill in.
    """
    old_folder = known.of(old.result)
    new_folder = known.of(new.result)
    same_folder = old_folder == new_folder
    before, after = old.result.run_info, new.result.run_info
    # If one state of one folder gave two adapters, only --set or --sweep can have made them differ.
    differ_by_options = (
        same_folder and before.git == after.git and before.peft_config != after.peft_config
    )
    words = ["compare"]
    sides = [(old, old_folder, "OLD_FOLDER"), (new, new_folder, "NEW_FOLDER")]
    for side, folder, placeholder in sides:
        run = side.result.run_info
        # A run with uncommitted changes is best matched by the commit that stores its result.
        commit = side.commit if run.git.dirty else (run.git.commit or side.commit)
        if folder is None or (differ_by_options and run.overridden):
            words.append(placeholder)
        elif side.commit or (side is old and same_folder):
            words.append(f"{commit[:12]}:{label(folder)}" if commit else placeholder)
        else:
            words.append(label(folder))
    for key, value in _settings_to_align(old, new).items():
        if key in FILE_SETTINGS and new_folder:
            value = _relative_to_cwd(value, new_folder)
        words += ["--set", f"{key}={plain(value)}"]
    return f"{program()} {shlex.join(words)}"


def _settings_to_align(old: Entry, new: Entry) -> dict[str, Any]:
    """Returns the settings that `compare` needs as --set to do the same work as the new result."""
    before, after = settings_of(old.result), settings_of(new.result)
    overridden = old.result.run_info.overridden or new.result.run_info.overridden
    other_prompts = Conditions.of(old.result).prompts != Conditions.of(new.result).prompts
    defaults = default_settings()
    aligned = {}
    for key, value in after.items():
        if key not in defaults or key in NOT_THE_WORK:
            continue
        may_be_missing = overridden or (other_prompts and key in FILE_SETTINGS)
        if value != before.get(key) or (value != defaults[key] and may_be_missing):
            aligned[key] = value
    return aligned


def _relative_to_cwd(value: Any, folder: Path) -> Any:
    """Rewrites the paths in a setting for --set, where they no longer start at the folder."""
    if isinstance(value, dict):
        return value | {"name": _relative_to_cwd(value.get("name"), folder)}
    if isinstance(value, list):
        return [_relative_to_cwd(item, folder) for item in value]
    inside = isinstance(value, str) and os.path.exists(folder / value)
    return label(absolute(folder / value)) if inside else value
