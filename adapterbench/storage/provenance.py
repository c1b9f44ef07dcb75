"""Where a result came from: the suite's commit, the packages and the system."""

import json
import platform
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib import metadata, util
from pathlib import Path
from typing import Self
from urllib.parse import urlparse
from urllib.request import url2pathname

from adapterbench.errors import InputError
from adapterbench.experiment import Experiment
from adapterbench.schema.run import Git
from adapterbench.storage.fingerprint import weights_digest
from adapterbench.storage.repository import repository
from adapterbench.storage.routing import RESULT_FOLDERS

PACKAGES = ("transformers", "peft", "datasets", "bitsandbytes", "torch", "adapterbench")


@dataclass(frozen=True)
class Provenance:
    """Read once, at the start, so that switching branch during a run changes nothing."""

    timestamp: str
    git: Git
    packages: dict[str, str | None]
    system: dict[str, str | None]
    weights_digest: str | None

    @classmethod
    def of(cls, experiment: Experiment) -> Self:
        return cls(
            timestamp=datetime.now(UTC).isoformat(timespec="seconds"),
            git=git_state(experiment.root),
            packages=describe_packages(),
            system=describe_system(),
            weights_digest=weights_digest(experiment),
        )


def describe_packages() -> dict[str, str | None]:
    packages = {}
    for name in PACKAGES:
        packages[f"{name}-version"], packages[f"{name}-commit-hash"] = package_version(name)
    return packages


def describe_system() -> dict[str, str | None]:
    keys = ("system", "release", "version", "machine", "processor")
    return {key: getattr(platform, key)() for key in keys} | {"python": platform.python_version()}


def git_state(folder: Path) -> Git:
    """All None outside a repository; no branch on a detached HEAD; no commit before the first."""
    state = Git()
    with suppress(InputError), repository(folder) as repo:
        results = [f":(exclude,literal){folder.resolve() / name}" for name in RESULT_FOLDERS]
        changes = repo.git.status("--porcelain", "--untracked-files=all", "--", ".", *results)
        branch = repo.git.branch("--show-current")
        state = Git(branch=branch or None, commit=repo.commit("HEAD"), dirty=bool(changes))
    return state


def package_version(name: str) -> tuple[str | None, str | None]:
    """The version and, for a checkout or a git URL, the commit. Imports nothing of the package."""
    try:
        distribution = metadata.distribution(name)
    except metadata.PackageNotFoundError:
        return None, _imported_commit(name)
    source = json.loads(distribution.read_text("direct_url.json") or "{}")
    commit = _imported_commit(name) or source.get("vcs_info", {}).get("commit_id")
    if not commit and "dir_info" in source:
        commit = _commit_tracking(Path(url2pathname(urlparse(source["url"]).path)))
    return distribution.version, commit


def _imported_commit(name: str) -> str | None:
    spec = util.find_spec(name)
    file = Path(spec.origin) if spec and spec.origin else None
    installed = file and {"site-packages", "dist-packages"} & set(file.parts)
    return _commit_tracking(file.parent) if file and not installed else None


def _commit_tracking(folder: Path) -> str | None:
    """A folder that merely lies inside some repository is not a checkout of it."""
    with suppress(InputError), repository(folder) as repo:
        if repo.git.ls_files("--", str(folder.resolve())):
            return repo.commit("HEAD")
    return None
