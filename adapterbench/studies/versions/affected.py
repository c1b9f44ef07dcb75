"""Which experiments can a difference between two copies of PEFT reach?"""

import ast
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path, PurePosixPath


@dataclass(frozen=True)
class Differences:
    areas: frozenset[str]
    """Files that differ. A method's folder counts as one, since its files share their constants."""
    reach_all: bool
    """A shared file differs outside its functions, where no trace can tell who depends on it."""

    @classmethod
    def between(cls, old: Path, new: Path) -> "Differences":
        before, after = _files(old), _files(new)
        changed = [name for name in before | after if before.get(name) != after.get(name)]
        # A new file does nothing until one that was there imports it.
        shared = (name for name in changed if _area(name) == name and name in before)
        reach_all = any(_outline(before[name]) != _outline(after.get(name, b"")) for name in shared)
        return cls(frozenset(map(_area, changed)), reach_all)

    def reach(self, used: Collection[str] | None) -> bool:
        return used is None or self.reach_all or not self.areas.isdisjoint(map(_area, used))


def _files(package: Path) -> dict[str, bytes]:
    files = (f for f in package.rglob("*") if f.is_file() and "__pycache__" not in f.parts)
    return {
        f.relative_to(package).as_posix(): f.read_bytes().replace(b"\r\n", b"\n") for f in files
    }


def _area(name: str) -> str:
    parts = PurePosixPath(name).parts
    return "/".join(parts[:2]) if parts[0] == "tuners" else name


def _outline(source: bytes) -> str | bytes:
    """A module without its comments, docstrings and the bodies of its functions."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return source
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            node.body = []
        elif isinstance(node, ast.Module | ast.ClassDef) and ast.get_docstring(node):
            del node.body[0]
    return ast.dump(tree)
