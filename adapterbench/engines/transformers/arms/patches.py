"""Finds where a copy of PEFT has put its own code into the libraries that all copies share."""

import pkgutil
import sys
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, partialmethod
from operator import is_
from types import FunctionType, MethodType
from typing import Any

SHARED = ("torch", "transformers", "accelerate", "diffusers", "bitsandbytes")
_ABSENT = object()
# Each kind of wrapper, and the attribute that holds the function inside it.
_WRAPPERS = {
    **dict.fromkeys([partial, partialmethod], "func"),
    **dict.fromkeys([MethodType, classmethod, staticmethod], "__func__"),
    property: "fget",
}
Namespace = type | dict[Any, Any]
"""A class, a module's globals or a registry."""


@dataclass(frozen=True, eq=False)
class Patch:
    """A name whose value depends on the copy of PEFT."""

    namespace: Namespace
    name: Any
    original: Any

    def read(self) -> Any:
        return _entries(self.namespace).get(self.name, _ABSENT)

    def write(self, value: Any) -> None:
        if value is self.read():
            return
        if isinstance(self.namespace, dict):
            if value is _ABSENT:
                del self.namespace[self.name]
            else:
                self.namespace[self.name] = value
        elif value is _ABSENT:
            delattr(self.namespace, self.name)
        else:
            setattr(self.namespace, self.name, value)

    def import_again(self) -> None:
        """Gives a library the active copy's class, where it had imported one of PEFT's classes."""
        kind = self.original
        if _is_pefts(kind):
            with suppress(ImportError, AttributeError, ValueError):
                self.write(pkgutil.resolve_name(f"{kind.__module__}:{kind.__name__}"))


class PatchFinder:
    """Remembers the namespaces of the shared libraries, to find what PEFT changes in them."""

    def __init__(self) -> None:
        self.patches: dict[tuple[int, Any], Patch] = {}
        self._seen: dict[int, tuple[Namespace, dict[Any, Any]]] = {}
        for name in list(sys.modules):
            self.remember(name)

    def remember(self, module: str) -> None:
        """Notes how a module is before any copy has changed it."""
        if module.partition(".")[0] in SHARED and (loaded := sys.modules.get(module)):
            self._remember(vars(loaded), depth=2)

    def find(self) -> list[Patch]:
        """Returns the patches that were made since the last search."""
        known = len(self.patches)
        for namespace, before in self._seen.values():
            entries = _entries(namespace)
            # Nearly all namespaces are unchanged, which this sees several times faster than a loop.
            if len(entries) == len(before) and all(map(is_, entries.values(), before.values())):
                continue
            for name, value in list(entries.items()):
                original = before.get(name, _ABSENT)
                if value is original:
                    continue
                if _is_pefts(value):
                    self._add(namespace, name, original)
                else:
                    before[name] = value
        return list(self.patches.values())[known:]

    def _remember(self, namespace: Namespace, depth: int) -> None:
        if id(namespace) in self._seen:
            return
        entries = dict(_entries(namespace))
        self._seen[id(namespace)] = namespace, entries
        for name, value in entries.items():
            # `isinstance` would wake the lazy objects that these libraries keep.
            is_class = issubclass(type(value), type)
            if is_class and _is_pefts(value):
                self._add(namespace, name, value)
            elif depth and (is_class or type(value) in (dict, OrderedDict)):
                self._remember(value, depth - 1)

    def _add(self, namespace: Namespace, name: Any, original: Any) -> None:
        self.patches.setdefault((id(namespace), name), Patch(namespace, name, original))


def _entries(namespace: Namespace) -> Any:
    return namespace if isinstance(namespace, dict) else vars(namespace)


def _is_pefts(value: Any) -> bool:
    """Returns whether PEFT defined this function or class, or the class of this object."""
    if inner := _WRAPPERS.get(type(value)):
        return _is_pefts(getattr(value, inner))
    if type(value) is FunctionType:
        # `functools.wraps` copies the module's name, in either direction.
        homes = [value.__module__, value.__globals__.get("__name__")]
    else:
        kind = value if issubclass(type(value), type) else type(value)
        homes = [vars(kind).get("__module__")]
    return any(str(home).partition(".")[0] == "peft" for home in homes)
