"""Results from synthetic times, put together by the product's own code."""

from dataclasses import replace
from functools import cache

import numpy as np
from support import ROOT, synthetic

from adapterbench.experiment.loading import load_one
from adapterbench.result import BenchmarkResult
from adapterbench.runner.assemble import assemble
from adapterbench.schema.events import AdapterBuilt, Failure, Measurements, Peak, Timed
from adapterbench.schema.generation import AdapterInfo, MemoryLog, Prompt
from adapterbench.schema.result import Git
from adapterbench.schema.sections import Hardware
from adapterbench.storage.provenance import Provenance

_template = cache(lambda: load_one(ROOT / "experiments/lora/llama-r8"))


def quiet(rng, count):
    return np.exp(rng.normal(0, 0.01, (count, 2)))


def made_up(
    name="lora--a",
    overhead=5.0,
    day=1,
    *,
    cpu="Test CPU",
    peft="1.0",
    prompt="Hi",
    rank=8,
    error=None,
    sweep=None,
    rounds=6,
    **settings,
):
    rng = np.random.default_rng([day, *name.encode()])
    generations = synthetic(rng, rounds, lambda _, times: times * (1 + overhead / 100), quiet)
    categories = {g.category: [Prompt(prompt=prompt, prompt_tokens=g.size)] for g in generations}
    template = _template()
    own = template.settings.model_copy(update={"arms": ["adapter"], **settings})
    measured = Measurements(
        prompts=categories,
        hardware=Hardware(device="cpu", accelerator_type="cpu", cpu_model=cpu, num_threads=2),
    )
    info = AdapterInfo(
        weights="fresh",
        trainable_params=1000 * rank,
        added_params=1000 * rank,
        size_mb=rank / 4,
        size_bytes=rank * 2**18,
        peft_config={"peft_type": "LORA", "r": rank},
    )
    peaks = [
        Peak(arm, category, 500 + rank * (arm != "base"), 600, None, None)
        for arm in ("base", "adapter")
        for category in categories
    ]
    logs = [MemoryLog(stage="start", ram_mb=300), MemoryLog(stage="end", ram_mb=600)]
    timed = [Timed(generation) for generation in generations]
    for event in (AdapterBuilt("adapter", info), *peaks, *logs, *timed):
        measured.add(event)
    result = assemble(
        replace(template, name=name, settings=own, sweep=sweep),
        Provenance(f"2026-01-{day:02}T12:00:00+00:00", Git(), {"peft-version": peft}, {}, None),
        measured,
        error and Failure(error),
        1,
    )
    return BenchmarkResult.of(result, None)


def save(folder, *results):
    for result in results:
        name = "".join(
            c if c.isalnum() or c == "-" else "_" for c in result.run_info.experiment_name
        )
        result.save(f"{folder}/{name}.json")
    return folder
