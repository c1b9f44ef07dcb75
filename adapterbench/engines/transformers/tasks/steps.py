"""Finds the steps inside a library's own loop, and cuts a long step into slices."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any
from unittest.mock import patch

from torch import nn

from adapterbench.engines.transformers.tensors import size_in_bytes, tensors_of, unwrapped
from adapterbench.files import MIB
from adapterbench.settings.config import BenchmarkConfig
from adapterbench.worker.devices import Device
from adapterbench.worker.host import cpu_cache_bytes

# From about this many tokens on, arithmetic outweighs reading the weights.
_TOKENS_PER_READ = 32
_ASSUMED_CACHE = 32 * MIB
# A slice's weights are at least this many times the size of the cache.
_CACHE_MARGIN = 1.25
# These hold experts, and which of them run differs between the arms.
_COLLECTIONS = (nn.ModuleList, nn.ModuleDict)


@dataclass(frozen=True)
class SplitPoints:
    """The modules after which a step is cut, named from within the list of blocks."""

    blocks: str = ""
    after: tuple[str, ...] = ()


def may_split(settings: BenchmarkConfig, device: Device) -> bool:
    """Returns whether a long step may be cut into slices, so that the arms alternate more often.

    A pair of slices is about as noisy, in percent, as a pair of whole steps, and there are many
    more of them. On an accelerator, waiting in mid-step would stop the host from running ahead of
    the device, and so change the time. In a compiled model, a cut would break the graph.
    """
    return device.kind == "cpu" and settings.pairing == "step" and not settings.torch_compile


def plan_splits(
    models: Sequence[nn.Module], tokens: int, runs: Callable[[nn.Module], bool] = lambda _: True
) -> SplitPoints:
    """Returns where to cut a step that reads `tokens` tokens, at points that all models have.

    The first model is the base, and `runs` says which of its modules take part in the step.
    """
    modules = {name: module for name, module in models[0].named_modules() if runs(module)}
    lists = {n: m for n, m in modules.items() if isinstance(m, nn.ModuleList) and len(m)}
    if not lists:
        return SplitPoints()
    name = max(lists, key=lambda name: size_in_bytes(tensors_of(lists[name])))
    count = len(lists[name])
    found = (_find(model, name) for model in models)
    if not all(isinstance(blocks, nn.ModuleList) and len(blocks) == count for blocks in found):
        return SplitPoints()
    # Arms share weights. A slice that fits the cache would be served from it for all arms but the
    # first, and so run faster than it does in a model on its own.
    cache = max(_ASSUMED_CACHE, cpu_cache_bytes())
    slice_bytes = _CACHE_MARGIN * cache / max(1, tokens / _TOKENS_PER_READ)
    per_block = size_in_bytes(tensors_of(lists[name])) / count
    weights = (tensor for module in modules.values() for tensor in module.parameters(recurse=False))
    outside = max(size_in_bytes(weights) - per_block * count, 0)
    stride = math.ceil(slice_bytes / max(per_block, 1))
    ends = range(stride, count + 1, stride)
    # A cut is made only where the weights after it still fill a slice.
    after = [str(n - 1) for n in ends if (count - n) * per_block + outside >= slice_bytes]
    for index, block in lists[name].named_children():
        for part in _cuts_within(block, slice_bytes):
            path = f"{index}.{part}"
            if all(_find(model, name, path) is not None for model in models):
                after.append(path)
    return SplitPoints(blocks=name, after=tuple(after))


def _cuts_within(module: nn.Module, slice_bytes: float) -> Iterator[str]:
    """Yields the cuts between a module's parts, such as attention and MLP, that fill a slice."""
    large = {
        name: part
        for name, part in module.named_children()
        if size_in_bytes(tensors_of(part)) >= slice_bytes and not isinstance(part, _COLLECTIONS)
    }
    yield from list(large)[:-1]
    for name, part in large.items():
        yield from (f"{name}.{inner}" for inner in _cuts_within(part, slice_bytes))


class Slicer:
    """Calls `end_slice` at each cut, at most once a step however often the model runs in it."""

    def __init__(self, model: nn.Module, end_slice: Callable[[], None]) -> None:
        self._model = model
        self._end_slice = end_slice
        self._splits = SplitPoints()
        self._wrapped: list[nn.Module] = []
        self._left = 0

    def begin_step(self, splits: SplitPoints) -> None:
        if splits is not self._splits:
            self.close()
            found = (_find(self._model, splits.blocks, name) for name in splits.after)
            self._wrapped = [module for module in found if module is not None]
            for block in self._wrapped:
                # A forward hook would send the block's every call down torch's slow path.
                vars(block)["forward"] = partial(self._then_split, block.forward)
            self._splits = splits
        self._left = len(splits.after)

    def close(self) -> None:
        """Gives each wrapped module its own `forward` back."""
        while self._wrapped:
            attributes = vars(self._wrapped.pop())
            attributes["forward"] = attributes["forward"].args[0]

    def _then_split(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls a module's own `forward`, and then ends a slice if the step has a cut left."""
        output = forward(*args, **kwargs)
        if self._left:
            self._left -= 1
            self._end_slice()
        return output


def _find(model: Any, *path: str) -> nn.Module | None:
    with suppress(AttributeError):
        inner: nn.Module = unwrapped(model)
        return inner.get_submodule(".".join(path))
    return None


@contextmanager
def at_first_call(
    owner: Any,
    method: str,
    before: Callable[[], None] = lambda: None,
    after: Callable[[], None] = lambda: None,
) -> Iterator[None]:
    """Patches a method so that `before` and `after` run around its first call only."""
    original = getattr(owner, method)
    called = False

    # transformers chooses the arguments by the signature.
    @wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        nonlocal called
        if called:
            return original(*args, **kwargs)
        called = True
        before()
        output = original(*args, **kwargs)
        after()
        return output

    with patch.object(owner, method, hooked):
        yield
