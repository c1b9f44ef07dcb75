"""A small Llama with a byte tokenizer, and experiments on it. Its steps are bound by Python."""

import json
from pathlib import Path
from typing import Any

LORA = {"peft_type": "LORA", "r": 8, "lora_alpha": 16, "target_modules": ["q_proj", "v_proj"]}
DORA = LORA | {"use_dora": True}
PREFIX = {"peft_type": "PREFIX_TUNING", "num_virtual_tokens": 20}
PROMPTS = {"short": ["Why is that so?"], "medium": ["Tell me more. " * 4], "long": ["Go on. " * 18]}


def save_small_model(folder: Path, **shape: Any) -> Path:
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    alphabet = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)
    sizes: dict[str, Any] = {
        "vocab_size": len(alphabet),
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "bos_token_id": 0,
        "eos_token_id": 0,
        "tie_word_embeddings": True,
    }
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(**sizes | shape)).save_pretrained(folder)
    return folder


def write_experiment(
    folder: Path,
    model: Path | str,
    adapter: dict[str, Any] = LORA,
    prompts: dict[str, list[str]] = PROMPTS,
    **settings: Any,
) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    params = {"model_id": str(model), "prompts_file": "prompts.json", **settings}
    files = {"adapter_config": adapter, "prompts": prompts, "benchmark_params": params}
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder
