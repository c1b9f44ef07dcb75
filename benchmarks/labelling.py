"""A made-up labelling task, adapters trained on it, and their forms by plain PEFT.

Run as a program, it trains the adapter of experiments/lora/labeller-r8.
"""

import itertools
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import torch
import transformers as hf

from benchmarks.harness import ROOT, main
from benchmarks.small_labeller import write_rows

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_COMPLAINTS = {
    "billing": ["I was charged twice for", "The invoice is wrong for", "I want my money back for"],
    "shipping": ["The courier lost", "Nobody has delivered", "I still wait for the parcel with"],
    "repair": ["Smoke comes out of", "There is a crack in", "I cannot switch on"],
    "account": ["I cannot log in to order", "Reset my password so I can see", "My profile hides"],
}
_THINGS = ["lamp", "kettle", "printer", "radio", "drill", "fan", "toaster", "heater", "clock"]
_ENDINGS = [".", " again.", ". Please help.", ", sadly."]
_RANK, _BATCH = 16, 6
Row = dict[str, list[dict[str, str]]]


def rows() -> list[Row]:
    found = [
        [("system", "Label it."), ("user", f"{start} my {thing}{ending}"), ("assistant", label)]
        for label, starts in _COMPLAINTS.items()
        for start, thing, ending in itertools.product(starts, _THINGS, _ENDINGS)
    ]
    random.Random(0).shuffle(found)
    return [{"messages": [{"role": r, "content": c} for r, c in turns]} for turns in found]


def load(name: str | Path = MODEL, bits: int | None = None) -> Any:
    kind = {"load_in_4bit": bits == 4, "load_in_8bit": bits == 8, "bnb_4bit_quant_type": "nf4"}
    packing = {"quantization_config": hf.BitsAndBytesConfig(**kind)} if bits else {}
    return hf.AutoModelForCausalLM.from_pretrained(
        name, dtype="float32", device_map="cpu", **packing
    )


def _prompts(tokenizer: Any, chosen: list[Row]) -> list[str]:
    asked = [row["messages"][:-1] for row in chosen]
    return list(tokenizer.apply_chat_template(asked, tokenize=False, add_generation_prompt=True))


def train(
    kind: str, folder: Path, chosen: list[Row], early: int = 0, lr: float = 5e-4, **fields: Any
) -> None:
    """Trains and saves an adapter, and the checkpoint of any `early` step as `FOLDER-early`."""
    torch.manual_seed(0)
    options: Any = {"task_type": "CAUSAL_LM", "target_modules": "all-linear", "r": _RANK} | fields
    config = (
        peft.MissConfig(**options) if kind == "miss" else peft.LoraConfig(**options, lora_alpha=32)
    )
    model: Any = peft.get_peft_model(load(bits=4 if kind == "qlora" else None), config)
    tokenizer: Any = hf.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=lr)
    for step, start in enumerate(range(0, len(chosen), _BATCH), 1):
        batch = chosen[start : start + _BATCH]
        answers = [row["messages"][-1]["content"] + tokenizer.eos_token for row in batch]
        texts = list(map(str.__add__, _prompts(tokenizer, batch), answers))
        inputs = tokenizer(texts, padding=True, return_tensors="pt")
        lengths = torch.tensor([len(ids) for ids in tokenizer(answers).input_ids])
        kept = int(lengths.max())
        labels = inputs.input_ids[:, -kept:].masked_fill(
            torch.arange(kept, 0, -1) > lengths[:, None], -100
        )
        logits = model(**inputs, logits_to_keep=kept + 1).logits[:, :-1]
        torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == early:
            model.save_pretrained(f"{folder}-early")
    model.save_pretrained(str(folder))


@torch.no_grad()
def right_answers(model: Any, chosen: list[Row], reader: str | Path = MODEL) -> int:
    if getattr(model, "is_loaded_in_8bit", False) and len(chosen) > 1:
        # Its answer to one row would depend on the others in the batch.
        return sum(right_answers(model, [row], reader) for row in chosen)
    tokenizer: Any = hf.AutoTokenizer.from_pretrained(reader, padding_side="left")
    inputs = tokenizer(_prompts(tokenizer, chosen), padding=True, return_tensors="pt")
    made = model.eval().generate(**inputs, max_new_tokens=4, do_sample=False)
    given = tokenizer.batch_decode(made[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    expected = (row["messages"][-1]["content"] for row in chosen)
    return sum(text.strip() == label for text, label in zip(given, expected, strict=True))


def plain_form(name: str, folder: Path, trained_in_4_bits: bool, scratch: Path) -> Any:
    """Builds a form of the adapter as a script that knows nothing of adapterbench would."""

    def on(base: Any, adapter: Path = folder) -> Any:
        return peft.PeftModel.from_pretrained(base, adapter)

    def merged_then(bits: int) -> Any:
        on(load()).merge_and_unload().save_pretrained(scratch / "merged")
        return load(scratch / "merged", bits)

    def converted(rank: int) -> Any:
        peft.save_as_lora(scratch / "lora", on(load()), rank)
        return on(load(bits=own_bits), scratch / "lora")

    own_bits = 4 if trained_in_4_bits else None
    forms: dict[str, Callable[[], Any]] = {
        "adapter": lambda: on(load(bits=own_bits)),
        "merged": lambda: on(load()).merge_and_unload(),
        "merged-8bit": lambda: merged_then(8),
        "merged-4bit": lambda: merged_then(4),
        "adapter-on-4bit": lambda: on(load(bits=4)),
        "merged-into-4bit": lambda: on(load(bits=4)).merge_and_unload(),
        "merged-dequantized": lambda: on(load(bits=4).dequantize()).merge_and_unload(),
        "lora": lambda: converted(32),
    }
    return forms[name]() if name in forms else converted(int(name.removeprefix("rank-")))


def labeller() -> None:
    """Trains the adapter of experiments/lora/labeller-r8 again, and overwrites its files."""
    folder = ROOT / "experiments" / "lora" / "labeller-r8"
    train("lora", folder, rows()[:300], lr=2e-3, r=8, target_modules=["q_proj", "v_proj"])
    (folder / "README.md").unlink()
    write_rows(folder / "eval.jsonl", rows()[300:400])


if __name__ == "__main__":
    main(labeller)
