"""Compares three ways to time the default experiment, over fresh processes at equal wall time.

Runs are logged as they finish, and a second call goes on from the log. Delete it to start again.
"""

import argparse
import json
from statistics import fmean, median, stdev
from typing import Any

from benchmarks.common import DEFAULT_EXPERIMENT, OUTPUT, fresh_process, print_table
from benchmarks.estimators import alternatives
from benchmarks.neighbour import CONDITIONS, condition

METHODS = ("step", "sequential", "run")
LOG = OUTPUT / "precision.jsonl"
HEADINGS = "Machine|Method|Runs|Overhead, %|SD|Bias|Hold their mean|Half-width|Wall, s|Timed"
Row = dict[str, Any]


def measure_once(method: str, load: str, log: list[Row]) -> Row:
    with condition(load, at_most_s=600):
        if method == "sequential":
            wall = fmean(row["wall_s"] for row in select(log, "step", load))
            row, took = fresh_process("-m", "benchmarks.sequential", DEFAULT_EXPERIMENT, wall)
        else:
            arguments = [DEFAULT_EXPERIMENT, "--json", "--set", f"pairing={method}"]
            printed, took = fresh_process("run.py", *arguments)
            figures = printed["results"][0]["generation_info"]
            row = {
                "overhead": figures["overall"]["inference_overhead_pct"],
                "interval": figures["overall"]["inference_overhead_ci_pct"],
                "timed_s": figures["sampling"]["timed_s"],
                "merged": figures["arms"]["merged"]["overhead_pct"],
                "estimators": alternatives(printed["results"][0]["path"]),
            }
    return {"method": method, "condition": load, "wall_s": took, **row}


def select(log: list[Row], method: str, load: str) -> list[Row]:
    return [row for row in log if (row["method"], row["condition"]) == (method, load)]


def summarise(rows: list[Row], reference: float) -> list[object]:
    values = [row["overhead"] for row in rows]
    mean = fmean(values)
    intervals = [row["interval"] for row in rows if row["interval"]]
    return [
        rows[0]["condition"],
        rows[0]["method"],
        len(rows),
        f"{min(values):+.1f} to {max(values):+.1f}",
        f"{stdev(values):.2f}",
        f"{mean - reference:+.2f}",
        f"{sum(low <= mean <= high for low, high in intervals)} of {len(rows)}",
        f"{median((high - low) / 2 for low, high in intervals):.2f}",
        f"{fmean(row['wall_s'] for row in rows):.0f}",
        f"{min(row['timed_s'] / row['wall_s'] for row in rows):.0%}",
    ]


def print_estimators(groups: list[list[Row]]) -> None:
    def cell(rows: list[Row], name: str) -> str:
        values = [row["estimators"][name] for row in rows]
        return f"{fmean(values):+.2f} ({stdev(values):.2f})"

    print("\nThe same samples by other estimators, as mean (SD):\n")
    print_table(
        ["Estimator", *(rows[0]["condition"] for rows in groups)],
        ([name, *(cell(rows, name) for rows in groups)] for name in groups[0][0]["estimators"]),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10, help="for each method and condition")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--conditions", nargs="+", choices=CONDITIONS, default=CONDITIONS)
    options = parser.parse_args()
    OUTPUT.mkdir(exist_ok=True)
    log = [json.loads(line) for line in LOG.read_text().splitlines()] if LOG.exists() else []
    # The methods take turns, so that all of them meet the same hours of the machine. Step pairing
    # is always among them, since it sets the wall time.
    for run in range(options.runs):
        for load in options.conditions:
            for method in dict.fromkeys(["step", *options.methods]):
                if len(select(log, method, load)) <= run:
                    log.append(measure_once(method, load, log))
                    with LOG.open("a") as file:
                        print(json.dumps(log[-1]), file=file)
    groups = [select(log, method, load) for load in CONDITIONS for method in METHODS]
    if groups := [rows for rows in groups if len(rows) > 1]:
        reference = fmean(row["overhead"] for row in groups[0])
        print(f"Bias is against the mean of the first row, {reference:+.2f}%.\n")
        print_table(HEADINGS.split("|"), (summarise(rows, reference) for rows in groups))
        print_estimators([rows for rows in groups if rows[0]["method"] == "step"])


if __name__ == "__main__":
    main()
