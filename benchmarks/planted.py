"""Runs `calibrate` in fresh processes, and averages what came back. Other options go to it."""

import argparse
from statistics import fmean, stdev

from benchmarks.common import fresh_process, print_table
from benchmarks.neighbour import add_condition, condition


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--runs", type=int, default=5)
    add_condition(parser)
    options, others = parser.parse_known_args()
    with condition(options.condition):
        runs = [
            fresh_process("run.py", "calibrate", "--json", *others)[0] for _ in range(options.runs)
        ]
    rows = []
    for checks in zip(*(run["checks"] for run in runs), strict=True):
        errors = [check["overhead_pct"] - check["planted_pct"] for check in checks]
        planted = fmean(check["planted_pct"] for check in checks)
        figures = planted, planted + fmean(errors), fmean(errors)
        rows.append([checks[0]["name"], *(f"{x:+.2f}" for x in figures), f"{stdev(errors):.2f}"])
    print_table(["Cost", "Planted, %", "Recovered, %", "Error", "SD of the error"], rows)
    print(f"\nPassed: {sum(run['passed'] for run in runs)} of {len(runs)}.")
    print("Smallest detectable, %:", *(run["smallest_detectable_pct"] for run in runs))


if __name__ == "__main__":
    main()
