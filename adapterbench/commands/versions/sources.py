"""Makes a private copy of the PEFT that `--old` or `--new` names, so that no checkout is ever run.

The option's value, its "spec", is a release, a folder, or FOLDER@REF.
"""

import atexit
import csv
import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from adapterbench.errors import InputError, show
from adapterbench.experiment.suite import absolute
from adapterbench.files import cache_folder
from adapterbench.schema.versions import PeftVersion
from adapterbench.storage.provenance import (
    commit_tracking,
    content_of,
    package_version,
    stated_version,
)
from adapterbench.storage.repository import repository

# The package may lie in any of these places in a folder, and is recognised by these files.
PLACES = ("src/peft", "peft", ".")
_MARKER_FILES = ("__init__.py", "peft_model.py")
_RELEASE = re.compile(r"v?(\d+(\.\d+)+[\w.]*)", re.ASCII)
_SPEC_HINT = "Give a release such as 0.21.0, a folder, or FOLDER@REF."
_LONGEST_PIP_MESSAGE = 600


@dataclass(frozen=True)
class Source:
    """A private copy of one version of PEFT."""

    package: Path
    """A folder named peft, alone in its parent."""
    about: PeftVersion
    given: str
    """How the command line named it."""


def folder_until_exit() -> Path:
    """Returns a new temporary folder, which is removed when the process exits."""
    folder = tempfile.mkdtemp(prefix="adapterbench-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def resolve(option: str, spec: str | None) -> Source:
    """Returns a copy of the PEFT that `spec` names, or of the installed one if it is None."""
    given = f"{option} {spec}" if spec is not None else "The installed PEFT"
    try:
        return _resolve(spec, given)
    except (InputError, OSError) as error:
        raise InputError(f"{given}: {error}") from error


def at_ref(folder: Path, ref: str, given: str) -> Source:
    """Returns a copy of PEFT at a branch, a tag or a commit that the user named."""
    with repository(folder) as repo:
        commit = repo.require_commit(ref)
    source = at_commit(folder, commit, given)
    if not commit.startswith(ref):
        source.about.ref = ref
    return source


def at_commit(folder: Path, commit: str, given: str) -> Source:
    """Returns a copy of PEFT as it was at one commit of the repository in `folder`."""
    package = folder_until_exit() / "peft"
    with repository(folder) as repo:
        for place in PLACES:
            if all(repo.files_at(commit, f"{place}/{marker}") for marker in _MARKER_FILES):
                repo.export(commit, place, package)
                return _source(package, given, name=commit[:9], commit=commit)
    raise InputError(f"is not PEFT: commit {commit[:9]} has no src/peft/{_MARKER_FILES[1]}.")


def _resolve(spec: str | None, given: str) -> Source:
    if spec is None:
        installed = find_spec("peft")
        if not (installed and installed.origin):
            raise InputError("there is none. Name one with --new.")
        return _as_it_stands(Path(installed.origin).parent, given, package_version("peft")[1])
    if spec and os.path.isdir(absolute(spec)):
        return _as_it_stands(absolute(spec), given)
    if release := _RELEASE.fullmatch(spec):
        return _source(_copied(_fetched(release[1])), given)
    for at in re.finditer("@", spec):
        folder = absolute(spec[: at.start()])
        if os.path.isdir(folder):
            return at_ref(folder, spec[at.end() :], given)
    raise InputError(f"{show(spec.partition('@')[0], 200)} is no folder or release. {_SPEC_HINT}")


def _as_it_stands(folder: Path, given: str, installed_from: str | None = None) -> Source:
    """Returns a copy of the PEFT in a folder, with any uncommitted edits.

    `installed_from` is the commit to record if git does not track the package.
    """
    places = (folder / place for place in PLACES)
    package = next(
        (p for p in places if all((p / marker).is_file() for marker in _MARKER_FILES)), None
    )
    if package is None:
        raise InputError(f"is not PEFT: it has no src/peft/{_MARKER_FILES[1]}. {_SPEC_HINT}")
    if not (commit := commit_tracking(package)):
        return _source(_copied(package), given, commit=installed_from)
    with repository(package) as repo:
        edits = repo.git.status("--porcelain", "--untracked-files=all", "--", package.resolve())
    dirty = any("__pycache__" not in line for line in edits.splitlines())
    name = f"{commit[:9]}+edits" if dirty else commit[:9]
    return _source(_copied(package), given, name=name, commit=commit, dirty=dirty)


def _fetched(release: str) -> Path:
    """Returns the package of a release in the cache. pip fetches it if it is missing or damaged."""
    folder = cache_folder() / "peft" / release
    if folder.exists() and not _is_whole(folder):
        shutil.rmtree(folder)
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as draft:
            # A wheel runs no code of its own on being installed.
            options = ["--no-deps", "--only-binary=:all:", "--no-input", "--quiet"]
            command = [sys.executable, "-P", "-m", "pip", "install", *options, "--target"]
            pip = subprocess.run(
                [*command, Path(draft, release), f"peft=={release}"], capture_output=True, text=True
            )
            if pip.returncode:
                lines = pip.stderr.splitlines()
                errors = [line for line in lines if line.startswith("ERROR")] or lines
                message = errors[0][:_LONGEST_PIP_MESSAGE] if errors else ""
                raise InputError(f"pip could not fetch this release of PEFT. {message}")
            if not folder.exists():
                Path(draft, release).rename(folder)
    return folder / "peft"


def _is_whole(installed: Path) -> bool:
    """Checks that each installed file has the size that pip recorded."""
    for record in installed.glob("peft-*.dist-info/RECORD"):
        rows = (row for row in csv.reader(record.read_text().splitlines()) if len(row) == 3)
        sizes = {
            installed / name: size for name, _, size in rows if name.startswith("peft/") and size
        }
        return bool(sizes) and all(
            file.is_file() and str(file.stat().st_size) == size for file, size in sizes.items()
        )
    return False


def _copied(package: Path) -> Path:
    return Path(
        shutil.copytree(package, folder_until_exit() / "peft", ignore_dangling_symlinks=True)
    )


def _source(
    package: Path,
    given: str,
    name: str | None = None,
    commit: str | None = None,
    dirty: bool = False,
) -> Source:
    version = stated_version(package)
    content = content_of([package])
    name = name or version or content[:9]
    about = PeftVersion(name=name, version=version, commit=commit, dirty=dirty, content=content)
    return Source(package, about, given)
