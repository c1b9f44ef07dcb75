"""The table of docs/adapters.md: what runs, merges and quantizes.

Each shipped experiment runs through `run.py` on the default model. Its adapter then runs on a small
Llama in 4 and 8 bits. Nothing here is a timing, so two processes share the machine.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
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
from benchmarks.common import ROOT, print_table, shipped_text_generation
from benchmarks.small_model import save_small_model, write_experiment

SHORT = {"num_inference_runs": 1, "max_new_tokens": 2, "num_threads": 1}
PROMPTS = {"short": ["The capital of France is"]}


def on_the_default_model(folder: Path) -> list[str]:
    with tempfile.TemporaryDirectory() as scratch:
        (prompts := Path(scratch, "prompts.json")).write_text(json.dumps(PROMPTS))
        settings = [f"--set={key}={value}" for key, value in SHORT.items()]
        command = [sys.executable, "run.py", str(folder), "--json", f"--set=prompts_file={prompts}"]
        # A temporary folder of its own gives the run its own device lock.
        environment = os.environ | {"TMPDIR": scratch}
        done = subprocess.run(
            [*command, *settings], cwd=ROOT, env=environment, capture_output=True, text=True
        )
    if done.returncode:
        return [done.stderr.strip().splitlines()[-2], "", "", ""]
    result = json.loads(done.stdout)["results"][0]
    quality = result["generation_info"]["quality"]
    exact = "merged" in quality and quality["merged"]["against_adapter"]["unchanged"]
    return [
        "yes",
        f"{result['meta_info']['parameters']['trainable_params']:,}",
        "yes" if quality["adapter"]["unchanged"] else "no",
        "yes" if exact else "drifts" if "merged" in quality else "no",
    ]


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


def quantized(folder: Path, model: Path, scratch: Path) -> list[str]:
    """An adapter with changed weights should predict on a quantized base as on a plain one."""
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*")
    folders = find_experiments(parser.parse_args().paths) or shipped_text_generation()
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(2) as pool:
        plain = pool.map(on_the_default_model, folders)
        model = save_small_model(Path(scratch, "model"), num_hidden_layers=16)
        small = [
            quantized(folder, model, Path(scratch, str(n))) for n, folder in enumerate(folders)
        ]
        print_table(
            ["Experiment", "Runs", "Parameters", "Starts as identity", "Merges", "4-bit", "8-bit"],
            (
                [f"`{folder.parent.name}/{folder.name}`", *left, *right]
                for folder, left, right in zip(folders, plain, small, strict=True)
            ),
        )


if __name__ == "__main__":
    main()
