"""Checks which PEFT methods run, merge and quantize, for docs/reference/methods.md."""

import json
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from adapterbench.engines.transformers.passes.bench import set_up
from adapterbench.engines.transformers.passes.timing import time_once
from adapterbench.engines.transformers.tensors import address, unique
from adapterbench.errors import InputError
from adapterbench.experiment.loading import load_one
from adapterbench.experiment.suite import ADAPTER_FILE, find_experiments
from adapterbench.worker.timing import evidence
from benchmarks.harness import Table, main, product, scratch_suite, shipped_text_generation
from benchmarks.small_model import save_small_model, write_experiment

SHORT: dict[str, Any] = {"num_inference_runs": 1, "max_new_tokens": 2, "num_threads": 1}
PROMPTS = {"short": ["The capital of France is"]}


def support(paths: Sequence[str] = ()) -> None:
    """Runs these experiments, or all shipped ones, and then their adapters in 4 and 8 bits.

    Nothing here is a timing, so two processes share the machine.
    """
    folders = find_experiments(list(paths)) or shipped_text_generation()
    with scratch_suite() as suite, ThreadPoolExecutor(2) as pool:
        plain = pool.map(_on_the_default_model, folders)
        model = save_small_model(suite / "model", num_hidden_layers=16)
        small = [_quantized(folder, model, suite / str(n)) for n, folder in enumerate(folders)]
        headings = ["Experiment", "Runs", "Parameters", "Starts as identity", "Merges"]
        table = Table(*headings, "4-bit", "8-bit")
        for folder, left, right in zip(folders, plain, small, strict=True):
            table.add(f"`{folder.parent.name}/{folder.name}`", *left, *right)


def _on_the_default_model(folder: Path) -> list[str]:
    """Returns the cells from "Runs" to "Merges"."""
    with scratch_suite() as scratch:
        prompts = scratch / "prompts.json"
        prompts.write_text(json.dumps(PROMPTS))
        # The run gets a device lock of its own, and does not fail for the others beside it.
        sharing = {"TMPDIR": str(scratch), evidence.WITHOUT: "1"}
        done = product(folder, env=sharing, prompts_file=prompts, **SHORT)
    if done.status:
        print(done.stderr, file=sys.stderr)
        return ["no", "", "", ""]
    quality = done.result["generation_info"]["quality"]
    if "merged" not in quality:
        merges = "no"
    elif quality["merged"]["against_adapter"]["unchanged"]:
        merges = "yes"
    else:
        merges = "drifts"
    parameters = done.result["meta_info"]["parameters"]["trainable_params"]
    return ["yes", f"{parameters:,}", "yes" if quality["adapter"]["unchanged"] else "no", merges]


def save_changed(folder: Path) -> None:
    """Moves every weight that the adapter adds, as training would, and saves it in its folder."""
    with set_up(load_one(folder), lambda event: None) as bench:
        model: Any = bench.arms[1].model
        shared = unique(bench.arms[0].model.parameters())
        for name, parameter in model.named_parameters():
            added = address(parameter) not in shared and ".base_layer." not in name
            if added and parameter.is_floating_point():
                parameter.data += 0.05 * torch.randn_like(parameter)
        model.save_pretrained(folder)


def _quantized(folder: Path, model: Path, scratch: Path) -> list[str]:
    """Says for 4 and 8 bits whether a changed adapter predicts as it does on a plain base."""
    adapter = json.loads((folder / ADAPTER_FILE).read_text())
    save_changed(write_experiment(scratch, model, adapter, PROMPTS, **SHORT))

    def logits(**settings: Any) -> dict[str, torch.Tensor]:
        written = write_experiment(scratch, model, adapter, PROMPTS, **SHORT, **settings)
        with set_up(load_one(written), lambda event: None) as bench:
            time_once(bench, bench.requests["short"][0])
            [example] = bench.workload.evaluation_inputs(bench.requests)
            return {arm.name: bench.workload.predict(arm.model, example) for arm in bench.arms}

    def apart(one: torch.Tensor, other: torch.Tensor) -> float:
        return float((one - other).abs().mean())

    plain, cells = logits(), []
    for setting in ("use_4bit", "use_8bit"):
        try:
            arms = logits(**{setting: True})
        except InputError as error:
            print(f"{folder.parent.name}, {setting}: {error}", file=sys.stderr)
            cells.append("no")
            continue
        noise, effect = apart(arms["base"], plain["base"]), apart(plain["adapter"], plain["base"])
        right = {n for n in arms if apart(arms[n], plain["adapter"]) < 2 * noise + effect / 4}
        if "adapter" in right and effect / 2 < apart(arms["adapter"], arms["base"]) < effect * 2:
            cells.append("yes" if "merged" in right else "unmerged")
        else:
            cells.append("wrong")
    return cells


if __name__ == "__main__":
    main(support)
