"""Reads a trained adapter's tensors, and loads them into a PEFT model."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from peft.utils import load_peft_weights

from adapterbench.errors import InputError, first_line
from adapterbench.experiment.adapter import AdapterSpec
from adapterbench.experiment.jsonfile import label

Shapes = dict[str, tuple[int, ...]]


class SavedShapes:
    """The shapes of trained tensors. Each file is read once, however often it is asked about."""

    def __init__(self) -> None:
        self._by_file: dict[Path, Shapes] = {}

    def of(self, spec: AdapterSpec) -> Shapes:
        """Empty for a fresh adapter. Raises `InputError` for a damaged file."""
        if not (spec.weights and spec.weights_at_hand):
            return {}
        if spec.weights not in self._by_file:
            self._by_file[spec.weights] = _read_shapes(spec.weights)
        return self._by_file[spec.weights]

    def of_sound(self, specs: Iterable[AdapterSpec]) -> Iterator[Shapes]:
        """A damaged file is passed over here, and reported when its arm is built."""
        for spec in specs:
            with suppress(InputError):
                yield self.of(spec)


def _read_shapes(file: Path) -> Shapes:
    try:
        # PEFT unpickles a .bin with weights_only, so it cannot run code.
        weights = load_peft_weights(str(file.parent), device="cpu")
        shapes = {key: tuple(tensor.shape) for key, tensor in weights.items()}
    except Exception as error:
        raise InputError(
            f"{label(file)}: not a file of plain tensors ({type(error).__name__}). Save the "
            "adapter again, or fetch it with `git lfs pull` if this is a pointer."
        ) from error
    if not any(map(math.prod, shapes.values())):
        raise InputError(
            f"{label(file)}: holds no tensors. Save the adapter again, or remove the file."
        )
    return shapes


def load_weights(model: Any, spec: AdapterSpec, autocast: bool) -> None:
    assert spec.weights
    file = label(spec.weights)
    try:
        outcome = model.load_adapter(
            str(spec.weights.parent),
            "default",
            is_trainable=True,
            torch_device="cpu",
            autocast_adapter_dtype=autocast,
        )
    except (RuntimeError, KeyError, ValueError) as error:
        raise InputError(
            f"{file}: does not fit this base and config: {first_line(error)} Set model_id to the "
            "model that it was trained on."
        ) from error
    # With a resized vocabulary, PEFT saves a second copy of these under a name that it never reads.
    unexpected = [key for key in outcome.unexpected_keys if ".modules_to_save." not in key]
    for keys, problem in (
        (unexpected, "of its tensors load into nothing"),
        (outcome.missing_keys, "of the adapter's tensors are missing"),
    ):
        if keys:
            raise InputError(
                f"{file}: {len(keys)} {problem}, such as {keys[0]}. Use the config and the base "
                "that it was saved with."
            )
