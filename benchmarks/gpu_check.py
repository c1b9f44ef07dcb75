"""Runs every path that differs on a GPU, on a Llama with random weights. Nothing is downloaded."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from adapterbench.views.text import with_interval
from benchmarks.common import OUTPUT, ROOT, fresh_process
from benchmarks.planted_peft import LORA_LAYER, commit_each, copy_peft, scaling_the_update
from benchmarks.small_model import DORA, LORA, save_small_model

LIMIT_S = 900
PROMPT_TOKENS, NEW_TOKENS = 256, 16
ON_A_GPU = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
ON_A_CPU = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 4}
Finding = tuple[bool, str]


class LeftOut(Exception):
    """This machine lacks what a check needs."""


class Checks:
    def __init__(self, top: Path) -> None:
        self.top, self.on_gpu = top, torch.cuda.is_available()
        self._deadline = time.monotonic() + LIMIT_S
        self._first: dict[str, Any] = {}
        shape = ON_A_GPU if self.on_gpu else ON_A_CPU
        llama = {"model_type": "llama", "vocab_size": 32000, "num_key_value_heads": 8, **shape}
        llama |= {"dtype": "bfloat16"}
        settings = {"model_id": "model", "random_weights": True, "prompt_tokens": PROMPT_TOKENS}
        settings |= {"max_new_tokens": NEW_TOKENS, "time_budget_s": 6, "num_inference_runs": 100}
        for name, values in {
            "model/config": llama,
            "shallow/config": llama | {"num_hidden_layers": 1},
            "default_benchmark_params": settings,
            "experiments/lora/adapter_config": LORA,
            "experiments/dora/adapter_config": DORA,
        }.items():
            (top / name).parent.mkdir(parents=True, exist_ok=True)
            (top / f"{name}.json").write_text(json.dumps(values))

    def command(self, *arguments: object, **settings: Any) -> Any:
        sets = (f"--set={key}={json.dumps(value)}" for key, value in settings.items())
        done = subprocess.run(
            [sys.executable, ROOT / "run.py", *map(str, arguments), *sets, "--json"],
            cwd=self.top,
            env=os.environ | {"HF_HUB_OFFLINE": "1", "ADAPTERBENCH_CACHE": str(self.top / "cache")},
            capture_output=True,
            text=True,
            timeout=self._deadline - time.monotonic(),
        )
        document = json.loads(done.stdout or "{}")
        found = document["results"][0] if document.get("results") else document
        if not found or found.get("run_info", found).get("error"):
            raise RuntimeError(found.get("run_info", found).get("error") or done.stderr[-500:])
        return found

    def run(self, *before: str, **settings: Any) -> Any:
        return self.command(*before, "experiments/lora", **settings)

    @property
    def first(self) -> dict[str, Any]:
        """The run that several checks read."""
        self._first = self._first or self.run(arms=["adapter", "merged", "control"])
        return self._first

    def control(self) -> Finding:
        arm = _arms(self.first)["control"]
        return arm["overhead_ci_pct"][0] <= 0 <= arm["overhead_ci_pct"][1], _overhead(arm)

    def planted_costs(self) -> Finding:
        found = self.run("calibrate", time_budget_s=12)
        each = (f"{check['planted_pct']:+.1f}%: {_overhead(check)}" for check in found["checks"])
        return found["passed"], "; ".join(each)

    def step_against_run_pairing(self) -> Finding:
        step, run = (_arms(one)["adapter"] for one in (self.first, self.run(pairing="run")))
        lows, highs = zip(step["overhead_ci_pct"], run["overhead_ci_pct"], strict=True)
        return max(lows) <= min(highs), f"by step {_overhead(step)}, by run {_overhead(run)}"

    def peaks_against_a_plain_script(self) -> Finding:
        if not self.on_gpu:
            raise LeftOut("there is no CUDA device")
        plain = fresh_process("-m", "benchmarks.gpu_check", "--plain", self.top / "model")[0]
        ours = {arm: _arms(self.first)[arm]["peak_accelerator_memory_mb"] for arm in plain}
        each = (f"{arm} {ours[arm]:,.0f} against {plain[arm]:,.0f} MiB" for arm in plain)
        return all(abs(ours[arm] / plain[arm] - 1) < 0.03 for arm in plain), "; ".join(each)

    def four_bits(self) -> Finding:
        arms = _arms(self.run(use_4bit=True, arms=["adapter", "unquantized"]))
        packed, whole = (arms[name]["size_mb"] for name in ("base", "unquantized"))
        flops = {arms[name]["counts"]["decode"]["flops"] for name in ("base", "unquantized")}
        figures = f"{packed:,.0f} of {whole:,.0f} MiB; {_overhead(arms['adapter'])}; FLOPs {flops}"
        return packed < whole and len(flops) == 1, figures

    def energy(self) -> Finding:
        found = self.run(energy="measure", energy_rounds=2, energy_block_s=2, arms=["adapter"])
        if not (energy := found["generation_info"]["energy"])["source"]:
            if self.on_gpu:
                return False, energy["reason"]
            raise LeftOut(energy["reason"])
        joules = energy["arms"]["base"]["joules"]
        return joules > 0, f"{joules:.3g} J for a generation of the base"

    def compare(self) -> Finding:
        dora = self.command("compare", "experiments/lora", "experiments/dora")["candidates"][1]
        change = with_interval(dora["change_pct"], dora["change_ci_pct"])
        return dora["verdict"] == "slower", f"DoRA against LoRA {change}"

    def explain(self) -> Finding:
        found = self.run("explain")
        return bool(found["explanation"]["phases"]), _overhead(_arms(found)["adapter"])

    def serving(self) -> Finding:
        pools = self.run("serving", adapter_counts=[1, 4], time_budget_s=3)["serving"]["loaded"]
        return len(pools) == 2, f"{len(pools)} of 2 adapter counts"

    def versions(self) -> Finding:
        same = self.run("versions", f"--old={copy_peft(self.top / 'same')}")["experiments"][0]
        change = with_interval(same["change_pct"], same["change_ci_pct"])
        return same["outputs_equal"] and not same["regression"], f"PEFT against itself {change}"

    def bisect(self) -> Finding:
        history = copy_peft(self.top / "history")
        good, bad = commit_each(history, [{LORA_LAYER: scaling_the_update(1.5)}])
        found = self.run(
            "bisect", f"--repo={history}", f"--good={good}", f"--bad={bad}", "--by=output"
        )
        return found["commit"] == bad, found["reason"] or "named the planted commit"

    def training_and_fit(self) -> Finding:
        return self._fit_against_training()

    def attention_in_float32(self) -> Finding:
        return self._fit_against_training(model_id="shallow", dtype="float32", sequence_length=1024)

    def qlora(self) -> Finding:
        recipe = {"use_4bit": True, "dtype": "bfloat16", "optimizer": "paged_adamw_8bit"}
        return self._fit_against_training(model_id="shallow", **recipe)

    def _fit_against_training(self, **settings: Any) -> Finding:
        """The control must weigh what the adapter does, which came first."""
        arms = self.run("training", time_budget_s=3, arms=["control"], **settings)["training"][
            "arms"
        ]
        measured, control = (arms[name]["peak_memory_mb"] for name in ("adapter", "control"))
        parts = self.run("fit", **settings)["training"]["parts"]
        tensors = sum(parts.values()) - parts.get("context", 0) - parts.get("allocator_reserve", 0)
        figures = f"fit says {tensors:,.0f} of {measured:,.0f} MiB; the control {control:,.0f}"
        return abs(tensors / measured - 1) < 0.1 and abs(control - measured) < 8, figures

    def counts(self) -> Finding:
        """The model's heads share keys."""
        counts = _arms(self.first)["base"]["counts"]
        return bool(counts), f"{counts['decode']['flops']:,} FLOPs a token" if counts else "none"

    def static_cache(self) -> Finding:
        static = _arms(
            self.run(model_id="shallow", cache_implementation="static", arms=["control"])
        )
        low, high = static["control"]["overhead_ci_pct"]
        return low <= 0 <= high, f"a control {_overhead(static['control'])}"

    def llama_cpp(self) -> Finding:
        if not shutil.which("llama-server"):
            raise LeftOut("there is no llama-server on PATH")
        model = save_small_model(self.top / "small")
        found = self.run(
            model_id=str(model),
            random_weights=False,
            engine="llama.cpp",
            arms=["control"],
            prompt_tokens=64,
        )
        control, hardware = _arms(found)["control"], found["run_info"]["hardware"]
        low, high = control["overhead_ci_pct"]
        is_sound = low <= 0 <= high and hardware["num_accelerators"] <= 1
        return is_sound, f"a control {_overhead(control)} on {hardware['accelerator_type']}"

    def compile(self) -> Finding:
        arm = _arms(self.run(model_id="shallow", torch_compile=True, arms=["adapter"]))["adapter"]
        graphs = arm["compile"]["graphs"]
        return graphs > 0, f"{graphs} graphs; {_overhead(arm)}"

    def all(self) -> list[Callable[[], Finding]]:
        return [
            *(self.control, self.planted_costs, self.step_against_run_pairing),
            *(self.peaks_against_a_plain_script, self.four_bits, self.energy, self.compare),
            *(self.explain, self.serving, self.versions, self.bisect),
            *(self.counts, self.training_and_fit, self.attention_in_float32, self.qlora),
            *(self.llama_cpp, self.static_cache, self.compile),
        ]

    def machine(self) -> dict[str, Any]:
        meta = self._first.get("meta_info", {})
        return {
            **self._first.get("run_info", {}).get("hardware", {}),
            **meta.get("package_info", {}),
        }


