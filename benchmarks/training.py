"""`training` against a plain loop that alternates LoRA and full fine-tuning."""

import copy
import time
from collections.abc import Callable
from itertools import accumulate
from resource import RUSAGE_SELF, getrusage
from statistics import fmean, stdev
from typing import Any

import torch
from torch.profiler import profile

from adapterbench.stats.change import Change
from adapterbench.views.text import change_text
from adapterbench.worker.process import settle_allocator
from benchmarks.common import DEFAULT_EXPERIMENT, fresh_process, print_table
from benchmarks.small_model import LORA

MODEL, TOKENS, SECONDS = "HuggingFaceTB/SmolLM2-135M", 128, 35


def tensor_peak_mb(model: Any, work: Callable[[], object]) -> float:
    """By torch's profiler, which listens to the allocator and shares no code with us."""
    with profile(profile_memory=True) as profiler:
        work()
    events = profiler.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    weights = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    return float(weights + max(accumulate(size for _, size in changes))) / 2**20


def plain_stepper(
    model: Any,
    ids: torch.Tensor,
    gradient_checkpointing: bool = False,
    gradient_accumulation_steps: int = 1,
    optimizer: str = "adamw",
    labels: torch.Tensor | None = None,
) -> Callable[[], None]:
    if gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    model.train().config.use_cache = False
    kind = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}[optimizer]
    stepper = kind([p for p in model.parameters() if p.requires_grad], lr=1e-5)

    def step() -> None:
        for _ in range(gradient_accumulation_steps):
            model(input_ids=ids, labels=ids if labels is None else labels).loss.backward()
        stepper.step()
        stepper.zero_grad()

    return step


def plain_peak_mb(model: Any, ids: torch.Tensor, **settings: Any) -> float:
    step = plain_stepper(model, ids, **settings)
    return tensor_peak_mb(model, lambda: [step() for _ in range(2)])


def plain_loop(steps: dict[str, Callable[[], None]], title: str) -> dict[str, float]:
    """The mean seconds of each one's step."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    faults = dict.fromkeys(steps, 0)
    while sum(map(sum, times.values())) < SECONDS:
        for name, step in steps.items():
            started, before = time.perf_counter(), getrusage(RUSAGE_SELF).ru_minflt
            step()
            times[name].append(time.perf_counter() - started)
            faults[name] += getrusage(RUSAGE_SELF).ru_minflt - before
    ratios = [one / other for one, other in zip(*times.values(), strict=True)]
    each = ", ".join(f"{name} {count // len(ratios):,}" for name, count in faults.items())
    error = stdev(ratios) / len(ratios) ** 0.5
    print(f"{title}: a ratio of {fmean(ratios):.3f} (SE {error:.3f}). Page faults a step: {each}.")
    return {name: fmean(values) for name, values in times.items()}


def main() -> None:
    from peft import get_peft_config, get_peft_model
    from transformers import AutoModelForCausalLM

    options = ['--set=arms=["control"]', f"--set=time_budget_s={SECONDS}", "--json"]
    ran = fresh_process("run.py", "training", DEFAULT_EXPERIMENT, *options)[0]
    arms = ran["results"][0]["training"]["arms"]
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    models = {"adapter": get_peft_model(copy.deepcopy(base), get_peft_config(LORA)), "full": base}
    ids = torch.randint(1000, (1, TOKENS))
    peaks = {name: plain_peak_mb(model, ids) for name, model in models.items()}
    steps = {name: plain_stepper(model, ids) for name, model in models.items()}
    for step in 2 * list(steps.values()):
        step()
    spent = plain_loop(steps, "Plain loop")
    settle_allocator()
    plain_loop(steps, "The same, keeping freed memory as a run does")
    pairs = {f"Step of {name}, s": (arms[name]["step_time"], spent[name]) for name in steps}
    ratio = arms["adapter"]["step_time"] / arms["full"]["step_time"]
    pairs["Their ratio"] = ratio, spent["adapter"] / spent["full"]
    pairs |= {f"Peak of {name}, MiB": (arms[name]["peak_memory_mb"], peaks[name]) for name in steps}
    print_table(
        ["", "training", "Plain loop", "Difference"],
        ([name, f"{a:.4g}", f"{b:.4g}", f"{a / b - 1:+.1%}"] for name, (a, b) in pairs.items()),
    )
    print(
        "The adapter:",
        change_text(Change(arms["adapter"]["change_pct"], arms["adapter"]["change_ci_pct"])),
    )
    print(
        "Control:",
        change_text(Change(arms["control"]["change_pct"], arms["control"]["change_ci_pct"])),
    )


if __name__ == "__main__":
    main()
