"""Configures bitsandbytes, and decides whether a worker may import it.

PEFT would import it for any adapter. That takes over a second, and on some CPUs it downloads a
kernel and runs it.
"""

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from transformers import BitsAndBytesConfig

from adapterbench.engines.transformers.hub_kernels import refuse_hub_kernels_in_bitsandbytes
from adapterbench.experiment.experiment import Experiment
from adapterbench.hub import model_config
from adapterbench.settings.config import BenchmarkConfig
from adapterbench.settings.forms import QUANTIZING
from adapterbench.worker.process import is_worker

_NAME = "bitsandbytes"


def quantization_config(
    settings: BenchmarkConfig, dtype: Any, unquantized: list[str] | None = None
) -> BitsAndBytesConfig:
    compute = settings.bnb_4bit_compute_dtype
    return BitsAndBytesConfig(
        load_in_4bit=settings.use_4bit,
        load_in_8bit=settings.use_8bit,
        llm_int8_skip_modules=unquantized,
        bnb_4bit_quant_type=settings.bnb_4bit_quant_type,
        bnb_4bit_use_double_quant=settings.bnb_4bit_use_double_quant,
        bnb_4bit_compute_dtype=dtype if compute == "auto" else getattr(torch, compute),
    )


def admit_bitsandbytes(experiment: Experiment) -> None:
    """Imports bitsandbytes in a worker that may need it, and blocks it in any other worker."""
    if not is_worker() or _NAME in sys.modules or not find_spec(_NAME):
        return
    if not _may_need_it(experiment):
        sys.modules[_NAME] = None  # type: ignore[assignment]
        return
    if not experiment.settings.use_kernels:
        refuse_hub_kernels_in_bitsandbytes()
    import_module(_NAME)


def import_what_peft_will() -> None:
    """Imports PEFT's bitsandbytes layers early, so that no adapter is billed for their memory."""
    from peft.import_utils import is_bnb_available

    if is_bnb_available():
        import_module("peft.tuners.lora.bnb")


def _may_need_it(experiment: Experiment) -> bool:
    settings = experiment.settings
    inits = (str(spec.config.get("init_lora_weights")) for spec in experiment.adapters)
    if settings.quantized or "loftq" in inits or settings.optimizer.endswith("bit"):
        return True
    if any(arm.transform in QUANTIZING for arm in experiment.arms):
        return True
    # A pipeline's index does not say which of its models are quantized.
    config = model_config(experiment.model, settings.revision)
    return "quantization_config" in config or "_class_name" in config
