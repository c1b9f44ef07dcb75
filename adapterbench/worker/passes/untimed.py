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
    # They have other shapes than the timed calls, and would compile again.
    with torch.compiler.set_stance("force_eager"), patch("torch._int_mm", _int8_product):
        yield


def _int8_product(rows: Tensor, weights: Tensor) -> Tensor:
    """The same integers as torch's, whose kernel takes 50 times as long on a CPU without VNNI."""
    if rows.device.type != "cpu" or len(rows) == 1:
        return _INT_MM(rows, weights)
    pieces = zip(rows.split(_EXACT_TERMS, 1), weights.split(_EXACT_TERMS), strict=True)
    first, *others = (torch.mm(left.float(), right.float()).int() for left, right in pieces)
    return sum(others, first)
