import pytest
import torch

from adapterbench.engines.transformers.passes.untimed import untimed


@pytest.mark.parametrize("width", [48, 1024, 5000])
def test_an_8_bit_product_keeps_every_integer(width):
    """At the largest width, the sums are past what float32 holds exactly."""
    torch.manual_seed(0)
    rows, weights = (torch.randint(100, 128, (n, width), dtype=torch.int8) for n in (3, 8))
    with untimed():
        product = torch._int_mm(-rows, weights.T)
    assert product.dtype == torch.int32
    assert torch.equal(product.long(), -rows.long() @ weights.T.long())
