"""Checks `ship` and the quality gates against plain scripts, on adapters that it trains first.

The adapters stay in benchmarks/output/shipping, and later calls use them again.
"""

import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import peft

from adapterbench.engines.llama_cpp.server import LLAMA_SERVER, llama_server
from benchmarks import labelling
from benchmarks.harness import (
    DEFAULT_EXPERIMENT,
    OUTPUT,
    ROOT,
    Table,
    judged,
    main,
    product,
    scratch_suite,
)
from benchmarks.small_labeller import write_rows

FOLDER = OUTPUT / "shipping"
FORM_TO_WRITE = {"lora": "gguf-q4_k_m", "qlora": "merged-4bit", "miss": "merged"}
TRAINED_ON = 108
EARLY_STEP = 4
HELD_OUT = labelling.rows()[TRAINED_ON:]
# These runs are for their answers, so they time as little as they can.
UNTIMED = ["--set=dataset.num_samples=1", "--set=max_new_tokens=2", "--set=num_inference_runs=1"]


def forms(examples: int = 24, kinds: Sequence[str] = tuple(FORM_TO_WRITE)) -> None:
    """Counts the right answers of each form, and of written folders, as plain scripts do."""
    rows = HELD_OUT[:examples]
    for kind in kinds:
        found = _ship(kind, examples)
        headings = [kind, f"Right of {examples}", "Plain script", "Keeps the quality"]
        table = Table(*headings, aim="within one answer of the plain script")
        for form in found["forms"]:
            name = form["name"]
            if form["skipped"]:
                table.add(name, f"Skipped: {form['skipped']}", "", "")
                continue
            right, plain_cell = round(form["exact_match"] * examples), ""
            if not name.startswith("gguf"):
                with scratch_suite() as scratch:
                    model = labelling.plain_form(
                        name, FOLDER / kind, trained_in_4_bits=kind == "qlora", scratch=scratch
                    )
                    plain = labelling.right_answers(model, rows)
                plain_cell = judged(plain, met=abs(plain - right) <= 1)
            table.add(name, right, plain_cell, form["keeps_quality"])
        print(f"\n{found['advice']}")
        _check_written(kind, FORM_TO_WRITE[kind], rows)
    if "lora" in kinds:
        _check_written("lora", "rank-8", rows)


def _ship(kind: str, examples: int, *flags: str) -> Any:
    options = [_data_option(examples), *UNTIMED, *flags]
    return product("ship", _trained(kind), *options, use_4bit=kind == "qlora").json


def _check_written(kind: str, form: str, rows: list[labelling.Row]) -> None:
    folder = FOLDER / f"{kind}.{form}"
    shutil.rmtree(folder, ignore_errors=True)
    found = _ship(kind, len(rows), f"--write={folder}", f"--form={form}")
    if not found["written"]:
        print(f"{form} was not written: {found['write_error']}")
        return
    if form.startswith("gguf"):
        right = _right_answers_in_llama_cpp(folder / "model.gguf", rows)
    elif (folder / "adapter_config.json").exists():
        model = peft.PeftModel.from_pretrained(labelling.load(), folder)
        right = labelling.right_answers(model, rows, reader=folder)
    else:
        right = labelling.right_answers(labelling.load(folder), rows, reader=folder)
    [share] = (each["exact_match"] for each in found["forms"] if each["name"] == form)
    measured = round(share * len(rows))
    print(f"Written {form}: {right} right, and {measured} when measured.", flush=True)


def _right_answers_in_llama_cpp(file: Path, rows: list[labelling.Row]) -> int:
    right = 0
    with llama_server(LLAMA_SERVER.find(None), file, [], {"ctx-size": 512}, 60) as server:
        for row in rows:
            *question, answer = row["messages"]
            body = {"messages": question, "temperature": 0, "max_tokens": 4}
            reply = server.client.ask("/v1/chat/completions", body)
            if reply["choices"][0]["message"]["content"].strip() == answer["content"]:
                right += 1
    return right


def cost(examples: int = 100, release: str = "") -> None:
    """Sets the time of `ship` against that of a checkout of the last release, in --release."""
    if not release:
        raise SystemExit("Name a checkout of the last release, with --release FOLDER.")
    checkout = Path(release)
    aim = "half of the release's time with the same advice, and 2.5 of its default runs"
    table = Table("", "Seconds", "Ratio", "Advice", aim=aim)
    with scratch_suite() as folder:
        # Outside this checkout, since the release would refuse the newer settings in its defaults.
        adapter = shutil.copytree(_trained("lora"), folder / "lora")
        data = write_rows(folder / "eval.jsonl", HELD_OUT[:examples])
        ship = partial(product, "ship", adapter, cwd=folder, dataset=data)

        old = ship(checkout=checkout)
        table.add("The release's `ship`", f"{old.seconds:.0f}", "", old.json["advice"])
        new = ship()
        ratio = new.seconds / old.seconds
        is_alike = all(new.json[key] == old.json[key] for key in ("choice", "smallest"))
        advice = judged(new.json["advice"], met=is_alike)
        table.add("`ship`", f"{new.seconds:.0f}", judged(f"{ratio:.2f}", met=ratio <= 0.5), advice)

        experiment = checkout / DEFAULT_EXPERIMENT.relative_to(ROOT)
        default = product(experiment, checkout=checkout, cwd=checkout, seed=42)
        assert default.result
        table.add("The release's default run", f"{default.seconds:.0f}", "", "")
        merged = ship("--form=merged", "--write=out")
        ratio = merged.seconds / default.seconds
        cells = [judged(f"{ratio:.2f}", met=ratio <= 2.5), merged.json["write_error"] or "Written."]
        table.add("`ship --form merged --write`", f"{merged.seconds:.0f}", *cells)


def gates(examples: int = 24) -> None:
    """Asks `diff` and `compare --threshold` about a worse retrain, an equal one and a better."""
    good = _trained("lora")
    folders = {"good": good, "again": good, "worse": FOLDER / "lora-early"}
    options = [_data_option(examples), *UNTIMED]
    results = {}
    for name, folder in folders.items():
        result = product(folder, *options, arms=["adapter"]).result
        results[name] = shutil.copy(result["path"], FOLDER / f"{name}.json")
        print(name, result["generation_info"]["quality"]["adapter"]["exact_match"])
    # This threshold on time is out of reach, so only the answers can fail a gate.
    threshold = "--threshold=1000"
    table = Table("Exit status", "diff", "compare", aim="only the worse retrain fails")
    for old, new in (("good", "worse"), ("good", "again"), ("worse", "good")):
        expected = 1 if new == "worse" else 0
        diff = product("diff", results[old], results[new], threshold)
        compare = product("compare", folders[old], folders[new], *options, threshold)
        cells = [judged(each.status, met=each.status == expected) for each in (diff, compare)]
        table.add(f"{old} to {new}", *cells)


def _trained(kind: str) -> Path:
    folder = FOLDER / kind
    if not folder.exists():
        labelling.train(kind, folder, labelling.rows()[:TRAINED_ON], early=EARLY_STEP)
    return folder


def _data_option(examples: int) -> str:
    FOLDER.mkdir(parents=True, exist_ok=True)
    file = write_rows(FOLDER / f"{examples}.jsonl", HELD_OUT[:examples])
    return f"--set=dataset.name={file}"


if __name__ == "__main__":
    main(forms, cost, gates)
