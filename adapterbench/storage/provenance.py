"""Where a result came from: the suite's commit, the packages and the system."""

import json
import platform
import re
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib import metadata, util
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlparse
from urllib.request import url2pathname

from adapterbench.errors import InputError
from adapterbench.experiment.experiment import Experiment
from adapterbench.experiment.paths import RESULT_FOLDERS, result_folder
from adapterbench.files import digest
from adapterbench.schema.result import Git
from adapterbench.storage.fingerprint import METHOD, METHOD_VERSION, Identity, identity_of
from adapterbench.storage.privacy import has_private_text
from adapterbench.storage.repository import repository

PACKAGES = (
    "transformers",
    "peft",
    "datasets",
    "bitsandbytes",
    "torch",
    "adapterbench",
    "accelerate",
    "diffusers",
    "tokenizers",
)


@dataclass(frozen=True)
class Provenance:
    """A record of where a result came from.

    It is read once, at the start, so that switching branch during a run changes nothing.
    """

    timestamp: str
    git: Git
    packages: dict[str, str | None]
    system: dict[str, str | None]
    identity: Identity | None
    private_text: bool = False

    @classmethod
    def of(cls, experiment: Experiment) -> Self:
        return cls(
            timestamp=datetime.now(UTC).isoformat(timespec="seconds"),
            git=experiment.git or git_state(experiment.root),
            packages=describe_packages(),
            system=describe_system(),
            identity=identity_of(experiment),
            private_text=has_private_text(experiment),
        )


def describe_packages() -> dict[str, str | None]:
    packages = {}
    for name in PACKAGES:
        packages[f"{name}-version"], packages[f"{name}-commit-hash"] = package_version(name)
        packages[f"{name}-content-hash"] = _content_hash(name)
    return packages | {METHOD: METHOD_VERSION}


def describe_system() -> dict[str, str | None]:
    keys = ("system", "release", "version", "machine", "processor")
    return {key: getattr(platform, key)() for key in keys} | {"python": platform.python_version()}


def git_state(folder: Path) -> Git:
    """Returns the branch, the commit and whether anything but results has changed.

    All are None outside a repository. A detached HEAD has no branch, and a new repository has no
    commit.
    """
    state = Git()
    with suppress(InputError), repository(folder) as repo:
        ours = (result_folder(folder.resolve(), kind) for kind in RESULT_FOLDERS)
        results = [f":(exclude,literal){each}" for each in ours]
        changes = repo.git.status("--porcelain", "--untracked-files=all", "--", ".", *results)
        branch = repo.git.branch("--show-current")
        state = Git(branch=branch or None, commit=repo.commit("HEAD"), dirty=bool(changes))
    return state


def package_version(name: str) -> tuple[str | None, str | None]:
    """Returns the version and any commit of the copy that would be imported, without importing."""
    checkout = _outside_site_packages(name)
    version = None
    source: dict[str, Any] = {}
    with suppress(metadata.PackageNotFoundError):
        distribution = metadata.distribution(name)
        version = distribution.version
        source = json.loads(distribution.read_text("direct_url.json") or "{}")
    commit = source.get("vcs_info", {}).get("commit_id")
    if checkout:
        # The metadata may be of another copy, or from before the last pull.
        version = stated_version(checkout.parent) or version
        commit = commit_tracking(checkout.parent) or commit
    elif "dir_info" in source:
        commit = commit_tracking(Path(url2pathname(urlparse(source["url"]).path)))
    return version, commit


def stated_version(package: Path) -> str | None:
    """Returns the `__version__` in a package's source."""
    text = (package / "__init__.py").read_text(encoding="utf-8", errors="replace")
    stated = re.search(r"^__version__ = .(.+).$", text, re.MULTILINE)
    return stated[1] if stated else None


def content_of(folders: Iterable[Path]) -> str:
    """Returns a hash of the Python files below the folders, whatever their line endings."""
    sources = sorted(source for folder in folders for source in folder.rglob("*.py"))
    return digest([zlib.crc32(source.read_bytes().replace(b"\r\n", b"\n")) for source in sources])


def _origin(name: str) -> Path | None:
    spec = util.find_spec(name)
    return Path(spec.origin) if spec and spec.origin else None


def _outside_site_packages(name: str) -> Path | None:
    file = _origin(name)
    return file if file and not {"site-packages", "dist-packages"} & set(file.parts) else None


def _content_hash(name: str) -> str | None:
    """Returns a hash of a package's source if it is a checkout, and otherwise None.

    peft and adapterbench are always hashed, since people edit them where they are installed.
    """
    file = _origin(name) if name in ("peft", "adapterbench") else _outside_site_packages(name)
    return content_of([file.parent]) if file else None


def commit_tracking(folder: Path) -> str | None:
    """Returns HEAD of the repository that tracks files in a folder, or None if none does.

    A folder that merely lies inside some repository is not a checkout of it.
    """
    with suppress(InputError), repository(folder) as repo:
        if repo.git.ls_files("--", str(folder.resolve())):
            return repo.commit("HEAD")
    return None
