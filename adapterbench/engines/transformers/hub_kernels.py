"""Keeps libraries from downloading kernels from the model hub, and running them, unasked.

transformers does that for any model on a GPU, and bitsandbytes on some CPUs and on MPS.
"""

import logging
import os
from contextlib import AbstractContextManager
from importlib.util import find_spec
from unittest.mock import patch

_SWITCH = "USE_HUB_KERNELS"


def hub_kernels_in_transformers(wanted: bool) -> AbstractContextManager[object]:
    """Returns a context in which transformers loads models with hub kernels, or without."""
    return patch.dict(os.environ, {_SWITCH: "YES" if wanted else "NO"})


def refuse_hub_kernels_in_bitsandbytes() -> None:
    """Makes kernel downloads fail from now on, so that bitsandbytes uses its own kernels."""
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    if find_spec("kernels"):
        patch("kernels.get_kernel", side_effect=LookupError).start()