def _arms(result: dict[str, Any]) -> Any:
    return result["generation_info"]["arms"]


def _overhead(arm: dict[str, Any]) -> str:
    return with_interval(arm["overhead_pct"], arm["overhead_ci_pct"])


def plain_peaks(folder: Path) -> dict[str, float]:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoConfig, AutoModelForCausalLM

    def peak(model: Any) -> float:
        torch.cuda.reset_peak_memory_stats()
        ids = torch.ones(1, PROMPT_TOKENS, dtype=torch.long, device="cuda")
        model.eval().generate(input_ids=ids, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS)
        return torch.cuda.max_memory_allocated() / 2**20

    with torch.device("cuda"):
        base = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    lora = LoraConfig(r=8, target_modules=["q_proj", "v_proj"])
    return {"base": peak(base), "adapter": peak(get_peft_model(base, lora))}


def outcome(check: Callable[[], Finding]) -> tuple[str, str]:
    try:
        passed, figures = check()
    except LeftOut as reason:
        return "left out", str(reason)
    except subprocess.TimeoutExpired:
        return "FAILED", f"its {LIMIT_S} s ran out"
    except Exception as error:
        return "FAILED", " ".join(f"{type(error).__name__}: {error}".split())
    return "passed" if passed else "FAILED", figures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=OUTPUT / "gpu-check.md")
    parser.add_argument("--only", nargs="+", metavar="CHECK", help="such as four_bits")
    parser.add_argument("--plain", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.plain:
        print(json.dumps(plain_peaks(options.plain)))
        return 0
    with tempfile.TemporaryDirectory() as top:
        checks, rows = Checks(Path(top)), []
        for check in checks.all():
            if options.only and check.__name__ not in options.only:
                continue
            started, (verdict, figures) = time.monotonic(), outcome(check)
            name, seconds = check.__name__.replace("_", " "), time.monotonic() - started
            rows.append(f"| {name} | {verdict} | {figures} | {seconds:.0f} |")
            print(rows[-1], flush=True)
    where = "a CUDA device" if checks.on_gpu else "the CPU, so no CUDA path was run"
    lines = ["# gpu-check", "", f"This ran on {where}.", ""]
    lines += ["| Check | Outcome | Figures | Seconds |", "|---|---|---|--:|", *rows, ""]
    lines += [f"- {key}: {value}" for key, value in checks.machine().items() if value]
    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.output.write_text("\n".join(lines) + "\n")
    print(f"\nThis ran on {where}. Attach {options.output} to an issue.")
    return int(any("| FAILED |" in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
