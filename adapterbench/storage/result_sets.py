"""Gathers results from files, folders and git. A damaged file is named and passed over."""

import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path

from adapterbench.errors import InputError, show, suggest
from adapterbench.experiment.paths import RESULT_FOLDERS, TRACKED, result_folder
from adapterbench.experiment.suite import absolute
from adapterbench.files import label
from adapterbench.schema.result import BenchmarkStatus, Result
from adapterbench.storage.reading import parse, read_bytes
from adapterbench.storage.repository import NoRepository, repository
from adapterbench.storage.routing import file_stem

HISTORY_DEPTH = 30
"""How many versions of each file `history` reads from git."""


@dataclass(frozen=True)
class Entry:
    """A result, and the file or commit that it was read from."""

    result: Result
    """The result, without its step times."""
    place: str
    modified: float = 0.0
    commit: str | None = None
    """The commit that stored it, for a result from git."""

    @property
    def name(self) -> str:
        run = self.result.run_info
        named = run.experiment_name
        return file_stem(named, run.command) if named else Path(self.place).stem

    @property
    def is_study(self) -> bool:
        return self.result.run_info.command != "run"

    @property
    def status(self) -> BenchmarkStatus:
        return self.result.run_info.status

    @cached_property
    def started(self) -> datetime:
        with suppress(ValueError, OverflowError):
            time = datetime.fromisoformat(self.result.run_info.timestamp or "")
            return time.replace(tzinfo=time.tzinfo or UTC).astimezone(UTC)
        return datetime.fromtimestamp(self.modified, UTC)


@dataclass
class ResultSet:
    title: str
    entries: list[Entry] = field(default_factory=list)
    damaged: dict[str, str] = field(default_factory=dict)
    """Why a file cannot be read, by its place."""
    is_one_file: bool = False

    def add_files(self, files: Iterable[Path]) -> "ResultSet":
        for file in files:
            with self._noting(label(file)):
                result = parse(read_bytes(label(file)), label(file), step_times=False)
                self.entries.append(Entry(result, label(file), file.stat().st_mtime))
        return self

    def add_blob(self, data: bytes, place: str, commit: str) -> None:
        with self._noting(place):
            self.entries.append(Entry(parse(data, place, step_times=False), place, commit=commit))

    @contextmanager
    def _noting(self, place: str) -> Iterator[None]:
        """Records the file at `place` as damaged if reading it raises an `InputError`."""
        try:
            yield
        except InputError as error:
            self.damaged[place] = str(error)


def newest(entries: Iterable[Entry], key: Callable[[Entry], Hashable]) -> list[Entry]:
    """Returns the latest finished run for each key, in the order of their names."""
    finished = (e for e in entries if e.status in (BenchmarkStatus.SUCCESS, BenchmarkStatus.FAILED))
    latest = {key(e): e for e in sorted(finished, key=lambda e: (e.started, e.modified))}
    return sorted(latest.values(), key=lambda entry: entry.name)


def json_files(folder: Path) -> list[Path]:
    return sorted(file for file in folder.glob("*.json") if not file.name.startswith("."))


def results_in(path: Path) -> Path:
    """Returns the folder of tracked results if `path` is a suite, and otherwise `path`."""
    tracked = result_folder(path, TRACKED)
    return tracked if tracked.is_dir() else path


def from_path(given: str) -> ResultSet:
    path = results_in(absolute(given))
    if not os.path.exists(path):
        hint = suggest(path.name, (p.name for p in path.parent.glob("*")), "Check the path.")
        raise InputError(f"{given}: no such file or folder. {hint}")
    files = json_files(path) if path.is_dir() else [path]
    return ResultSet(label(path), is_one_file=not path.is_dir()).add_files(files)


def from_anywhere(given: str, root: Path) -> ResultSet:
    """Reads results from a path, from REF:PATH, or from the suite's tracked ones at a git ref."""
    if os.path.exists(absolute(given)) or (given.endswith(".json") and ":" not in given):
        return from_path(given)
    try:
        return _from_git(given, root)
    except NoRepository:
        return from_path(given)


def on_main(root: Path) -> ResultSet:
    with suppress(NoRepository), repository(root) as repo:
        for ref in ("main", "origin/main"):
            if repo.commit(ref):
                return _from_git(ref, root)
    raise InputError("There is no git branch main here. Name both sides: diff OLD NEW.")


def _from_git(given: str, root: Path) -> ResultSet:
    ref, _, path = given.partition(":")
    result_set = ResultSet(given, is_one_file=path.endswith(".json"))
    tracked = result_folder(root, TRACKED).name
    with repository(root) as repo:
        commit = repo.require_commit(ref, "is no file, folder or git ref")
        files = [f for f in repo.files_at(commit, path or tracked) if f.name.endswith(".json")]
        if path and not files:
            raise InputError(f"{ref} has no result at {show(path, 200)}. Check the path.")
        for file in files:
            result_set.add_blob(repo.read(file), f"{ref}:{file.name}", commit)
    return result_set


def local_results(root: Path) -> ResultSet:
    files = (file for kind in RESULT_FOLDERS for file in json_files(result_folder(root, kind)))
    return ResultSet("the newest local results").add_files(files)


def history(given: str) -> Iterator[Entry]:
    """Yields the results that git holds at a path, as far as they can still be read."""
    path = results_in(absolute(given))
    result_set = ResultSet(given)
    seen = Counter[str]()
    with suppress(InputError), repository(path if path.is_dir() else path.parent) as repo:
        for file in repo.versions(str(path)):
            seen[file.name] += 1
            if file.name.endswith(".json") and seen[file.name] <= HISTORY_DEPTH:
                result_set.add_blob(repo.read(file), f"{file.commit[:7]}:{file.name}", file.commit)
    yield from result_set.entries
