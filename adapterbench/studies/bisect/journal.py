"""The comparisons of a bisection so far, kept on disk so that it can go on after any stop."""

from contextlib import suppress

from pydantic import TypeAdapter

from adapterbench.files import cache_folder, write_atomically
from adapterbench.schema.versions import ExperimentChange

_ENTRIES = TypeAdapter(dict[str, ExperimentChange])


class Journal:
    def __init__(self, key: str) -> None:
        self._file = cache_folder() / "bisect" / f"{key}.json"
        self.entries: dict[str, ExperimentChange] = {}
        # A missing or damaged journal is ignored, since that only means measuring again.
        with suppress(OSError, ValueError):
            self.entries = _ENTRIES.validate_json(self._file.read_bytes())

    def add(self, key: str, change: ExperimentChange) -> None:
        self.entries[key] = change
        write_atomically(self._file, _ENTRIES.dump_json(self.entries).decode())

    def discard(self) -> None:
        self._file.unlink(missing_ok=True)
