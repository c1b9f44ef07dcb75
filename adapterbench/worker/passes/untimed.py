"""Calls whose output counts, and whose time does not."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch import Tensor

_INT_MM = torch._int_mm
# A sum of this many products of 8-bit numbers is exact in float32.
_EXACT_TERMS = 2**24 // 128**2


@contextmanager
def untimed() -> Iterator[None]:
    """Runs the body uncompiled, and with a faster 8-bit product that gives the same result."""
    # These calls have other shapes than the timed ones, and would compile again.
    with torch.compiler.set_stance("force_eager"), patch("torch._int_mm", _int8_product):
        yield


def _int8_product(rows: Tensor, weights: Tensor) -> Tensor:
    """Returns the same integers as `torch._int_mm`, but computes them in float32 on a CPU.

    torch's own kernel takes 50 times as long on a CPU without VNNI.
    """
    if rows.device.type != "cpu" or len(rows) == 1:
        return _INT_MM(rows, weights)
    pieces = zip(rows.split(_EXACT_TERMS, 1), weights.split(_EXACT_TERMS), strict=True)
    first, *others = (torch.mm(left.float(), right.float()).int() for left, right in pieces)
    return sum(others, first)
