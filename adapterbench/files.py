"""Atomic writes, which settings and results both need."""

import os
import secrets
from pathlib import Path

MIB = 2**20


def write_atomically(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, whole, whatever happens to this process."""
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
