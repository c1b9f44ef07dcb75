"""Checks the peak RAM of a run against a plain script, and between arms of equal need.

Nothing here is a timing, so two processes of one thread each share the machine.
"""

import ctypes
import gc
import json
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import Any

import torch

from adapterbench.analysis.figures import generation_info
from adapterbench.analysis.memory import memory_over_base
from adapterbench.data.prompts import DEFAULT_PROMPTS
from adapterbench.engines.transformers.passes import run_passes
from adapterbench.engines.transformers.passes.bench import set_up
from adapterbench.engines.transformers.passes.highwater import reset_mark
from adapterbench.engines.transformers.passes.isolation import load_with_scales
from adapterbench.experiment.experiment import Experiment
from adapterbench.experiment.loading import load_one
from adapterbench.runner import run_experiment
from adapterbench.runner.supervisor import supervise
from adapterbench.schema.events import Measurements, Report
from adapterbench.settings.layers import Layer
from benchmarks.harness import (
    DEFAULT_EXPERIMENT,
    DEFAULT_MODEL,
    ROOT,
    Table,
    error_text,
    in_fresh_process,
    judged,
    main,
    median_and_range,
    peak_kib_of,
)

ARMS = ("base", "adapter", "merged")
EQUAL_ARMS = ["adapter", "merged", "control"]
OTHERS = ("ia3/llama-default", "lora/llama-r8-all-linear", "prefix_tuning/llama-default")
PEAKS_ONLY = "benchmarks.memory:peaks_only"


def peaks(runs: int = 5) -> None:
    """Sets each arm's peak against a plain script that has the same imports and one model."""
    aim = "within 3%, or 12% on a quantized base"
    table = Table("Base", "Arm", "adapterbench", "Plain script", "Difference", aim=aim)
    with ThreadPoolExecutor(2) as pool:
        for base, resolution in {"float32": 0.03, "4 bits": 0.12}.items():
            quantized = base == "4 bits"
            measure = partial(_by_adapterbench, quantized=quantized)
            measured = list(pool.map(measure, [DEFAULT_EXPERIMENT] * runs))
            for arm in ARMS:
                ours = [run[arm] for run in measured]
                plain = list(
                    pool.map(partial(_by_a_plain_script, quantized=quantized), [arm] * runs)
                )
                error = error_text(median(ours), median(plain), within=resolution)
                table.add(base, arm, median_and_range(ours), median_and_range(plain), error)
        others = pool.map(_by_adapterbench, [ROOT / "experiments" / name for name in OTHERS])
        bases = median_and_range([run["base"] for run in others])
    print(f"\nThe float32 base in {len(OTHERS)} other experiments: {bases}")


def _by_adapterbench(folder: Path, quantized: bool = False) -> dict[str, float]:
    experiment = load_one(folder, [Layer("benchmark", {"use_4bit": quantized, "num_threads": 1})])
    measured = Measurements()
    assert not supervise(PEAKS_ONLY, experiment, measured.add, False, None)
    arms = generation_info(experiment, measured).arms
    return {name: arm.peak_ram_memory_mb or 0.0 for name, arm in arms.items()}


def _by_a_plain_script(arm: str, quantized: bool) -> float:
    done = in_fresh_process("benchmarks.memory", "plain_peak_mib", arm=arm, quantized=quantized)
    return float(done.json)


def plain_peak_mib(arm: str, quantized: bool) -> float:
    """Returns the peak RAM of generating. It imports what a worker does, and uses none of it."""
    import_module("adapterbench.engines.transformers.passes")
    if not quantized:
        sys.modules["bitsandbytes"] = None  # type: ignore[assignment]
    torch.set_num_threads(1)
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

    packed = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4") if quantized else None
    model: Any = AutoModelForCausalLM.from_pretrained(
        DEFAULT_MODEL, dtype=torch.float32, quantization_config=packed, device_map="cpu"
    )
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    if arm != "base":
        model = get_peft_model(model, LoraConfig(r=8, target_modules=["q_proj", "v_proj"])).eval()
    if arm == "merged":
        model = model.merge_and_unload()
    # What loading left behind varies by hundreds of MiB, and is no need of the model's.
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    reset_mark()
    for texts in json.loads(DEFAULT_PROMPTS.read_text()).values():
        inputs = tokenizer(max(texts, key=len), return_tensors="pt")
        model.generate(**inputs, max_new_tokens=16, min_new_tokens=16, do_sample=False)
    return peak_kib_of(os.getpid()) / 1024


def long_prompts(runs: int = 5, lengths: Sequence[int] = (1000, 2000, 4000)) -> None:
    """Shows how far from the base those arms read that need what it does, on long prompts."""
    table = Table("Tokens", "From the base, MiB", "Called a difference", aim="none is called one")
    with ThreadPoolExecutor(2) as pool:
        for tokens in lengths:
            gaps = [gap for run in pool.map(_gaps_to_the_base, [tokens] * runs) for gap in run]
            claimed = sum(gap.is_clear for gap in gaps)
            table.add(
                tokens,
                median_and_range([abs(gap.extra) for gap in gaps]),
                judged(f"{claimed} of {len(gaps)}", met=claimed == 0),
            )


def _gaps_to_the_base(tokens: int) -> list[Any]:
    settings = {"prompt_tokens": tokens, "arms": EQUAL_ARMS, "num_threads": 1}
    experiment = load_one(DEFAULT_EXPERIMENT, [Layer("benchmark", settings)])
    result = run_experiment(replace(experiment, name="long"), job=PEAKS_ONLY).result
    gaps = [memory_over_base(result, name) for name in EQUAL_ARMS]
    return [gap for gap in gaps if gap]


def peaks_only(experiment: Experiment, report: Report) -> None:
    """Does the memory pass of a run in the worker, without the rest."""
    with set_up(experiment, report, loaded=load_with_scales(experiment, report)) as bench:
        run_passes(bench, {"warm_up", "memory"}, report)


if __name__ == "__main__":
    main(peaks, long_prompts)
