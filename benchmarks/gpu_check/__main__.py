"""Runs every path that differs on a GPU, and writes a table of what passed."""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from transformers.utils import logging

from adapterbench.engines.transformers.hub_kernels import (
    hub_kernels_in_transformers,
    refuse_hub_kernels_in_bitsandbytes,
)
from benchmarks.gpu_check.checks import CHECKS, Check, LeftOut
from benchmarks.gpu_check.suite import LIMIT_S, Suite
from benchmarks.harness import OUTPUT, scratch_suite

FAILED = "FAILED"
_HEADER = "| Check | Outcome | Figures | Seconds |\n|---|---|---|--:|"


class Outcome(NamedTuple):
    verdict: str
    figures: str


def outcome_of(check: Check, suite: Suite) -> Outcome:
    try:
        found = check(suite)
    except LeftOut as reason:
        return Outcome("left out", str(reason))
    except subprocess.TimeoutExpired:
        return Outcome(FAILED, f"the {LIMIT_S} s for all checks ran out")
    except Exception as error:
        return Outcome(FAILED, " ".join(f"{type(error).__name__}: {error}".split()))
    if not found.is_right:
        return Outcome(FAILED, found.figures)
    if suite.is_pretend and found.times_are_right is not None:
        return Outcome("ran", found.figures)
    return Outcome(FAILED if found.times_are_right is False else "passed", found.figures)


def where_it_ran(suite: Suite) -> str:
    if suite.is_pretend:
        return (
            "This ran on the pretend GPU, whose times mean nothing. A check that rests on them "
            'reads "ran", and was not judged. It is no proof of a real card.'
        )
    if suite.has_card:
        return "This ran on a CUDA device."
    return "This ran on the CPU, so no CUDA path was run."


def main() -> int:
    by_name = {check.__name__: check for check in CHECKS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=OUTPUT / "gpu-check.md")
    parser.add_argument("--only", nargs="+", choices=by_name, metavar="CHECK", help="such as qlora")
    options = parser.parse_args()
    logging.disable_progress_bar()
    refuse_hub_kernels_in_bitsandbytes()
    rows, failures = [], 0
    with scratch_suite() as top, hub_kernels_in_transformers(wanted=False):
        suite = Suite(top)
        print(_HEADER)
        for name in options.only or by_name:
            started = time.monotonic()
            verdict, figures = outcome_of(by_name[name], suite)
            rows.append(f"| `{name}` | {verdict} | {figures} | {time.monotonic() - started:.0f} |")
            print(rows[-1], flush=True)
            failures += verdict == FAILED
    summary = f"{where_it_ran(suite)} {failures} of {len(rows)} checks failed."
    machine = [f"- {key}: {value}" for key, value in suite.machine.items() if value]
    options.output.parent.mkdir(parents=True, exist_ok=True)
    lines = ["# gpu-check", "", summary, "", _HEADER, *rows, "", *machine]
    options.output.write_text("\n".join(lines) + "\n")
    print(f"\n{summary} The table is in {options.output}.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
