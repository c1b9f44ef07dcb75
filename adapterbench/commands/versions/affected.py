"""Which experiments can a difference between two copies of PEFT reach?"""

import ast
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path, PurePosixPath


@dataclass(frozen=True)
class Differences:
    """The files that differ between two copies of PEFT, as paths from the package's folder."""

    files: frozenset[str]
    outlined: frozenset[str]
    """The files that differ outside their functions, where no trace can tell who uses them."""

    @classmethod
    def between(cls, old: Path, new: Path) -> "Differences":
        before = _files(old)
        after = _files(new)
        changed = {name for name in before | after if before.get(name) != after.get(name)}
        # A new file does nothing until one that was there imports it.
        outlined = (
            name
            for name in changed & before.keys()
            if _outline(before[name]) != _outline(after.get(name, b""))
        )
        return cls(files=frozenset(changed), outlined=frozenset(outlined))

    @property
    def affect_all(self) -> bool:
        """Whether a file that all methods share differs outside its functions."""
        return any(_method_folder(name) is None for name in self.outlined)

    def affect(self, used: Collection[str] | None) -> bool:
        """Returns whether an experiment that runs the files `used` may be affected.

        `used` is None if the files are not known, which counts as affected.
        """
        if used is None or self.affect_all or not self.files.isdisjoint(used):
            return True
        changed_methods = {_method_folder(name) for name in self.outlined}
        return any(_method_folder(name) in changed_methods for name in used)


def _files(package: Path) -> dict[str, bytes]:
    """Returns the content of each file of a package, with Unix line endings."""
    files = (f for f in package.rglob("*") if f.is_file() and "__pycache__" not in f.parts)
    return {
        f.relative_to(package).as_posix(): f.read_bytes().replace(b"\r\n", b"\n") for f in files
    }


def _method_folder(name: str) -> str | None:
    """Returns the folder in tuners/ that holds a file, or None if all methods share the file."""
    parts = PurePosixPath(name).parts
    return parts[1] if len(parts) > 2 and parts[0] == "tuners" else None


def _outline(source: bytes) -> str | bytes:
    """Returns a module without its comments, docstrings and the bodies of its functions."""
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
