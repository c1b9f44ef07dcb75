"""Helpers for files: atomic writes, safe names, the cache folder, paths in messages, and hashes."""

import hashlib
import json
import os
import re
import secrets
from pathlib import Path
from typing import Any

from adapterbench.errors import InputError

MIB = 2**20
_LONGEST_NAME = 120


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
