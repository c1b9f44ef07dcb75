"""Several copies of PEFT in one process, of which one is active.

A process has a speed of its own, so versions can only be compared within one. `import peft` gives
the active copy, however late it comes, and only that copy's patches to other libraries stand.
A copy is named by the folder that holds its package, and None names the installed one.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from adapterbench.engines.transformers.arms.patches import SHARED, Patch, PatchFinder


class PeftCopies:
    """An import hook that keeps each copy's modules and patches apart."""

    def __init__(self) -> None:
        self._active: str | None = None
        self._names = {name for name in sys.modules if name.partition(".")[0] == "peft"}
        self._modules: dict[str | None, dict[str, ModuleType]] = {}
        self._patched: dict[str | None, dict[Patch, Any]] = {}
        self._finder = PatchFinder()

    def __enter__(self) -> "PeftCopies":
        sys.meta_path.insert(0, self)
        return self

    def __exit__(self, *_: object) -> None:
        self.activate(None)
        sys.meta_path.remove(self)

    def activate(self, folder: str | None) -> None:
        """Makes this copy the active one.

        It is quick enough for every turn, since it looks for no new patches.
        """
        if folder == self._active:
            return
        patches = list(self._finder.patches.values())
        self._patched[self._active] = {patch: patch.read() for patch in patches}
        loaded = self._names & sys.modules.keys()
        self._modules[self._active] = {name: sys.modules.pop(name) for name in loaded}
        self._active = folder
        values = self._patched.get(folder, {})
        sys.modules.update(self._modules.get(folder, {}))
        for patch in patches:
            patch.write(values.get(patch, patch.original))
        # This may import the copy, so it comes after the other's patches are gone.
        for patch in patches:
            if patch not in values:
                patch.import_again()

    @contextmanager
    def using(self, folder: str | None) -> Iterator[None]:
        """Activates a copy, and looks for new patches afterwards.

        Use it for a copy's first try at anything, which is when it may patch.
        """
        self.activate(folder)
        try:
            yield
        finally:
            self.find_patches()

    def find_patches(self) -> list[Patch]:
        """Returns the new patches, which are taken to be the active copy's."""
        return self._finder.find()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package = name.partition(".")[0]
        if package == "peft":
            self._names.add(name)
            if self._active is None:
                return None
            if spec := PathFinder.find_spec(name, path or [self._active]):
                return spec
            # A later finder could supply the installed copy's module.
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        spec = PathFinder.find_spec(name, path) if package in SHARED else None
        if spec and type(spec.loader) is SourceFileLoader:
            spec.loader = _Announcing(spec.loader, self._finder.remember)
            return spec
        return None


class _Announcing(SourceFileLoader):
    """A loader that announces each module as soon as it is imported, and so still unpatched.

    A copy may be the first to import the module that it then patches.
    """

    def __init__(self, loader: SourceFileLoader, announce: Callable[[str], None]) -> None:
        super().__init__(loader.name, loader.path)
        self._announce = announce

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        self._announce(self.name)


def activate_peft(folder: str | None) -> None:
    for finder in sys.meta_path:
        if isinstance(finder, PeftCopies):
            finder.activate(folder)
