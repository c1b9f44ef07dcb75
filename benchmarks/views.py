"""Times `diff` and `report` on 100 to 1,000 results, which are renamed copies of results/."""

import itertools
import json
import tempfile
from pathlib import Path

from benchmarks.common import ROOT, fresh_process, print_table

COUNTS = (100, 300, 1000)


def main() -> None:
    stored = [json.loads(file.read_text()) for file in sorted(ROOT.glob("results/*.json"))]
    originals = [each for each in stored if each["run_info"].get("command", "run") == "run"]
    rows = []
    for count in COUNTS:
        with tempfile.TemporaryDirectory() as scratch:
            old, new = Path(scratch, "old"), Path(scratch, "new")
            for day, folder in enumerate((old, new), 1):
                folder.mkdir()
                for number, result in zip(range(count), itertools.cycle(originals)):
                    changes = {"experiment_name": f"copy--{number}", "timestamp": f"2026-01-0{day}"}
                    copy = result | {"run_info": result["run_info"] | changes}
                    (folder / f"{number}.json").write_text(json.dumps(copy))
            compared, diff_s = fresh_process("run.py", "diff", old, new, "--json")
            page = Path(scratch, "report.html")
            drawn, report_s = fresh_process("run.py", "report", new, "--output", page, "--json")
            assert len(compared["experiments"]) == drawn["results"] == count
            rows.append([count, f"{diff_s:.1f}", f"{report_s:.1f}", page.stat().st_size // 1024])
    print_table(["Results", "diff, s", "report, s", "Page, KiB"], rows)


if __name__ == "__main__":
    main()
