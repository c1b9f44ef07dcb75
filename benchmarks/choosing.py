"""Trains a LoRA and an IA3 on the default model, chooses with `compare`, and checks its losses."""

import json
import random
from typing import Any

import torch
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.common import OUTPUT, fresh_process, print_table

MODEL = "HuggingFaceTB/SmolLM2-135M"
FOLDER = OUTPUT / "choosing"
CONFIGS = {
    "lora": (LoraConfig(task_type="CAUSAL_LM"), 2e-3),
    "ia3": (IA3Config(task_type="CAUSAL_LM"), 1e-2),
}
MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")


def dates(count: int, rng: random.Random) -> list[dict[str, str]]:
    days = [(rng.randint(1900, 2030), rng.randint(1, 12), rng.randint(1, 28)) for _ in range(count)]
    return [
        {"prompt": f"Rewrite {d} {MONTHS[m - 1]} {y}:", "completion": f" {y}-{m:02}-{d:02}"}
        for y, m, d in days
    ]


def loss_of(model: Any, tokenizer: Any, row: dict[str, str]) -> tuple[torch.Tensor, int]:
    """transformers' own loss with the prompt masked, and the number of answer tokens."""
    ids = torch.tensor([tokenizer(row["prompt"] + row["completion"]).input_ids])
    labels, start = ids.clone(), len(tokenizer(row["prompt"]).input_ids)
    labels[0, :start] = -100
    return model(input_ids=ids, labels=labels).loss, ids.shape[1] - start


def load_base() -> Any:
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


def main() -> None:
    rng, tokenizer = random.Random(0), AutoTokenizer.from_pretrained(MODEL)
    train, held_out, plain = dates(40, rng), dates(100, rng), {}
    for name, (config, rate) in CONFIGS.items():
        torch.manual_seed(0)
        model = get_peft_model(load_base(), config)
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=rate)
        for row in train:
            loss_of(model, tokenizer, row)[0].backward()
            optimizer.step()
            optimizer.zero_grad()
        model.save_pretrained(str(FOLDER / name))
        saved = PeftModel.from_pretrained(load_base(), FOLDER / name).eval()
        with torch.no_grad():
            losses = [loss_of(saved, tokenizer, row) for row in held_out]
        plain[name] = sum(float(loss) * n for loss, n in losses) / sum(n for _, n in losses)
    (data := FOLDER / "eval.jsonl").write_text("".join(json.dumps(row) + "\n" for row in held_out))
    found, _ = fresh_process(
        "run.py", "compare", *(FOLDER / name for name in CONFIGS), f"--set=dataset={data}", "--json"
    )
    rows = ([c["name"], c["answer_loss"], f"{plain[c['name']]:.6f}"] for c in found["candidates"])
    print_table(["Adapter", "compare", "Plain script"], rows)
    print(f"\n{found['advice']}")


if __name__ == "__main__":
    main()
