"""Decides where a result goes, and writes it there without losing an earlier one."""

import errno
import itertools
import os
import shutil
import tempfile
from datetime import UTC, datetime
from pathlib import Path

from adapterbench.errors import InputError
from adapterbench.experiment.paths import (
    CANCELLED,
    TEMPORARY,
    TRACKED,
    is_method_comparison,
    result_folder,
)
from adapterbench.files import write_atomically
from adapterbench.schema.result import RunInfo
from adapterbench.storage.reading import AnotherToolsFile, parse, read_bytes


def file_stem(experiment: str, command: str) -> str:
    """Returns a result's file name without its suffix.

    A study's name includes its command, so that it stands beside the experiment's own result.
    """
    return experiment if command == "run" else f"{experiment}.{command}"


def is_official(
    branch: str | None, overridden: bool | None, root: Path, overrides_the_adapter: bool
) -> bool:
    """Returns whether a run belongs with the tracked results: on main, with nothing overridden.

    Every run inside PEFT's comparison of methods does, since it tracks no results of ours and its
    gated base often needs --set. But a changed adapter is not the one that PEFT trained.
    """
    if is_method_comparison(root):
        return not overrides_the_adapter
    return branch == "main" and not overridden


def _kind_of_folder(status: str, official: bool) -> str:
    if status == "success" and official:
        return TRACKED
    if status == "cancelled" or (status == "failed" and official):
        return CANCELLED
    return TEMPORARY


def destination(run: RunInfo, root: Path) -> Path:
    official = is_official(run.git.branch, run.overridden, root, run.overrides_the_adapter)
    kind = _kind_of_folder(run.status, official)
    stem = file_stem(Path(run.experiment_name or "result").name, run.command)
    suffix = ".running.json" if run.status == "running" else ".json"
    return result_folder(root, kind) / f"{stem}{suffix}"


def store(run: RunInfo, text: str, root: Path) -> Path:
    """Writes a result and returns its path. The file that it replaces is copied first."""
    path = destination(run, root)
    if path.parent != result_folder(root, TRACKED):
        keep_earlier(path)
    else:
        _require_ours(path)
        # Git has the earlier one only if it was committed.
        try:
            keep_earlier(path, result_folder(root, TEMPORARY))
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
    write_atomically(path, text)
    return path


def _require_ours(path: Path) -> None:
    """Raises `FileExistsError` if the file at `path` is another tool's."""
    try:
        parse(read_bytes(path), path, step_times=False)
    except AnotherToolsFile:
        raise FileExistsError(errno.EEXIST, "another tool's file is there", str(path)) from None
    except InputError:
        pass  # There is none, or a damaged one of ours, of which a copy is kept.


def keep_earlier(path: Path, folder: Path | None = None) -> None:
    """Copies a file that is about to be replaced to a name with its timestamp."""
    if not path.is_file():
        return
    stamp = datetime.fromtimestamp(path.stat().st_mtime, UTC).strftime("%Y%m%dT%H%M%SZ")
    stamps = itertools.chain([stamp], (f"{stamp}-{n}" for n in itertools.count(2)))
    folder = folder or path.parent
    folder.mkdir(exist_ok=True)
    names = (folder / f"{path.stem}.{each}.json" for each in stamps)
    kept = next(name for name in names if not os.path.lexists(name))
    try:
        shutil.copy2(path, kept, follow_symlinks=False)
    except OSError:
        # A full disk leaves a part of it, which would pass for a copy.
        kept.unlink(missing_ok=True)
        raise


def rescue(name: str, text: str, root: Path) -> Path | None:
    """Writes a result to the first place that takes it, after its own folder has refused it."""
    # None stands for the system's temporary folder.
    for parent in (result_folder(root, TEMPORARY), None, Path.cwd(), os.path.expanduser("~")):
        try:
            handle, path = tempfile.mkstemp(
                suffix=".json", prefix=f"{name[:150]}.rescued-", dir=parent
            )
            os.close(handle)
        except OSError:
            continue
        try:
            write_atomically(Path(path), text)
        except OSError:
            os.unlink(path)
        else:
            return Path(path)
    return None
