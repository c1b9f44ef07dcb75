"""Checks the times and peaks of `training` and `fit` against plain training loops."""

import copy
import json
import time
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path
from resource import RUSAGE_SELF, getrusage
from statistics import fmean
from typing import Any, NamedTuple

import torch
import transformers
from peft import get_peft_config, get_peft_model
from torch.profiler import profile

from adapterbench.commands.fit import passes as fit_passes
from adapterbench.commands.fit.command import of_experiment
from adapterbench.commands.fit.events import Predicted
from adapterbench.experiment.loading import load_one
from adapterbench.worker.process import settle_allocator
from benchmarks.harness import (
    DEFAULT_EXPERIMENT,
    DEFAULT_MODEL,
    Table,
    cost_of,
    error_text,
    judged,
    main,
    overhead_text,
    product,
    scratch_suite,
    sd,
)
from benchmarks.small_model import DORA, LORA, PREFIX, write_experiment


class Case(NamedTuple):
    """A job whose peak `fit` predicts, on batches of `rows` rows of `tokens` tokens."""

    job: str
    model: str
    method: str
    rows: int
    tokens: int
    checkpointing: bool = False


SMOL = DEFAULT_MODEL
GPT2 = "distilbert/distilgpt2"
T5 = "google/flan-t5-small"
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
CASES = [
    Case("training", SMOL, "LoRA", rows=1, tokens=128),
    Case("training", SMOL, "LoRA", rows=1, tokens=512),
    Case("training", SMOL, "LoRA", rows=2, tokens=256, checkpointing=True),
    Case("training", SMOL, "LoRA, all layers", rows=2, tokens=64),
    Case("training", SMOL, "DoRA", rows=2, tokens=128),
    Case("training", SMOL, "IA3", rows=1, tokens=256, checkpointing=True),
    Case("training", SMOL, "Prefix tuning", rows=4, tokens=32),
    Case("training", SMOL, "LoKr", rows=1, tokens=128),
    Case("full_training", SMOL, "LoRA", rows=1, tokens=128),
    Case("training", GPT2, "LoRA", rows=4, tokens=128),
    Case("full_training", GPT2, "LoRA", rows=2, tokens=256, checkpointing=True),
    Case("training", T5, "LoRA", rows=4, tokens=64),
    Case("training", BERT, "LoRA, classifier", rows=8, tokens=128),
    Case("inference", SMOL, "LoRA", rows=4, tokens=512),
    Case("inference", T5, "LoRA", rows=8, tokens=256),
]
LLAMA = {"model_type": "llama", "vocab_size": 128256, "num_key_value_heads": 8, "dtype": "bfloat16"}
SHAPES = {
    "3B": {"hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 28}
    | {"num_attention_heads": 24, "tie_word_embeddings": True},
    "70B": {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    | {"num_attention_heads": 64},
}


def step(seconds: float = 35.0) -> None:
    """Sets `training` against a plain loop that alternates LoRA and full fine-tuning."""
    result = product("training", DEFAULT_EXPERIMENT, arms=["control"], time_budget_s=seconds).result
    arms = result["training"]["arms"]
    base = transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    models = {"adapter": get_peft_model(copy.deepcopy(base), get_peft_config(LORA)), "full": base}
    ids = torch.randint(1000, (1, 128))
    peaks = {name: plain_peak_mb(model, ids) for name, model in models.items()}
    steppers = {name: _plain_stepper(model, ids) for name, model in models.items()}
    for _ in range(2):
        for warm_up in steppers.values():
            warm_up()
    spent = _plain_loop(steppers, seconds, title="Plain loop")
    settle_allocator()
    _plain_loop(steppers, seconds, title="The same, keeping freed memory as a run does")

    table = Table("", "training", "Plain loop", "Difference", aim="within 5%")

    def add(title: str, ours: float, plain: float) -> None:
        table.add(title, f"{ours:.4g}", f"{plain:.4g}", error_text(ours, plain, within=0.05))

    for name in models:
        add(f"Step of {name}, s", arms[name]["step_time"], spent[name])
    ratio = arms["adapter"]["step_time"] / arms["full"]["step_time"]
    add("Their ratio", ratio, spent["adapter"] / spent["full"])
    for name in models:
        add(f"Peak of {name}, MiB", arms[name]["peak_memory_mb"], peaks[name])
    print("\nThe adapter:", overhead_text(arms["adapter"], "change"))
    print("Control:", overhead_text(arms["control"], "change"))


def _plain_loop(
    steps: dict[str, Callable[[], None]], seconds: float, title: str
) -> dict[str, float]:
    """Runs the steps in turn, and returns the mean seconds of each."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    faults = dict.fromkeys(steps, 0)
    while sum(map(sum, times.values())) < seconds:
        for name, step in steps.items():
            started, before = time.perf_counter(), getrusage(RUSAGE_SELF).ru_minflt
            step()
            times[name].append(time.perf_counter() - started)
            faults[name] += getrusage(RUSAGE_SELF).ru_minflt - before
    ratios = [one / other for one, other in zip(*times.values(), strict=True)]
    each = ", ".join(f"{name} {count // len(ratios):,}" for name, count in faults.items())
    error = sd(ratios) / len(ratios) ** 0.5
    print(f"{title}: a ratio of {fmean(ratios):.3f} (SE {error:.3f}). Page faults a step: {each}.")
    return {name: fmean(values) for name, values in times.items()}


def fit(cases: int = len(CASES)) -> None:
    """Sets the peaks that `fit` predicts against torch's profiler, in the first so many cases."""
    headings = ["Job", "Model", "Method", "Batch", "Tokens", "Checkpointing"]
    table = Table(*headings, "fit, MiB", "Measured", "Error", aim="within 10%")
    for case in CASES[:cases]:
        with scratch_suite() as suite:
            folder = write_experiment(
                suite / "case",
                case.model,
                METHODS[case.method],
                batch_size=case.rows,
                gradient_checkpointing=case.checkpointing,
                sequence_length=case.tokens,
                prompt_tokens=case.tokens,
            )
            predicted = _predictions(folder)[case.job].peak_mb
        measured = _measured_peak_mb(case)
        table.add(
            case.job.removeprefix("full_"),
            case.model.split("/")[1],
            "Full" if case.job == "full_training" else case.method,
            case.rows,
            case.tokens,
            "on" if case.checkpointing else "",
            f"{predicted:,.0f}",
            f"{measured:,.0f}",
            error_text(predicted, measured, within=0.1),
        )


def _predictions(folder: Path) -> dict[str, Any]:
    """Returns what `fit` predicts for each job. It runs here, to save starting it for each case."""
    events: list[Any] = []
    fit_passes.fit(of_experiment(load_one(folder)), events.append)
    return {event.job: event.prediction for event in events if isinstance(event, Predicted)}


def _measured_peak_mb(case: Case) -> float:
    kinds = {T5: ("Seq2SeqLM", "SEQ_2_SEQ_LM"), BERT: ("SequenceClassification", "SEQ_CLS")}
    kind, task_type = kinds.get(case.model, ("CausalLM", "CAUSAL_LM"))
    loader = getattr(transformers, f"AutoModelFor{kind}")
    model = loader.from_pretrained(case.model, dtype=torch.float32)
    if case.job != "full_training":
        config = get_peft_config(METHODS[case.method] | {"task_type": task_type})
        model = get_peft_model(model, config)
    ids = torch.randint(5, 1000, (case.rows, case.tokens))
    if case.job == "inference":
        length = {"min_new_tokens": 16, "max_new_tokens": 16}
        return tensor_peak_mb(model, lambda: model.eval().generate(input_ids=ids, **length))
    labels = ids[:, 0] % 2 if case.model == BERT else ids
    return plain_peak_mb(model, ids, labels=labels, gradient_checkpointing=case.checkpointing)


def large() -> None:
    """Runs `fit` on the 3B shape of PEFT's published peaks, and times it on a 70B shape."""
    with scratch_suite() as suite:
        for name, shape in SHAPES.items():
            (suite / name).mkdir()
            (suite / name / "config.json").write_text(json.dumps(LLAMA | shape))

        table = Table("3B", "Job", "GB", "Its parts")
        settings: dict[str, Any] = {"device": "cuda", "batch_size": 4, "sequence_length": 768}
        for method, adapter in {"LoRA": LORA, "DoRA": DORA}.items():
            folder = write_experiment(suite / method, suite / "3B", adapter | {"r": 32}, **settings)
            for job, found in _predictions(folder).items():
                parts = ", ".join(f"{part} {_as_gb(mib)}" for part, mib in found.parts.items())
                table.add(method, job, _as_gb(found.peak_mb), parts)

        table = Table("70B", "Seconds", "Peak RAM, MiB", aim="a minute and 2 GiB")
        folder = write_experiment(
            suite / "large", suite / "70B", device="cuda", sequence_length=2048
        )
        for options in ([], ["--memory", "80"]):
            cost = cost_of("fit", folder, *options, cwd=suite)
            table.add(
                " ".join(["fit", *options]),
                judged(f"{cost.seconds:.0f}", met=cost.seconds <= 60),
                judged(f"{cost.peak_mib:,.0f}", met=cost.peak_mib <= 2048),
            )


def _as_gb(mib: float) -> str:
    return f"{mib * 2**20 / 1e9:.1f}"


def tensor_peak_mb(model: Any, work: Callable[[], object]) -> float:
    """Returns the peak by torch's profiler, which shares no code with adapterbench."""
    with profile(profile_memory=True) as profiler:
        work()
    events = profiler.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    weights = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    return float(weights + max(accumulate(size for _, size in changes))) / 2**20


def _plain_stepper(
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
    step = _plain_stepper(model, ids, **settings)
    return tensor_peak_mb(model, lambda: [step() for _ in range(2)])


if __name__ == "__main__":
    main(step, fit, large)
