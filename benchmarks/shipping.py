"""`ship` and the quality gates, against plain scripts, on adapters that it trains first."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import peft

from adapterbench.engines.llama_cpp.server import find_program, llama_server
from benchmarks import labelling
from benchmarks.common import (
    DEFAULT_EXPERIMENT,
    OUTPUT,
    ROOT,
    fresh_process,
    print_table,
    watched_run,
)

FOLDER = OUTPUT / "shipping"
KINDS = {"lora": "gguf-q4_k_m", "qlora": "merged-4bit", "miss": "merged"}
"""Each with the form that its run writes."""
TRAINED_ON, EARLY_STEP, EXAMPLES = 108, 4, 24
HELD_OUT = labelling.rows()[TRAINED_ON:]
# The times say nothing in these runs.
UNTIMED = ["--set=dataset.num_samples=1", "--set=max_new_tokens=2", "--set=num_inference_runs=1"]


def data(count: int = EXAMPLES) -> str:
    return f"--set=dataset.name={labelling.write_rows(FOLDER / f'{count}.jsonl', HELD_OUT[:count])}"


def train(kind: str) -> None:
    if not (FOLDER / kind).exists():
        labelling.train(kind, FOLDER / kind, labelling.rows()[:TRAINED_ON], EARLY_STEP)


def _shipped(kind: str, form: str) -> tuple[Any, Path]:
    shutil.rmtree(target := FOLDER / f"{kind}.{form}", ignore_errors=True)
    options = [
        f"--write={target}",
        f"--form={form}",
        f"--set=use_4bit={json.dumps(kind == 'qlora')}",
    ]
    found = fresh_process("run.py", "ship", FOLDER / kind, data(), *UNTIMED, *options, "--json")[0]
    return found, target


def _check_written(found: Any, form: str, folder: Path) -> None:
    chosen = HELD_OUT[:EXAMPLES]
    if not found["written"]:
        print(f"{form} was not written: {found['write_error']}")
        return
    if form.startswith("gguf"):
        with llama_server(
            find_program(None), folder / "model.gguf", [], {"ctx-size": 512}, 60
        ) as server:
            asked = (
                {"messages": row["messages"][:-1], "temperature": 0, "max_tokens": 4}
                for row in chosen
            )
            replies = [server.client.ask("/v1/chat/completions", body) for body in asked]
        given = (reply["choices"][0]["message"]["content"].strip() for reply in replies)
        right = sum(
            text == row["messages"][-1]["content"] for text, row in zip(given, chosen, strict=True)
        )
    else:
        is_adapter = (folder / "adapter_config.json").exists()
        model = (
            peft.PeftModel.from_pretrained(labelling.load(), folder)
            if is_adapter
            else labelling.load(folder)
        )
        right = labelling.right_answers(model, chosen, folder)
    [measured] = (each["exact_match"] for each in found["forms"] if each["name"] == form)
    print(
        f"Written {form}: {right} right, and {round(measured * EXAMPLES)} when measured.\n",
        flush=True,
    )


def forms() -> None:
    for kind, written in KINDS.items():
        found, target = _shipped(kind, written)
        rows = []
        for form in found["forms"]:
            name, plain = form["name"], None
            if form["skipped"]:
                print(f"No {name}: {form['skipped']}")
                continue
            if not name.startswith("gguf"):
                with tempfile.TemporaryDirectory() as scratch:
                    model = labelling.plain_form(
                        name, FOLDER / kind, kind == "qlora", Path(scratch)
                    )
                    plain = labelling.right_answers(model, HELD_OUT[:EXAMPLES])
            rows.append([name, round(form["exact_match"] * EXAMPLES), plain, form["keeps_quality"]])
        print_table([kind, f"Right of {EXAMPLES}", "Plain script", "Keeps the quality"], rows)
        print(found["advice"])
        _check_written(found, written, target)
    found, target = _shipped("lora", "rank-8")
    _check_written(found, "rank-8", target)


def cost() -> None:
    runs = {
        "The default experiment": (DEFAULT_EXPERIMENT, "--set=seed=42"),
        "ship": ("ship", FOLDER / "lora", data(100)),
    }
    found = ((name, watched_run(*arguments)) for name, arguments in runs.items())
    rows = ([name, f"{seconds:.0f}", f"{peak:,.0f}"] for name, (seconds, peak) in found)
    print_table(["", "Seconds", "Peak RAM, MiB"], rows)


def gates() -> None:
    """Their threshold on time is out of reach, so only the answers can fail them."""

    def status(*arguments: object) -> int:
        command = [sys.executable, "run.py", *map(str, arguments), "--threshold=1000"]
        return subprocess.run(command, cwd=ROOT, capture_output=True).returncode

    folders, results = {"good": "lora", "again": "lora", "worse": "lora-early"}, {}
    for name, folder in folders.items():
        ran = fresh_process(
            "run.py", FOLDER / folder, data(), *UNTIMED, '--set=arms=["adapter"]', "--json"
        )[0]
        results[name] = shutil.copy(ran["results"][0]["path"], FOLDER / f"{name}.json")
        print(name, ran["results"][0]["generation_info"]["quality"]["adapter"]["exact_match"])
    rows = []
    for old, new in (("good", "worse"), ("good", "again"), ("worse", "good")):
        compared = status("compare", FOLDER / folders[old], FOLDER / folders[new], data(), *UNTIMED)
        rows.append([f"{old} to {new}", status("diff", results[old], results[new]), compared])
    print_table(["Exit status", "diff", "compare"], rows)


def main() -> None:
    checks = {check.__name__: check for check in (forms, cost, gates)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checks", nargs="*", choices=checks, default=checks)
    chosen = parser.parse_args().checks
    FOLDER.mkdir(parents=True, exist_ok=True)
    for kind in KINDS if "forms" in chosen else ["lora"]:
        train(kind)
    for name in chosen:
        checks[name]()


if __name__ == "__main__":
    main()
