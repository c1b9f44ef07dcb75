"""What a user's own script would find. Each function runs in a fresh process, and prints JSON."""

import json
import statistics
import sys
import time
from contextlib import chdir, redirect_stdout
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.small_labeller import plain_matches

_TIMED_GENERATIONS = 7


def generation(folder: str, prompt_tokens: str, new_tokens: str) -> dict[str, dict[str, float]]:
    """Returns the peak MiB and the median seconds of a generation, of the base and of a LoRA."""
    ids = torch.ones(1, int(prompt_tokens), dtype=torch.long, device="cuda")

    def measured(model: Any) -> dict[str, float]:
        torch.cuda.reset_peak_memory_stats()
        seconds = []
        for _ in range(_TIMED_GENERATIONS):
            started = time.perf_counter()
            # Without an end token it always makes all its tokens, as a timed run does.
            model.generate(input_ids=ids, max_new_tokens=int(new_tokens), eos_token_id=None)
            torch.cuda.synchronize()
            seconds.append(time.perf_counter() - started)
        peak_mb = torch.cuda.max_memory_allocated() / 2**20
        return {"peak_mb": peak_mb, "seconds": statistics.median(seconds)}

    with torch.device("cuda"):
        base = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    found = {"base": measured(base.eval())}
    lora = LoraConfig(r=8, target_modules=["q_proj", "v_proj"])
    return found | {"adapter": measured(get_peft_model(base, lora).eval())}


def labeller(folder: str) -> dict[str, Any]:
    """Returns the good labeller's marks, and what `measure()` says of the same model."""
    import adapterbench

    top = Path(folder)
    base = AutoModelForCausalLM.from_pretrained(top / "base", device_map="auto", use_kernels=False)
    model = PeftModel.from_pretrained(base, top / "good").eval()
    tokenizer = AutoTokenizer.from_pretrained(top / "base")
    marks = plain_matches(model, tokenizer)
    data = {"name": str(top / "eval.jsonl"), "num_samples": 1}
    result = adapterbench.measure(
        model, tokenizer, dataset=data, prompt_tokens=None, max_new_tokens=2, num_inference_runs=2
    )
    return {"marks": marks, "measured": result.to_dict()}


def written(folder: str) -> list[int]:
    """Returns the marks of a folder that `ship` wrote, loaded by the lines of its own README."""
    with chdir(folder):
        loading = Path("README.md").read_text().split("```")[-2].removeprefix("python")
        scope: dict[str, Any] = {}
        with redirect_stdout(sys.stderr):
            exec(loading, scope)
        return plain_matches(scope["model"], scope["tokenizer"])


if __name__ == "__main__":
    job, *arguments = sys.argv[1:]
    jobs: dict[str, Any] = {"generation": generation, "labeller": labeller, "written": written}
    print(json.dumps(jobs[job](*arguments)))
