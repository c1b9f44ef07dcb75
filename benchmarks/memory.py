"""Peak RAM by adapterbench, against a plain script that has the same imports and one model.

With --long, it shows instead how far arms of equal need differ on long prompts.

Nothing here is a timing, so two processes of one thread each share the machine.
"""

import argparse
import ctypes
import gc
import json
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib import import_module
from itertools import chain, repeat
from pathlib import Path
from statistics import median
from typing import Any

import torch

from adapterbench.analysis.figures import generation_info
from adapterbench.analysis.memory import memory_over_base
from adapterbench.data.prompts import DEFAULT_PROMPTS
from adapterbench.engines.transformers.passes.highwater import reset_mark
from adapterbench.engines.transformers.passes.isolation import load_and_weigh
from adapterbench.experiment.experiment import Experiment
from adapterbench.experiment.loading import load_one
from adapterbench.runner import run_experiment
from adapterbench.runner.supervisor import supervise
from adapterbench.schema.events import Measurements, Report
from adapterbench.settings.layers import Layer
from benchmarks.common import DEFAULT_EXPERIMENT, ROOT, fresh_process, print_table

ARMS = ("base", "adapter", "merged")
PEAKS_ONLY = "benchmarks.memory:peaks_only"
EQUAL_ARMS = ["adapter", "merged", "control"]
OTHERS = ("ia3/llama-default", "lora/llama-r8-all-linear", "prefix_tuning/llama-default")


def plain(arm: str, quantized: bool, prompts_file: Path) -> float:
    """MiB at the peak of generating. It imports what a worker does, and uses none of it."""
    import_module("adapterbench.engines.transformers.passes")
    if not quantized:
        sys.modules["bitsandbytes"] = None  # type: ignore[assignment]
    torch.set_num_threads(1)
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

    name = "HuggingFaceTB/SmolLM2-135M"
    packed = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4") if quantized else None
    model: Any = AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, quantization_config=packed, device_map="cpu"
    )
    tokenizer = AutoTokenizer.from_pretrained(name)
    if arm != "base":
        model = get_peft_model(model, LoraConfig(r=8, target_modules=["q_proj", "v_proj"])).eval()
    if arm == "merged":
        model = model.merge_and_unload()
    # What loading left behind varies by hundreds of MiB, and is no need of the model's.
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    reset_mark()
    for texts in json.loads(prompts_file.read_text()).values():
        inputs = tokenizer(max(texts, key=len), return_tensors="pt")
        model.generate(**inputs, max_new_tokens=16, min_new_tokens=16, do_sample=False)
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def peaks_only(experiment: Experiment, report: Report) -> None:
    """The worker's job: the memory pass of a run, without the rest."""
    for event in load_and_weigh(experiment, report).weighed_apart:
        report(event)


def by_adapterbench(folder: Path, quantized: bool = False) -> dict[str, float]:
    experiment = load_one(folder, [Layer("benchmark", {"use_4bit": quantized, "num_threads": 1})])
    measured = Measurements()
    assert not supervise(PEAKS_ONLY, experiment, measured.add, False, None)
    arms = generation_info(experiment, measured).arms
    return {name: arm.peak_ram_memory_mb or 0.0 for name, arm in arms.items()}


def gaps_to_the_base(tokens: int) -> list[tuple[float, bool]]:
    """For each arm that needs what the base does: the MiB between them, and if that is claimed."""
    settings = {"prompt_tokens": tokens, "arms": EQUAL_ARMS, "num_threads": 1}
    experiment = load_one(DEFAULT_EXPERIMENT, [Layer("benchmark", settings)])
    result = run_experiment(replace(experiment, name="long"), job=PEAKS_ONLY).result
    found = filter(None, (memory_over_base(result, name) for name in EQUAL_ARMS))
    return [(abs(each.extra), each.is_clear) for each in found]


def long_prompts(runs: int) -> None:
    rows, pool = [], ThreadPoolExecutor(2)
    for tokens in (1000, 2000, 4000):
        found = chain.from_iterable(pool.map(gaps_to_the_base, [tokens] * runs))
        gaps, claimed = zip(*found, strict=True)
        rows.append([tokens, spread(gaps), f"{sum(claimed)} of {len(claimed)}"])
    print_table(["Tokens", "From the base, MiB", "Called a difference"], rows)


def by_a_plain_script(arm: str, quantized: bool) -> float:
    return float(fresh_process("-m", "benchmarks.memory", "--plain", arm, quantized)[0])


def spread(values: Sequence[float]) -> str:
    return f"{median(values):,.0f} ({min(values):,.0f} to {max(values):,.0f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--long", action="store_true")
    parser.add_argument("--plain", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.plain:
        print(plain(options.plain[0], options.plain[1] == "True", DEFAULT_PROMPTS))
        return
    if options.long:
        long_prompts(options.runs)
        return
    rows, pool = [], ThreadPoolExecutor(2)
    for quantized in (False, True):
        ours = list(
            pool.map(by_adapterbench, [DEFAULT_EXPERIMENT] * options.runs, repeat(quantized))
        )
        plains = list(pool.map(by_a_plain_script, ARMS * options.runs, repeat(quantized)))
        for index, arm in enumerate(ARMS):
            peaks, theirs = [run[arm] for run in ours], plains[index :: len(ARMS)]
            error = f"{median(peaks) / median(theirs) - 1:+.1%}"
            rows.append(
                ["4 bits" if quantized else "float32", arm, spread(peaks), spread(theirs), error]
            )
    print_table(["Base", "Arm", "adapterbench", "Plain script", "Difference"], rows)
    others = pool.map(by_adapterbench, (ROOT / "experiments" / name for name in OTHERS))
    bases = [run["base"] for run in others]
    print(f"\nThe float32 base in {len(OTHERS)} other experiments: {spread(bases)}")


if __name__ == "__main__":
    main()
