"""Which experiments can a difference between two copies of PEFT reach?"""

import ast
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path, PurePosixPath


@dataclass(frozen=True)
class Differences:
    files: frozenset[str]
    outlined: frozenset[str]
    """Those that differ outside their functions, where no trace can tell who depends on them."""

    @classmethod
    def between(cls, old: Path, new: Path) -> "Differences":
        before, after = _files(old), _files(new)
        changed = {name for name in before | after if before.get(name) != after.get(name)}
        # A new file does nothing until one that was there imports it.
        outlined = (
            n for n in changed & before.keys() if _outline(before[n]) != _outline(after.get(n, b""))
        )
        return cls(frozenset(changed), frozenset(outlined))

    @property
    def affect_all(self) -> bool:
        return None in map(_method_folder, self.outlined)

    def affect(self, used: Collection[str] | None) -> bool:
        if used is None or self.affect_all or not self.files.isdisjoint(used):
            return True
        return not set(map(_method_folder, self.outlined)).isdisjoint(map(_method_folder, used))


def _files(package: Path) -> dict[str, bytes]:
    files = (f for f in package.rglob("*") if f.is_file() and "__pycache__" not in f.parts)
    return {
        f.relative_to(package).as_posix(): f.read_bytes().replace(b"\r\n", b"\n") for f in files
    }


def _method_folder(name: str) -> str | None:
    """None for a file that all methods share."""
    parts = PurePosixPath(name).parts
    return parts[1] if len(parts) > 2 and parts[0] == "tuners" else None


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
