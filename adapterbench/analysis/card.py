"""What a GPU needs in memory beyond the tensors. These are allowances, not exact counts."""

from adapterbench.files import MIB

# PEFT's published peaks of reserved memory lie 5% to 10% above the tensors.
RESERVE_SHARE = 0.12
# The context, with the kernels that cuBLAS and cuDNN load. It is assumed, and was not measured.
CONTEXT_BYTES = 600 * MIB


def on_a_card(parts: dict[str, int]) -> dict[str, int]:
    """Returns the parts in bytes, with the allocator's reserve and the GPU's context added."""
    reserve = round(RESERVE_SHARE * sum(parts.values()))
    return parts | {"allocator_reserve": reserve, "context": CONTEXT_BYTES}
