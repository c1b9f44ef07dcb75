"""`fit` against the peaks of plain training loops, and on shapes too large for this machine."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import torch

from adapterbench.commands.fit.command import of_experiment
from adapterbench.commands.fit.events import Predicted
from adapterbench.commands.fit.passes import fit
from adapterbench.experiment.loading import load_one
from benchmarks.common import print_table, watched_run
from benchmarks.small_model import DORA, LORA, PREFIX, write_experiment
from benchmarks.training import plain_peak_mb, tensor_peak_mb

SMOL, GPT2, T5 = "HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2", "google/flan-t5-small"
BERT = "distilbert/distilbert-base-uncased"
METHODS: dict[str, dict[str, Any]] = {
    "LoRA": {"peft_type": "LORA", "r": 8},
    "LoRA, all layers": LORA | {"r": 32, "target_modules": "all-linear"},
    "LoRA, classifier": LORA | {"target_modules": ["q_lin", "v_lin"], "task_type": "SEQ_CLS"},
    "DoRA": DORA,
    "IA3": {"peft_type": "IA3"},
    "Prefix tuning": PREFIX,
    "LoKr": {"peft_type": "LOKR", "target_modules": ["q_proj", "v_proj"]},
}
# The job, model, method, batch size, tokens in a row, and checkpointing.
CASES = [
    ("training", SMOL, "LoRA", 1, 128, False),
    ("training", SMOL, "LoRA", 1, 512, False),
    ("training", SMOL, "LoRA", 2, 256, True),
    ("training", SMOL, "LoRA, all layers", 2, 64, False),
    ("training", SMOL, "DoRA", 2, 128, False),
    ("training", SMOL, "IA3", 1, 256, True),
    ("training", SMOL, "Prefix tuning", 4, 32, False),
    ("training", SMOL, "LoKr", 1, 128, False),
    ("full_training", SMOL, "LoRA", 1, 128, False),
    ("training", GPT2, "LoRA", 4, 128, False),
    ("full_training", GPT2, "LoRA", 2, 256, True),
    ("training", T5, "LoRA", 4, 64, False),
    ("training", BERT, "LoRA, classifier", 8, 128, False),
    ("inference", SMOL, "LoRA", 4, 512, False),
    ("inference", T5, "LoRA", 8, 256, False),
]
LLAMA = {"model_type": "llama", "vocab_size": 128256, "num_key_value_heads": 8, "dtype": "bfloat16"}
SHAPES = {
    "3B": {"hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 28}
    | {"num_attention_heads": 24, "tie_word_embeddings": True},
    "70B": {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    | {"num_attention_heads": 64},
}


def predicted(folder: Path) -> dict[str, Any]:
    events: list[Any] = []
    fit(of_experiment(load_one(folder)), events.append)
    return {event.job: event.prediction for event in events if isinstance(event, Predicted)}


def measured(job: str, name: str, method: str, rows: int, tokens: int, checkpoint: bool) -> float:
    import transformers
    from peft import get_peft_config, get_peft_model

    kinds = {T5: ("Seq2SeqLM", "SEQ_2_SEQ_LM"), BERT: ("SequenceClassification", "SEQ_CLS")}
    kind, task_type = kinds.get(name, ("CausalLM", "CAUSAL_LM"))
    model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(name, dtype=torch.float32)
    if job != "full_training":
        model = get_peft_model(model, get_peft_config(METHODS[method] | {"task_type": task_type}))
    ids = torch.randint(5, 1000, (rows, tokens))
    if job == "inference":
        length = {"min_new_tokens": 16, "max_new_tokens": 16}
        return tensor_peak_mb(model, lambda: model.eval().generate(input_ids=ids, **length))
    labels = ids[:, 0] % 2 if name == BERT else ids
    return plain_peak_mb(model, ids, labels=labels, gradient_checkpointing=checkpoint)


def cases(top: Path) -> None:
    headings = ["Job", "Model", "Method", "Batch", "Tokens", "Checkpointing"]
    print_table([*headings, "fit, MiB", "Measured", "Error"], [])
    for case in CASES:
        job, name, method, rows, tokens, checkpoint = case
        settings: dict[str, Any] = {"sequence_length": tokens, "prompt_tokens": tokens}
        folder = write_experiment(
            top / "case",
            name,
            METHODS[method],
            batch_size=rows,
            gradient_checkpointing=checkpoint,
            **settings,
        )
        ours, real = predicted(folder)[job].peak_mb, measured(*case)
        what = [job.removeprefix("full_"), name.split("/")[1], "Full" if "full" in job else method]
        cells = [*what, rows, tokens, "on" * checkpoint, f"{ours:,.0f}", f"{real:,.0f}"]
        print("| " + " | ".join(map(str, cells)) + f" | {ours / real - 1:+.1%} |", flush=True)


def large(top: Path) -> None:
    for name, shape in SHAPES.items():
        (top / name).mkdir()
        (top / name / "config.json").write_text(json.dumps(LLAMA | shape))
    settings: dict[str, Any] = {"device": "cuda", "batch_size": 4, "sequence_length": 768}
    for method, adapter in (("LoRA", LORA), ("DoRA", DORA)):
        folder = write_experiment(top / method, top / "3B", adapter | {"r": 32}, **settings)
        for job, found in predicted(folder).items():
            parts = {part: round(mib * 2**20 / 1e9, 1) for part, mib in found.parts.items()}
            print(f"3B, {method}, {job}: {found.peak_mb * 2**20 / 1e9:.1f} GB, {parts}", flush=True)
    folder = write_experiment(top / "large", top / "70B", device="cuda", sequence_length=2048)
    for options in ([], ["--memory", "80"]):
        seconds, mib = watched_run("fit", folder, *options, cwd=top)
        print(f"70B {' '.join(options)}: {seconds:.0f} s and {mib:,.0f} MiB of RAM", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["cases", "large"])
    check = {"cases": cases, "large": large}[parser.parse_args().check]
    with tempfile.TemporaryDirectory() as top:
        check(Path(top))


if __name__ == "__main__":
    main()
