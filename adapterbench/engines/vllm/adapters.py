"""Makes the folder that vLLM loads for an adapter, or says what vLLM would refuse or ignore."""

import re
from pathlib import Path

from adapterbench.engines.transformers.arms.lora_pairs import write_lora
from adapterbench.engines.transformers.tasks.text_generation import TextGeneration
from adapterbench.engines.vllm import beyond_vllm, check_adapter
from adapterbench.errors import raise_all
from adapterbench.experiment.adapter import AdapterSpec
from adapterbench.experiment.arms import ArmSpec
from adapterbench.hub import model_config
from adapterbench.schema.events import Report
from adapterbench.schema.generation import AdapterInfo

_OF_A_LORA = re.compile(r"\.lora_(A\.weight|B\.weight|embedding_[AB])$")
# Beside a LoRA on the embeddings or on the head, PEFT saves the base's own, which vLLM skips.
_OF_THE_BASE = re.compile(r"\.base_layer\.weight$")
_WITHOUT_LORA = ("gpt2",)


def lora_folder(base: TextGeneration, arm: ArmSpec, folder: Path, report: Report) -> AdapterInfo:
    """Writes the arm's LoRA into `folder`, and returns its description. `base` needs no weights."""
    assert arm.adapter
    require_loadable(base, arm.adapter)
    return write_lora(base, arm, folder, report)


def require_loadable(base: TextGeneration, spec: AdapterSpec) -> None:
    raise_all(check_adapter(spec))
    config = model_config(base.experiment.model, base.revision)
    if config.get("model_type") in _WITHOUT_LORA:
        raise beyond_vllm(spec, "target_modules", f"a LoRA on a {config['model_type']}")
    if base.has_another_vocabulary:
        raise beyond_vllm(spec, "target_modules", "a LoRA with a vocabulary of another size")
    for key in base.saved.of(spec):
        if not (_OF_A_LORA.search(key) or _OF_THE_BASE.search(key)):
            raise beyond_vllm(spec, "target_modules", f"an adapter that holds {key}")
