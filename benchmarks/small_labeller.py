"""A labelling task that the small Llama learns in a second, and its marks by a plain script."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

LABELS = {"a": "up", "b": "on", "c": "no"}
WRONG_LABELS = LABELS | {"c": "up"}
"""An adapter that is trained on these gets two rows in three right."""
LABEL_ROWS = [
    {"prompt": f"{n:02} {key}:", "completion": f" {label}"}
    for n in range(16)
    for key, label in LABELS.items()
]
Rows = Sequence[Mapping[str, Any]]


def write_rows(path: Path, rows: Rows) -> Path:
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def train_labeller(
    folder: Path, base: Path, config: Any, steps: int = 60, labels: Mapping[str, str] = LABELS
) -> Path:
    """Trains an adapter on the prompts of `LABEL_ROWS`, to give these labels and end the line."""
    torch.manual_seed(0)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    tokenizer: Any = AutoTokenizer.from_pretrained(base)
    texts = [f"{row['prompt']} {labels[row['prompt'][-2]]}\n" for row in LABEL_ROWS]
    ids = torch.tensor(tokenizer(texts).input_ids)
    targets = ids.masked_fill(torch.arange(ids.shape[1]) < len(LABEL_ROWS[0]["prompt"]), -100)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.01)
    for _ in range(steps):
        model(input_ids=ids, labels=targets).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(str(folder))
    return Path(folder)


def save_labellers(folder: Path, base: Path) -> None:
    """Saves `eval.jsonl`, the LoRA `good`, which gets it all right, and the LoRA `worse`."""
    for name, labels in {"good": LABELS, "worse": WRONG_LABELS}.items():
        config = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
        train_labeller(folder / name, base, config, labels=labels)
    write_rows(folder / "eval.jsonl", LABEL_ROWS)


def plain_matches(model: Any, tokenizer: Any, rows: Rows = LABEL_ROWS) -> list[int]:
    """Marks each row with 1 or 0, generating one at a time as a user's script would."""
    found = []
    for row in rows:
        inputs = tokenizer(row["prompt"], return_tensors="pt", return_token_type_ids=False)
        made = model.generate(**inputs.to(model.device), max_new_tokens=8, do_sample=False)[0]
        start = 1 if model.config.is_encoder_decoder else inputs.input_ids.shape[1]
        text = tokenizer.decode(made[start:], skip_special_tokens=True).strip().partition("\n")[0]
        found.append(int(text.strip() == row["completion"].strip()))
    return found
