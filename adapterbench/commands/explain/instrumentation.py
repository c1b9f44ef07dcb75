"""The modules to which an overhead is attributed, and a way to know when one is running."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, Protocol

from torch import nn

from adapterbench.commands.explain.events import InstrumentedModules
from adapterbench.engines.transformers.passes.bench import Bench
from adapterbench.engines.transformers.tensors import unwrapped


class Watcher(Protocol):
    def enter(self, index: int, inputs: Any) -> None: ...

    def leave(self) -> None: ...


def choose_modules(bench: Bench) -> InstrumentedModules:
    """Returns the adapted modules, or else the parts of each of the base's layers, and its head."""
    assert bench.subject.adapted
    if adapted := bench.subject.adapted.info.modules:
        return InstrumentedModules(_outermost(adapted), adapted=True)
    # Virtual tokens add no module. They lengthen the input of the base's own modules.
    model = bench.arms[0].model
    head = getattr(model, "get_output_embeddings", lambda: None)()
    modules = dict(model.named_modules())

    def is_in_a_list(name: str) -> bool:
        return isinstance(modules[name.rpartition(".")[0]], nn.ModuleList)

    names = [
        name
        for name, module in modules.items()
        if module is head
        or (is_in_a_list(name.rpartition(".")[0]) and not isinstance(module, nn.ModuleList))
    ]
    return InstrumentedModules(_outermost(names), adapted=False)


def _outermost(names: Iterable[str]) -> list[str]:
    """Returns the modules that lie inside no other. `names` must list parents first."""
    kept: list[str] = []
    for name in names:
        if not (kept and name.startswith(f"{kept[-1]}.")):
            kept.append(name)
    return kept


@contextmanager
def watching(model: nn.Module, names: Sequence[str], watcher: Watcher) -> Iterator[None]:
    """Tells the watcher when each of the named modules is entered and left.

    If one of them calls another, all of it counts as the outer one.
    """
    busy = False

    def call(index: int, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        nonlocal busy
        if busy:
            return original(*args, **kwargs)
        busy = True
        watcher.enter(index, (args, kwargs))
        try:
            return original(*args, **kwargs)
        finally:
            watcher.leave()
            busy = False

    with ExitStack() as stack:
        for index, name in enumerate(names):
            # An adapter that repeats layers has modules that the base lacks.
            with suppress(AttributeError):
                module = unwrapped(model).get_submodule(name)
                # This wraps the module's own hooks too, and is far cheaper than adding two more.
                vars(module)["_call_impl"] = partial(call, index, module._call_impl)
                stack.callback(vars(module).pop, "_call_impl", None)
        yield
