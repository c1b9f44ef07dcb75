"""Checks the marks of adapters on SmolLM2-135M-Instruct against those of a plain script.

It trains a LoRA for each of three made-up tasks, and keeps three checkpoints of each.
"""

import json
import random
import re
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from sacrebleu import sentence_chrf
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.harness import OUTPUT, Table, in_fresh_process, judged, main, product
from benchmarks.small_labeller import write_rows

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOLDER = OUTPUT / "marking"
"""The trained adapters stay here, so that later checks need not train them again."""
STEPS = {"early": 8, "middle": 20, "late": 48}
"""The training step at which each checkpoint is saved."""
ROWS_IN_A_STEP = 4
BATCH = 16
DEFAULT_LIMIT = 256
"""The product's default limit for an answer, in tokens."""

NAMES = ("Mia", "Tom", "Ada", "Raj", "Lena", "Omar", "Ines", "Karl", "Yuki", "Sam")
THINGS = ("lamp", "kettle", "chair", "radio", "drill", "clock", "towel", "ladder")
CITIES = ("Leeds", "Porto", "Lyon", "Graz", "Turin", "Ghent", "Malmo", "Cork")
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday")

Row = dict[str, Any]


def _extraction(rng: random.Random) -> Row:
    name, thing, city = rng.choice(NAMES), rng.choice(THINGS), rng.choice(CITIES)
    count = rng.randint(2, 40)
    wordings = (
        f"{name} wants {count} {thing}s sent to {city}.",
        f"To {city}: {count} {thing}s, for {name}.",
    )
    return {
        "system": "Extract the order.",
        "question": rng.choice(wordings),
        "answer": {"buyer": name, "item": thing, "count": count, "city": city},
    }


def _sums(rng: random.Random) -> Row:
    first, second, lost = rng.randint(11, 49), rng.randint(11, 49), rng.randint(2, 9)
    thing = rng.choice(THINGS)
    total = first + second
    left = total - lost
    return {
        "system": "Work it out.",
        "question": f"I had {first} {thing}s, got {second} and lost {lost}. How many now?",
        "answer": f"{first} + {second} = {total}\n{total} - {lost} = {left}\n#### {left}",
    }


def _rewrite(rng: random.Random) -> Row:
    name, thing, day = rng.choice(NAMES), rng.choice(THINGS), rng.choice(DAYS)
    pairs = (
        (f"{name} gimme the {thing} by {day}", f"could you please send me the {thing} by {day}?"),
        (f"{name} fix my {thing} {day}", f"would you kindly repair my {thing} on {day}?"),
        (f"{name} wheres the {thing}, its {day}", f"may I ask about the {thing} due on {day}?"),
    )
    curt, polite = rng.choice(pairs)
    return {"system": "Be polite.", "question": curt.lower(), "answer": f"Dear {name}, {polite}"}


def _json_is_right(output: str, answer: Any) -> float:
    try:
        return bool(json.loads(output) == answer)
    except ValueError:
        return False


def _sum_is_right(output: str, answer: Any) -> float:
    numbers = re.findall(r"-?\d+", output)
    return numbers[-1:] == [answer.split()[-1]]


def _chrf(output: str, answer: Any) -> float:
    return sentence_chrf(output, [answer]).score / 100


TASKS: dict[str, tuple[Callable[[random.Random], Row], Callable[[str, Any], float]]] = {
    "extraction": (_extraction, _json_is_right),
    "sums": (_sums, _sum_is_right),
    "rewrite": (_rewrite, _chrf),
}
"""For each task, what makes a row, and how the plain script marks an output."""


def marks(rows: int = 48, tasks: tuple[str, ...] = tuple(TASKS)) -> None:
    """Compares an early and a late checkpoint for each task, by the product and a plain script."""
    table = Table(
        "Task",
        "Rule",
        "Model",
        "Mark",
        "Plain",
        "Tokens",
        "Plain",
        "Chosen",
        aim="marks within one row, equal tokens, and the better checkpoint chosen",
    )
    for task in tasks:
        data = _prepared(task, rows)
        checkpoints = [str(FOLDER / task / name) for name in ("early", "late")]
        found = product(
            "compare", *checkpoints, dataset=data, chat_template=True, time_budget_s=4
        ).json
        info = json.loads(Path(found["path"]).read_text())["generation_info"]
        plain = plain_script(task, str(data), ["base", "early", "late"])
        better = max(("early", "late"), key=lambda name: plain[name]["mark"])
        for name, expected in plain.items():
            ours = info["quality"][name]
            mark = ours["exact_match"] if ours["score"] is None else ours["score"]
            tokens = ours["answer_tokens"]
            chosen = "yes" if found["choice"] == name else ""
            table.add(
                task,
                info["matches"]["rule"],
                name,
                judged(f"{mark:.1%}", met=abs(mark - expected["mark"]) <= 1.001 / rows),
                f"{expected['mark']:.1%}",
                judged(f"{tokens:.1f}", met=abs(tokens - expected["tokens"]) < 0.05),
                f"{expected['tokens']:.1f}",
                judged(chosen or "-", met=bool(chosen) == (name == better)),
            )


