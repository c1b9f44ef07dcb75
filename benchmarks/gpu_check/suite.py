"""The temporary suite in which the checks run the product, by its command line."""

import json
import os
import subprocess
import sys
import time
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import ROOT, command_line
from benchmarks.small_labeller import save_labellers
from benchmarks.small_model import DORA, LORA, save_small_model

LIMIT_S = 1200
_BILLION = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
_SMALL = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}


class Suite:
    def __init__(self, top: Path) -> None:
        self.top = top
        self.has_cuda = torch.cuda.is_available()
        self.is_pretend = hasattr(torch.cuda, "pretend_card")
        self.has_card = self.has_cuda and not self.is_pretend
        self.prompt_tokens, self.new_tokens = (256, 16) if self.has_card else (32, 4)
        self.budget_s = 1 if self.is_pretend else 6
        self.machine: dict[str, Any] = {}
        """The hardware and the packages, once a run has named them."""
        self._deadline = time.monotonic() + LIMIT_S
        self._write_files()

    def command(self, *arguments: object, **settings: Any) -> Any:
        """Returns what a command prints with --json, and of a run its one result."""
        document = self._json_of(command_line(*arguments, "--json", **settings))
        found = document["results"][0] if document.get("results") else document
        if error := found.get("run_info", found).get("error"):
            raise RuntimeError(error)
        if "run_info" in found and not self.machine:
            self.machine = found["run_info"]["hardware"] | found["meta_info"]["package_info"]
        return found

    def run(self, *before: str, **settings: Any) -> Any:
        """Runs a command on the LoRA of the large Llama."""
        return self.command(*before, "experiments/lora", **settings)

    def run_on_labels(self, *arguments: object, **settings: Any) -> Any:
        """Runs a command on the adapters in `labellers`, with their base and their answers."""
        data = {"name": str(self.labellers / "eval.jsonl"), "num_samples": 1}
        brief = {"max_new_tokens": 2, "num_inference_runs": 2}
        base = {"model_id": str(self.labellers / "base"), "random_weights": False}
        return self.command(*arguments, dataset=data, prompt_tokens=None, **base | brief | settings)

    def plain(self, job: str, *arguments: object) -> Any:
        """Runs a function of plain.py in a fresh process, and returns its value."""
        return self._json_of(
            [sys.executable, "-m", f"{__package__}.plain", job, *map(str, arguments)]
        )

    @cached_property
    def first(self) -> Any:
        """The run that several checks read."""
        return self.run(arms=["adapter", "merged", "control"])

    @cached_property
    def labellers(self) -> Path:
        """A folder with a small `base`, its trained LoRAs `good` and `worse`, and their data."""
        folder = self.top / "labellers"
        save_labellers(folder, save_small_model(folder / "base", num_hidden_layers=2))
        return folder

    def _json_of(self, command: list[str]) -> Any:
        paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        own = {"HF_HUB_OFFLINE": "1", "ADAPTERBENCH_CACHE": str(self.top / "cache")}
        done = subprocess.run(
            command,
            cwd=self.top,
            env=os.environ | own | {"PYTHONPATH": paths},
            capture_output=True,
            text=True,
            timeout=self._deadline - time.monotonic(),
        )
        if not done.stdout:
            raise RuntimeError(done.stderr[-500:])
        return json.loads(done.stdout)

    def _write_files(self) -> None:
        llama = {
            "model_type": "llama",
            "dtype": "bfloat16",
            "vocab_size": 32000,
            "num_key_value_heads": 8,
            **(_BILLION if self.has_card else _SMALL),
        }
        settings = {
            "model_id": "model",
            "random_weights": True,
            "prompt_tokens": self.prompt_tokens,
            "max_new_tokens": self.new_tokens,
            "time_budget_s": self.budget_s,
            "num_inference_runs": 100,
        }
        files = {
            "model/config.json": llama,
            "shallow/config.json": llama | {"num_hidden_layers": 1},
            "default_benchmark_params.json": settings,
            "experiments/lora/adapter_config.json": LORA,
            "experiments/dora/adapter_config.json": DORA,
        }
        for name, values in files.items():
            (self.top / name).parent.mkdir(parents=True, exist_ok=True)
            (self.top / name).write_text(json.dumps(values))
