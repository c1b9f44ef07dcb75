"""These tests need a CUDA device. `make test-gpu` gives them the pretend one, with two cards.

They also run on a real card, but for those that change the pretend one.
"""

import gc
import os

import pytest
import torch


@pytest.fixture(autouse=True, scope="session")
def cuda():
    if not torch.cuda.is_available():
        pytest.skip(os.environ.get("NO_PRETEND_CUDA", "there is no CUDA device: make test-gpu"))
    # cuBLAS keeps a workspace from its first product on.
    torch.ones(2, 2, device="cuda") @ torch.ones(2, 2, device="cuda")


@pytest.fixture
def cards():
    """The two pretend cards, whose free memory, speed and age a test may change."""
    if not hasattr(torch.cuda, "pretend_card") or torch.cuda.device_count() != 2:
        pytest.skip("needs two pretend cards")
    both = [torch.cuda.pretend_card(index) for index in range(2)]
    before = [(card.taken_by_others, card.kernel_seconds, card.major) for card in both]
    yield both
    for card, values in zip(both, before, strict=True):
        card.taken_by_others, card.kernel_seconds, card.major = values


@pytest.fixture
def leave_free(cards):
    """Lets other programs take all of a card's free memory but this many bytes."""

    def leave(size, index=0):
        gc.collect()
        torch.cuda.empty_cache()
        cards[index].taken_by_others = cards[index].capacity - cards[index].allocated - size

    return leave


@pytest.fixture
def experiment(experiment):
    return lambda *args, **settings: experiment(*args, **{"device": "auto"} | settings)


@pytest.fixture
def scoring(scoring):
    return [flag for flag in scoring if flag != "--set=device=cpu"]
