"""llama.cpp on the default model: does it compute what PEFT does, and does its overhead repeat?"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import torch

from adapterbench.engines.llama_cpp.deployment import in_llama_cpp
from adapterbench.experiment.experiment import Experiment
from adapterbench.experiment.loading import load_one
from adapterbench.settings.layers import Layer
from adapterbench.stats.change import Change
from adapterbench.views.text import change_text, percent
from benchmarks.common import DEFAULT_EXPERIMENT, fresh_process, print_table

MODEL = "HuggingFaceTB/SmolLM2-135M"
TEXTS = ["The tide rises twice a day because", "Write a list of three rivers in Peru and say why"]


def served(folder: Path, **settings: Any) -> Experiment:
    return load_one(folder, [Layer("benchmark", {"engine": "llama.cpp", **settings})])


def agreement(folder: Path) -> None:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    tokenizer, base = (
        AutoTokenizer.from_pretrained(MODEL),
        AutoModelForCausalLM.from_pretrained(MODEL),
    )
    lora = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model: Any = get_peft_model(base.float(), lora)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    for number in range(10):
        ids = tokenizer(f"ARR, THE TIDE BE HIGH AT {number} BELLS", return_tensors="pt").input_ids
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.eval().save_pretrained(folder)
    prompts = [ids[:n] for ids in tokenizer(TEXTS).input_ids for n in range(1, len(ids) + 1)]

    @torch.no_grad()
    def predict() -> list[Any]:
        return [model(torch.tensor([ids])).logits[0, -1].log_softmax(-1) for ids in prompts]

    adapted, rows = predict(), []
    with model.disable_adapter():
        plain = predict()
    for kind in ("f16", "q8_0"):
        with in_llama_cpp(served(folder, gguf_type=kind), lambda event: None) as deployment:
            found = [deployment.server.log_probabilities(0, ids) for ids in prompts]
        apart = (
            fmean(
                abs(v - float(row[t]))
                for top, row in zip(found, side, strict=True)
                for t, v in top.items()
            )
            for side in (adapted, plain)
        )
        rows.append([kind, *(f"{value:.4f}" for value in apart)])
    print(f"Mean difference in nats, over the five likeliest tokens at {len(prompts)} places:")
    print_table(["Base", "From PEFT with the LoRA", "From the base"], rows)


def one_after_the_other(budget: float) -> float:
    """The same prompts in one server, first for the base and then for the adapter."""
    with in_llama_cpp(served(DEFAULT_EXPERIMENT), lambda event: None) as deployment:
        server, groups = deployment.server, list(deployment.requests.values())

        def one_round(arm: str, number: int) -> list[float]:
            requests = (group[number % len(group)].payload for group in groups)
            return [sum(server.complete(deployment.arms[arm], each).times) for each in requests]

        for adapter in deployment.arms.values():
            server.complete(adapter, groups[0][0].payload)
        base, end = list[list[float]](), time.monotonic() + budget / 2
        while time.monotonic() < end:
            base.append(one_round("base", len(base)))
        adapted = [one_round("adapter", number) for number in range(len(base))]
    totals = ([sum(column) for column in zip(*arm, strict=True)] for arm in (adapted, base))
    return fmean(100 * (ours / theirs - 1) for ours, theirs in zip(*totals, strict=True))


def repeats(runs: int, budget: float, baseline: bool) -> None:
    settings = ["engine=llama.cpp", 'arms=["adapter","control"]', f"time_budget_s={budget}"]
    settings.append("lora_off=false")
    paired, apart, held = [], [], 0
    print_table(["Adapter", "Decode", "Control", "One after the other"], [])
    for _ in range(runs):
        ran = fresh_process(
            "run.py", DEFAULT_EXPERIMENT, "--json", *(f"--set={s}" for s in settings)
        )
        arms = ran[0]["results"][0]["generation_info"]["arms"]
        paired.append(arms["adapter"]["overhead_pct"])
        if bounds := arms["control"]["overhead_ci_pct"]:
            held += bounds[0] <= 0 <= bounds[1]
        if baseline:
            apart.append(one_after_the_other(2 * budget / 3))
        shown = (arms["adapter"], arms["adapter"]["decode"], arms["control"])
        cells = (change_text(Change(arm["overhead_pct"], arm["overhead_ci_pct"])) for arm in shown)
        print(f"| {' | '.join(cells)} | {percent(apart[-1] if apart else None)} |", flush=True)
    for name, values in (("Paired", paired), ("One after the other", apart)):
        if values:
            print(f"{name}: mean {fmean(values):+.1f}%, SD {stdev(values):.2f}")
    print(f"The control held zero in {held} of {runs}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["agreement", "repeats"])
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--budget", type=float, default=30, help="Seconds for three arms.")
    parser.add_argument("--baseline", action="store_true", help="Also time one after the other.")
    options = parser.parse_args()
    if options.check == "repeats":
        repeats(options.runs, options.budget, options.baseline)
    else:
        with tempfile.TemporaryDirectory() as folder:
            agreement(Path(folder))


if __name__ == "__main__":
    main()
