"""Checks that llama.cpp computes what PEFT does, and that a server's figures repeat."""

import time
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from adapterbench.engines.llama_cpp.deployment import in_llama_cpp
from adapterbench.experiment.experiment import Experiment
from adapterbench.experiment.loading import load_one
from adapterbench.settings.layers import Layer
from benchmarks.harness import (
    DEFAULT_EXPERIMENT,
    DEFAULT_MODEL,
    Table,
    count_holding,
    judged,
    main,
    mean_and_sd,
    overhead_text,
    product,
    repeats,
    scratch_suite,
    sd,
)
from benchmarks.traffic import SHORT_REQUESTS

TEXTS = ["The tide rises twice a day because", "Write a list of three rivers in Peru and say why"]


def agreement() -> None:
    """Trains a LoRA, and sets its log-probabilities in llama.cpp against those in PEFT."""
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    model = _trained_lora(tokenizer)
    prompts = [ids[:n] for ids in tokenizer(TEXTS).input_ids for n in range(1, len(ids) + 1)]

    @torch.no_grad()
    def predict() -> list[Any]:
        return [model(torch.tensor([ids])).logits[0, -1].log_softmax(-1) for ids in prompts]

    adapted = predict()
    with model.disable_adapter():
        base = predict()
    print(f"Mean difference in nats, over the five likeliest tokens at {len(prompts)} places:")
    table = Table("Base", "From PEFT with the LoRA", "From the base")
    with scratch_suite() as folder:
        model.save_pretrained(folder)
        for kind in ("f16", "q8_0"):
            with in_llama_cpp(_served(folder, gguf_type=kind), lambda event: None) as deployment:
                found = [deployment.server.log_probabilities(0, ids) for ids in prompts]
            table.add(kind, f"{_distance(found, adapted):.4f}", f"{_distance(found, base):.4f}")


def _trained_lora(tokenizer: Any) -> Any:
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL)
    lora = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(base.float(), lora)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    for number in range(10):
        ids = tokenizer(f"ARR, THE TIDE BE HIGH AT {number} BELLS", return_tensors="pt").input_ids
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def _distance(served: list[Any], by_torch: list[Any]) -> float:
    """Returns the mean difference in log-probability, over the tokens that the server named."""
    return fmean(
        abs(value - float(row[token]))
        for likeliest, row in zip(served, by_torch, strict=True)
        for token, value in likeliest.items()
    )


def _served(folder: Path, **settings: Any) -> Experiment:
    return load_one(folder, [Layer("benchmark", {"engine": "llama.cpp", **settings})])


def scatter(runs: int = 10, budget: float = 95.0, baseline: bool = False) -> None:
    """Repeats the default experiment in llama.cpp, with these seconds for three arms.

    With --baseline, it also times the base and the adapter one after the other.
    """
    table = Table("Adapter", "Decode", "Control", aim="an SD of at most 1.5")
    paired, unpaired, controls = [], [], []
    for _ in repeats(runs):
        result = product(
            DEFAULT_EXPERIMENT,
            engine="llama.cpp",
            arms=["adapter", "control"],
            time_budget_s=budget,
            lora_off=False,
        ).result
        adapter, control = (result["generation_info"]["arms"][a] for a in ("adapter", "control"))
        table.add(overhead_text(adapter), overhead_text(adapter["decode"]), overhead_text(control))
        paired.append(adapter["overhead_pct"])
        controls.append(control["overhead_ci_pct"])
        if baseline:
            unpaired.append(_one_after_the_other(seconds_each=budget / 3))
    print(f"\nPaired, as mean (SD): {judged(mean_and_sd(paired), met=sd(paired) <= 1.5)}")
    if baseline:
        print(f"One after the other: {mean_and_sd(unpaired)}")
    print(f"The control held zero in {count_holding(0, controls)} of {runs}.")


def _one_after_the_other(seconds_each: float) -> float:
    """Returns the overhead when one server runs the base first, and then the adapter."""
    with in_llama_cpp(_served(DEFAULT_EXPERIMENT), lambda event: None) as deployment:
        server, groups = deployment.server, list(deployment.requests.values())

        def one_round(arm: str, number: int) -> list[float]:
            requests = (group[number % len(group)].payload for group in groups)
            return [sum(server.complete(deployment.arms[arm], each).times) for each in requests]

        for adapter in deployment.arms.values():
            server.complete(adapter, groups[0][0].payload)
        base: list[list[float]] = []
        end = time.monotonic() + seconds_each
        while time.monotonic() < end:
            base.append(one_round("base", len(base)))
        adapted = [one_round("adapter", number) for number in range(len(base))]
    ratios = [
        sum(row[category] for row in adapted) / sum(row[category] for row in base)
        for category in range(len(groups))
    ]
    return 100 * (fmean(ratios) - 1)


def lora_off(runs: int = 10) -> None:
    """Compares two llama-servers with LoRA off, and one with it on."""
    table = Table("Control", "Enabling", aim="the control holds zero in nine runs of ten")
    controls = []
    for _ in repeats(runs):
        result = product(DEFAULT_EXPERIMENT, **SHORT_REQUESTS, time_budget_s=6).result
        found = result["enabling_lora"]
        controls.append(found["control"])
        table.add(overhead_text(found["control"]), overhead_text(found["enabling"]))
    held = count_holding(0, (each["overhead_ci_pct"] for each in controls))
    count = judged(f"{held} of {runs}", met=held >= 0.9 * runs)
    spread = sd([each["overhead_pct"] for each in controls])
    print(f"\nThe control held zero in {count}, with an SD of {spread:.2f}.")


def many_adapters() -> None:
    """Sets the size of 20 adapters by `fit` against what `serving` loads."""
    brief: dict[str, Any] = {"adapter_counts": [1, 20], "prompt_tokens": 8, "max_new_tokens": 2}
    served = product("serving", DEFAULT_EXPERIMENT, **brief, num_inference_runs=1).result
    first, further = (each["size_per_adapter_mb"] for each in served["serving"]["loaded"])
    parts = product("fit", DEFAULT_EXPERIMENT, "--adapters=20", **brief).json["inference"]["parts"]
    Table("By fit, MiB", "Loaded by serving").add(
        f"{first + parts['further_adapters']:.2f}", f"{first + 19 * further:.2f}"
    )


if __name__ == "__main__":
    main(agreement, scatter, lora_off, many_adapters)
