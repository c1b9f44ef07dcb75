"""Runs `git bisect`, so that merges work. A scratch clone keeps the user's repository unchanged."""

from pathlib import Path

from adapterbench.commands.versions.sources import folder_until_exit
from adapterbench.schema.versions import Commit
from adapterbench.storage.repository import repository


class History:
    """The state of one `git bisect`, from the commit `good` to the commit `bad`."""

    def __init__(self, folder: Path, good: str, bad: str) -> None:
        self._clone = folder_until_exit()
        self._marked = {good, bad}
        with repository(folder) as repo:
            repo.git.clone("--mirror", "--shared", "--quiet", "--", repo.git_folder, self._clone)
        self.stopped = self._bisect("start", "--no-checkout", bad, good)
        """What git said, if it can go no further."""

    def next(self) -> str | None:
        """Returns the commit that git wants judged next, or None if the search is over."""
        if self.stopped or len(self.suspects()) <= 1:
            return None
        with repository(self._clone) as repo:
            commit = repo.require_commit("BISECT_HEAD")
        return None if commit in self._marked else commit

    def mark(self, commit: str, outcome: str) -> None:
        self._marked.add(commit)
        self.stopped = self._bisect(outcome, commit)

    def suspects(self) -> list[Commit]:
        """Returns the commits that may be the first bad one, newest first."""
        return self._log("refs/bisect/bad", "--not", "--glob=refs/bisect/good-*")

    def describe(self, commit: str) -> Commit:
        return self._log("-1", commit)[0]

    def parent(self, commit: str) -> str | None:
        with repository(self._clone) as repo:
            return repo.commit(f"{commit}^")

    def _log(self, *revisions: str) -> list[Commit]:
        with repository(self._clone) as repo:
            lines = repo.git.log("--no-show-signature", "--format=%H %s", *revisions, "--")
        pairs = (line.partition(" ") for line in lines.split("\n") if line)
        return [Commit(commit=commit, subject=subject) for commit, _, subject in pairs]

    def _bisect(self, *arguments: str) -> str | None:
        """Runs `git bisect`. Returns the first line of its message if it failed, or else None."""
        with repository(self._clone) as repo:
            status, output, error = repo.git.bisect(
                *arguments, with_exceptions=False, with_extended_output=True
            )
        if not status:
            return None
        return str(error or output).strip().partition("\n")[0]
