"""Checks that `compare` scores adapters as a plain script does, times them fairly, and scales."""

import random
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.harness import (
    DEFAULT_EXPERIMENT,
    DEFAULT_MODEL,
    OUTPUT,
    Table,
    command_line,
    judged,
    main,
    overhead_text,
    product,
    repeats,
    scratch_suite,
)
from benchmarks.small_labeller import write_rows
from benchmarks.small_model import save_small_model

FOLDER = OUTPUT / "choosing"
"""The trained adapters stay here, and later calls use them again."""
MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
Row = dict[str, str]


def losses(trained_on: int = 40, held_out: int = 100) -> None:
    """Trains a LoRA and an IA3 to rewrite dates, and checks the losses that `compare` gives."""
    rng = random.Random(0)
    training_rows, test_rows = _dates(trained_on, rng), _dates(held_out, rng)
    _train(FOLDER / "lora", LoraConfig(task_type="CAUSAL_LM"), training_rows, learning_rate=2e-3)
    _train(FOLDER / "ia3", IA3Config(task_type="CAUSAL_LM"), training_rows, learning_rate=1e-2)
    data = write_rows(FOLDER / "eval.jsonl", test_rows)
    found = product("compare", FOLDER / "lora", FOLDER / "ia3", dataset=data).json
    table = Table("Adapter", "compare", "Plain script")
    for each in found["candidates"]:
        plain = _plain_loss(FOLDER / each["name"], test_rows)
        table.add(each["name"], each["answer_loss"], f"{plain:.6f}")
    print(f"\n{found['advice']}")


def _dates(count: int, rng: random.Random) -> list[Row]:
    days = [(rng.randint(1900, 2030), rng.randint(1, 12), rng.randint(1, 28)) for _ in range(count)]
    return [
        {"prompt": f"Rewrite {d} {MONTHS[m - 1]} {y}:", "completion": f" {y}-{m:02}-{d:02}"}
        for y, m, d in days
    ]


def _train(folder: Path, config: Any, rows: list[Row], learning_rate: float) -> None:
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    torch.manual_seed(0)
    model = get_peft_model(_load_base(), config)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=learning_rate)
    for row in rows:
        loss, _ = _answer_loss(model, tokenizer, row)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(str(folder))


def _plain_loss(folder: Path, rows: list[Row]) -> float:
    """Returns a saved adapter's mean loss over all the answer tokens."""
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    model = PeftModel.from_pretrained(_load_base(), folder).eval()
    with torch.no_grad():
        found = [_answer_loss(model, tokenizer, row) for row in rows]
    return sum(float(loss) * tokens for loss, tokens in found) / sum(tokens for _, tokens in found)


def _answer_loss(model: Any, tokenizer: Any, row: Row) -> tuple[torch.Tensor, int]:
    """Returns transformers' own loss with the prompt masked, and the number of answer tokens."""
    ids = torch.tensor([tokenizer(row["prompt"] + row["completion"]).input_ids])
    start = len(tokenizer(row["prompt"]).input_ids)
    labels = ids.clone()
    labels[0, :start] = -100
    return model(input_ids=ids, labels=labels).loss, ids.shape[1] - start


def _load_base() -> Any:
    return AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)


def copy(runs: int = 5) -> None:
    """Compares the default LoRA with itself."""
    table = Table("Change", "Verdict", aim="within 1 point, in four runs of five")
    for _ in repeats(runs):
        found = product("compare", DEFAULT_EXPERIMENT, DEFAULT_EXPERIMENT, seed=42).json
        second = found["candidates"][1]
        change = judged(overhead_text(second, "change"), met=abs(second["change_pct"]) <= 1)
        table.add(change, second["verdict"])


def checkpoints(count: int = 30, rows: Sequence[int] = (200, 200_000)) -> None:
    """Times `compare` on many checkpoints of the small model, with data sets of these sizes."""
    aim = "progress within 10 s, and at most 1.5 times the wall time of the first row"
    with scratch_suite() as suite:
        base = AutoModelForCausalLM.from_pretrained(save_small_model(suite / "base"))
        model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
        for step in range(1, count + 1):
            model.save_pretrained(str(suite / f"out/checkpoint-{step}"))
        table = Table("Rows", "First progress, s", "Wall, s", aim=aim)
        walls = []
        for size in rows:
            examples = [{"prompt": f"Say {n:06}:", "completion": " yes"} for n in range(size)]
            write_rows(suite / "data.jsonl", examples)
            progress_s, wall_s = _time_compare(suite)
            walls.append(wall_s)
            table.add(
                f"{size:,}",
                judged(f"{progress_s:.1f}", met=progress_s <= 10),
                judged(f"{wall_s:.0f}", met=wall_s <= 1.5 * walls[0]),
            )


def _time_compare(suite: Path) -> tuple[float, float]:
    """Returns the seconds to the first line of progress, and to the end."""
    command = command_line(
        "compare", "out", dataset="data.jsonl", num_inference_runs=1, max_new_tokens=4
    )
    started, pipe = time.monotonic(), subprocess.PIPE
    with subprocess.Popen(command, cwd=suite, stdout=pipe, stderr=pipe) as run:
        assert run.stderr
        first_line = run.stderr.readline()
        progress_s = time.monotonic() - started
        stdout, stderr = run.communicate()
    if run.returncode:
        raise SystemExit((first_line + stderr + stdout)[-1500:].decode(errors="replace"))
    return progress_s, time.monotonic() - started


if __name__ == "__main__":
    main(losses, copy, checkpoints)
