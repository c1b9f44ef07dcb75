"""`compare` of 30 checkpoints of the small model, on 200 rows and on 200,000."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from benchmarks.common import ROOT, print_table
from benchmarks.small_model import save_small_model


def timed_compare(top: Path, rows: int) -> list[str]:
    lines = (json.dumps({"prompt": f"Say {n:06}:", "completion": " yes"}) for n in range(rows))
    (top / "data.jsonl").write_text("\n".join(lines))
    settings = ["--set=dataset=data.jsonl", "--set=num_inference_runs=1", "--set=max_new_tokens=4"]
    command, started = (
        [sys.executable, str(ROOT / "run.py"), "compare", "out", *settings],
        time.monotonic(),
    )
    with subprocess.Popen(command, cwd=top, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as run:
        assert run.stderr
        run.stderr.readline()
        first = time.monotonic() - started
        said = b"".join(reversed(run.communicate()))
    if run.returncode:
        print(said[-1500:].decode(errors="replace"))
    return [f"{rows:,}", f"{first:.1f}", f"{time.monotonic() - started:.0f}", str(run.returncode)]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        top = Path(scratch)
        base = AutoModelForCausalLM.from_pretrained(save_small_model(top / "base"))
        model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
        for step in range(1, 31):
            model.save_pretrained(str(top / f"out/checkpoint-{step}"))
        rows = (timed_compare(top, count) for count in (200, 200_000))
        print_table(["Rows", "First progress, s", "Wall, s", "Exit status"], rows)


if __name__ == "__main__":
    main()
