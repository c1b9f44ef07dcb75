"""Helpers for files: atomic writes, safe names, the cache folder, paths in messages, and hashes."""

import hashlib
import json
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from adapterbench.errors import InputError

MIB = 2**20
_LONGEST_NAME = 120
_IN_USE = ".in-use"
_OURS = ".scratch"


def write_atomically(path: Path, text: str) -> None:
    """Writes a file so that a reader sees the old one or the new one, whole.

    That holds whatever happens to this process.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{secrets.token_hex(6)}.tmp")
    try:
        with draft.open("x", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def scratch_folder(parent: Path, prefix: str) -> Iterator[Path]:
    """Yields a new, private folder that is removed afterwards.

    A killed process cannot remove its own, so this first removes those that no process still holds.
    """
    for old in abandoned_folders(parent, prefix):
        shutil.rmtree(old, ignore_errors=True)
    with (
        tempfile.TemporaryDirectory(prefix=prefix, dir=parent) as folder,
        FileLock(Path(folder, _IN_USE)),
    ):
        # Another process looks only for this mark, which is made once the lock is held.
        Path(folder, _OURS).touch()
        yield Path(folder)


def abandoned_folders(parent: Path, prefix: str) -> list[Path]:
    """Returns the scratch folders in `parent` whose process has ended."""
    found = []
    for mark in parent.glob(f"{prefix}*/{_OURS}"):
        with suppress(OSError), FileLock(mark.with_name(_IN_USE), timeout=0):
            found.append(mark.parent)
    return found


def require_writable_place(path: Path, given: str) -> None:
    """Checks that the nearest folder above a path can be written to. `given` starts the error."""
    above = next(folder for folder in path.parents if folder.exists())
    if not (above.is_dir() and os.access(above, os.W_OK)):
        raise InputError(f"{given}: {above} is no folder that can be written to.")


def safe_name(exact: str) -> str:
    """Returns a file name that is valid on any system.

    If characters are lost, or a system could ignore their case, a hash keeps names apart.
    """
    safe = re.sub(r"[^A-Za-z0-9_.=+-]+", "_", exact)[:_LONGEST_NAME]
    if safe != exact or exact != exact.lower():
        safe += "-" + hashlib.sha256(json.dumps(exact).encode()).hexdigest()[:6]
    return safe


def cache_folder() -> Path:
    return Path(os.environ.get("ADAPTERBENCH_CACHE") or "~/.cache/adapterbench").expanduser()


def label(path: Path) -> str:
    """Returns a path as the user would type it."""
    try:
        return str(path.absolute().relative_to(Path.cwd()))
    except (ValueError, OSError):
        return str(path)


def digest(value: Any) -> str:
    """Returns a short hash of any value that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
