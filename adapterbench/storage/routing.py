"""Where a result goes, and how it gets there without costing an earlier one."""

import itertools
import os
import shutil
import tempfile
from datetime import UTC, datetime
from pathlib import Path

from adapterbench.files import write_atomically
from adapterbench.schema.run import RunInfo

TRACKED, TEMPORARY, CANCELLED = "results", "temporary_results", "cancelled_results"
RESULT_FOLDERS = (TRACKED, TEMPORARY, CANCELLED)


def file_stem(experiment: str, command: str) -> str:
    """A study stands beside the experiment's own result."""
    return experiment if command == "run" else f"{experiment}.{command}"


def is_official(branch: str | None, overridden: bool | None) -> bool:
    return branch == "main" and not overridden


def result_folder(status: str, official: bool) -> str:
    if status == "success" and official:
        return TRACKED
    if status == "cancelled" or (status == "failed" and official):
        return CANCELLED
    return TEMPORARY


def store(run: RunInfo, text: str, root: Path) -> Path:
    folder = result_folder(run.status, is_official(run.git.branch, run.overridden))
    stem = file_stem(Path(run.experiment_name or "result").name, run.command)
    path = root / folder / f"{stem}{'.running' * (run.status == 'running')}.json"
    # Git keeps the history of the tracked folder.
    if folder != TRACKED:
        keep_earlier(path)
    write_atomically(path, text)
    return path


def keep_earlier(path: Path) -> None:
    """Copies a file that is about to be replaced to a name with its timestamp."""
    if not path.is_file():
        return
    stamp = datetime.fromtimestamp(path.stat().st_mtime, UTC).strftime("%Y%m%dT%H%M%SZ")
    stamps = itertools.chain([stamp], (f"{stamp}-{n}" for n in itertools.count(2)))
    names = (path.with_name(f"{path.stem}.{each}.json") for each in stamps)
    kept = next(name for name in names if not os.path.lexists(name))
    try:
        os.link(path, kept)
    except OSError:
        shutil.copy2(path, kept)


def rescue(name: str, text: str, root: Path) -> Path | None:
    """Writes a result that its own folder refused to the first place that takes it."""
    for parent in (root / TEMPORARY, None, Path.cwd(), os.path.expanduser("~")):
        try:
            handle, path = tempfile.mkstemp(".json", f"{name[:150]}.rescued-", parent)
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
