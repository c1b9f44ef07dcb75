"""Opens a git repository, and reads its commits and the files that they hold."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from adapterbench.errors import InputError, first_line, show, suggest


class NoRepository(InputError):
    """A folder lies in no git repository."""


@dataclass(frozen=True)
class Stored:
    """One version of a file."""

    name: str
    blob: str
    commit: str


class Repository:
    """An open git repository. Paths are absolute, or relative to the folder it was opened in."""

    def __init__(self, repo: Any, folder: Path) -> None:
        self.git_folder = Path(repo.common_dir).resolve()
        self._folder = folder
        # GitPython takes a bare repository with no config file for part of its parent folder.
        is_bare = folder.resolve() == self.git_folder
        self._top = self.git_folder if is_bare else Path(repo.working_dir).resolve()
        self.git = type(repo.git)(self._top)
        # Even `git status` would otherwise write to the repository.
        self.git.update_environment(GIT_OPTIONAL_LOCKS="0")

    def close(self) -> None:
        self.git.clear_cache()

    def commit(self, ref: str) -> str | None:
        found = self.git.rev_parse(
            "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}", with_exceptions=False
        )
        return str(found) or None

    def require_commit(self, ref: str, problem: str = "is no git ref") -> str:
        if commit := self.commit(ref):
            return commit
        known = self.git.for_each_ref("--format=%(refname:short)").split()
        hint = suggest(ref, known, "Name a branch, tag or commit.")
        raise InputError(f"{show(ref, 200)} {problem}. {hint}")

    def changed_since(self, commit: str) -> list[Path]:
        """Returns the files that were committed, edited or removed since, or are untracked."""
        tracked = self.git.diff("--name-only", "--no-renames", "-z", commit, "--")
        untracked = self.git.ls_files("--others", "--exclude-standard", "-z")
        return [self._top / name for name in f"{tracked}\0{untracked}".split("\0") if name]

    def files_at(self, commit: str, path: str) -> list[Stored]:
        """Returns the file at `path` in a commit, or the files directly inside the folder there."""
        for spec in (self._pathspec(path) + "/", self._pathspec(path)):
            listing = self.git.ls_tree("-z", commit, "--", spec)
            entries = (entry.split(maxsplit=3) for entry in listing.split("\0") if entry)
            files = [
                Stored(name, blob, commit) for _, kind, blob, name in entries if kind == "blob"
            ]
            if files:
                return files
        return []

    def export(self, commit: str, path: str, target: Path) -> None:
        """Writes out what the commit holds below a folder."""
        spec = self._pathspec(path)
        listing = self.git.ls_tree("-r", "-z", commit, "--", f"{spec}/")
        for entry in filter(None, listing.split("\0")):
            _, kind, blob, name = entry.split(maxsplit=3)
            file = target / os.path.relpath(name, spec.removeprefix(":(literal)"))
            if kind == "blob" and ".." not in file.parts:
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(self.read(Stored(name, blob, commit)))

    def versions(self, path: str) -> Iterator[Stored]:
        """Yields the versions of the files below `path` on the current branch, newest first."""
        options = ("--first-parent", "-m", "--root", "--raw", "--no-abbrev", "--no-renames", "-z")
        log = self.git.log(*options, "--format=%H", "--diff-filter=AM", "--", self._pathspec(path))
        words = iter(log.split("\0"))
        commit = ""
        for word in words:
            if word.strip().startswith(":"):
                # A change reads ":old_mode new_mode old_blob new_blob status", and then its path.
                yield Stored(name=next(words), blob=word.split()[3], commit=commit)
            else:
                commit = word.strip()

    def read(self, file: Stored) -> bytes:
        return bytes(self.git.get_object_data(file.blob)[3])

    def _pathspec(self, path: str) -> str:
        inside = os.path.relpath((self._folder / path).resolve(), self._top)
        return f":(literal){Path(inside).as_posix()}"


@contextmanager
def repository(folder: Path) -> Iterator[Repository]:
    """Opens the repository that holds a folder.

    Raises `InputError` outside a repository, without git, and whenever git fails.
    """
    # Without this, the import fails on a machine that has no git.
    os.environ.setdefault("GIT_PYTHON_REFRESH", "quiet")
    import git

    try:
        with (
            git.Repo(folder.resolve(), search_parent_directories=True, expand_vars=False) as repo,
            closing(Repository(repo, folder)) as opened,
        ):
            yield opened
    except InputError:
        raise
    except (git.InvalidGitRepositoryError, git.NoSuchPathError):
        raise NoRepository(f"{folder} is in no git repository.") from None
    except (git.GitError, OSError, ValueError) as error:
        said = str(getattr(error, "stderr", "")).strip() or first_line(error)
        raise InputError(f"git failed: {said}") from error