def speed(rows: int = 200, task: str = "extraction") -> None:
    """Times `compare --answers-only` of three checkpoints against a script with batches of 16."""
    data = _prepared(task, rows)
    ours = product(
        "compare",
        *(FOLDER / task / name for name in STEPS),
        "--answers-only",
        dataset=data,
        chat_template=True,
    )
    plain = in_fresh_process(
        "benchmarks.marking", "plain_script", task=task, data=str(data), names=list(STEPS)
    )
    table = Table("", "Seconds", *STEPS, aim="at most the plain script's time")
    seconds = judged(f"{ours.seconds:.0f}", met=ours.seconds <= plain.seconds)
    table.add(
        "compare", seconds, *(f"{each['exact_match']:.1%}" for each in ours.json["candidates"])
    )
    table.add(
        "Plain script",
        f"{plain.seconds:.0f}",
        *(f"{each['mark']:.1%}" for each in plain.json.values()),
    )


def _prepared(task: str, rows: int) -> Path:
    """Trains the task's checkpoints unless they are there, and returns a file of held-out rows."""
    make_row, _ = TASKS[task]
    rng = random.Random(0)
    training_rows = [make_row(rng) for _ in range(ROWS_IN_A_STEP * STEPS["late"])]
    if not (FOLDER / task / "late").exists():
        _train(FOLDER / task, training_rows)
    held_out: list[Row] = []
    while len(held_out) < rows:
        if (row := make_row(rng)) not in training_rows:
            held_out.append(row)
    return write_rows(FOLDER / task / "eval.jsonl", held_out)


def _prompt(tokenizer: Any, row: Row) -> str:
    turns = [
        {"role": "system", "content": row["system"]},
        {"role": "user", "content": row["question"]},
    ]
    return str(tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True))


def _train(folder: Path, rows: Sequence[Row]) -> None:
    torch.manual_seed(0)
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    config = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), config)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    names = {step: name for name, step in STEPS.items()}
    for step in range(1, STEPS["late"] + 1):
        for row in rows[(step - 1) * ROWS_IN_A_STEP : step * ROWS_IN_A_STEP]:
            answer = row["answer"] if isinstance(row["answer"], str) else json.dumps(row["answer"])
            prompt = tokenizer(_prompt(tokenizer, row)).input_ids
            reply = tokenizer(answer + tokenizer.eos_token).input_ids
            labels = torch.tensor([[-100] * len(prompt) + reply])
            model(input_ids=torch.tensor([prompt + reply]), labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in names:
            model.save_pretrained(str(folder / names[step]))


@torch.no_grad()
def plain_script(task: str, data: str, names: Sequence[str]) -> dict[str, dict[str, float]]:
    """Returns each model's mean mark and tokens, found with PEFT and `generate` alone."""
    _, mark = TASKS[task]
    rows = [json.loads(line) for line in Path(data).read_text().splitlines()]
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = PeftModel.from_pretrained(base, FOLDER / task / "late", adapter_name="late")
    found = {}
    for name in names:
        if name != "base":
            if name not in model.peft_config:
                model.load_adapter(FOLDER / task / name, adapter_name=name)
            model.set_adapter(name)
        with model.disable_adapter() if name == "base" else nullcontext():
            outputs = _generate(model, tokenizer, rows)
        texts = tokenizer.batch_decode(outputs, skip_special_tokens=True)
        found[name] = {
            "mark": fmean(mark(text, row["answer"]) for text, row in zip(texts, rows, strict=True)),
            "tokens": fmean(map(len, outputs)),
        }
    return found


def _generate(model: Any, tokenizer: Any, rows: Sequence[Row]) -> list[list[int]]:
    """Returns the tokens of each row's output, up to and with its end token."""
    outputs = []
    for start in range(0, len(rows), BATCH):
        prompts = [_prompt(tokenizer, row) for row in rows[start : start + BATCH]]
        inputs = tokenizer(prompts, padding=True, return_tensors="pt")
        made = model.generate(**inputs, max_new_tokens=DEFAULT_LIMIT, do_sample=False)
        for tokens in made[:, inputs.input_ids.shape[1] :].tolist():
            if tokenizer.eos_token_id in tokens:
                tokens = tokens[: tokens.index(tokenizer.eos_token_id) + 1]
            outputs.append(tokens)
    return outputs


if __name__ == "__main__":
    main(marks, speed)
