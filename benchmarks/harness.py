"""The harness that every benchmark runs on.

A benchmark is a module that hands its checks to `main`. A check is a function: its name is the name
on the command line, its docstring is the help, and its parameters are the options.

    def overhead(runs: int = 3) -> None:
        '''Measures the default experiment beside a busy process.'''
        table = Table("Overhead", aim="under 10%")
        with neighbour("bursts"):
            for _ in repeats(runs):
                found = product(DEFAULT_EXPERIMENT, seed=1).result["headline"]["adapter"]
                table.add(judged(overhead_text(found), met=found["overhead_pct"] < 10))

    if __name__ == "__main__":
        main(overhead)

This module imports no torch, so that it adds nothing to the memory of what is measured.
"""

import argparse
import inspect
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median, stdev
from typing import Any, NamedTuple

import psutil

from adapterbench.stats.change import Change
from adapterbench.views.text import change_text

ROOT = Path(__file__).parents[1]
OUTPUT = ROOT / "benchmarks" / "output"
DEFAULT_EXPERIMENT = ROOT / "experiments" / "lora" / "llama-r8"
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"

Check = Callable[..., None]


# Declaring checks


def main(*checks: Check) -> None:
    """Runs the checks that the command line names, or all of them if it names none."""
    by_name = {check.__name__: check for check in checks}
    parser = _parser(checks)
    given = vars(parser.parse_args())
    names = given.pop("checks") or list(by_name)
    for name in names:
        if name not in by_name:
            parser.error(f"there is no check {name!r}. Choose from: {', '.join(by_name)}")
    for option in given:
        if not any(option in _defaults(by_name[name]) for name in names):
            parser.error(f"{_flag(option)} is no option of {' or '.join(names)}")

    for name in names:
        options = {key: value for key, value in given.items() if key in _defaults(by_name[name])}
        if len(names) == 1:
            by_name[name](**options)
            return
        # Each gets a process, since a check may leave threads and allocator settings behind.
        print(f"\n## {name}", flush=True)
        command = [sys.executable, "-m", _running_module(), name, *_as_arguments(options)]
        if subprocess.run(command, cwd=ROOT).returncode:
            raise SystemExit(f"The check {name} did not finish.")


def _parser(checks: Sequence[Check]) -> argparse.ArgumentParser:
    described = [
        f"  {check.__name__}\n{textwrap.indent(inspect.getdoc(check) or '', ' ' * 6)}"
        for check in checks
    ]
    parser = argparse.ArgumentParser(
        prog=f"python -m {_running_module()}",
        description=sys.modules["__main__"].__doc__,
        epilog="\n".join(["checks:", *described]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument("checks", nargs="*", default=[], metavar="CHECK", help="default: all")
    defaults_by_option: dict[str, dict[str, Any]] = {}
    for check in checks:
        for option, default in _defaults(check).items():
            defaults_by_option.setdefault(option, {})[check.__name__] = default
    for option, by_check in defaults_by_option.items():
        flag, example = _flag(option), next(iter(by_check.values()))
        text = ", ".join(f"{name} (default: {value})" for name, value in by_check.items())
        if isinstance(example, bool):
            parser.add_argument(flag, action="store_true", help=f"for {text}")
        elif isinstance(example, tuple):
            kind = type(example[0]) if example else str
            parser.add_argument(flag, nargs="+", type=kind, help=f"for {text}")
        else:
            parser.add_argument(flag, type=type(example), help=f"for {text}")
    return parser


def _defaults(check: Check) -> dict[str, Any]:
    """Returns a check's options. Each takes the type of its default, and a tuple takes several."""
    return {name: each.default for name, each in inspect.signature(check).parameters.items()}


def _flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def _as_arguments(options: Mapping[str, Any]) -> Iterator[str]:
    for option, value in options.items():
        yield _flag(option)
        if isinstance(value, list):
            yield from map(str, value)
        elif not isinstance(value, bool):
            yield str(value)


def _running_module() -> str:
    spec = sys.modules["__main__"].__spec__
    assert spec, "Run a benchmark as: python -m benchmarks.NAME"
    return spec.name


def repeats(runs: int) -> Iterator[int]:
    """Counts from 0, and shows the progress on stderr."""
    for number in range(runs):
        print(f"Run {number + 1} of {runs}", file=sys.stderr, flush=True)
        yield number


# Files


@contextmanager
def scratch_suite() -> Iterator[Path]:
    """Gives an empty folder for models, experiments and results, and deletes it afterwards."""
    with tempfile.TemporaryDirectory(prefix="benchmark-") as folder:
        yield Path(folder)


def write_copies(folder: Path, results: Sequence[Any], count: int, day: int) -> Path:
    """Fills a new folder with renamed copies of results, dated to a day of January 2026."""
    folder.mkdir()
    for number in range(count):
        result = results[number % len(results)]
        changes = {"experiment_name": f"copy--{number}", "timestamp": f"2026-01-{day:02}"}
        copy = result | {"run_info": result["run_info"] | changes}
        (folder / f"{number}.json").write_text(json.dumps(copy))
    return folder


def shipped_text_generation() -> list[Path]:
    """Returns the experiments that use the default model and engine."""
    return sorted(ROOT.glob("experiments/*/llama-*"))


# Running the product


@dataclass(frozen=True)
class Finished:
    """A process that has ended."""

    stdout: str
    stderr: str
    status: int
    seconds: float

    @property
    def json(self) -> Any:
        """The document that it printed. If there is none, the benchmark stops with its error."""
        if not self.stdout:
            raise SystemExit(self.stderr)
        return json.loads(self.stdout)

    @property
    def results(self) -> list[Any]:
        """The results of a run. If it failed, the benchmark stops with its error."""
        if self.status:
            raise SystemExit(self.stderr or self.stdout)
        return list(self.json["results"])

    @property
    def result(self) -> Any:
        """The result of a run of one experiment."""
        return self.results[0]


def command_line(*arguments: object, checkout: Path = ROOT, **settings: Any) -> list[str]:
    """Returns the command for `run.py`, with a `--set` for each setting."""
    sets = [f"--set={key}={json.dumps(value, default=str)}" for key, value in settings.items()]
    return [sys.executable, str(checkout / "run.py"), *map(str, arguments), *sets]


def product(
    *arguments: object,
    checkout: Path = ROOT,
    cwd: Path = ROOT,
    env: Mapping[str, str] | None = None,
    **settings: Any,
) -> Finished:
    """Runs `run.py --json` as a user would. Any setting keeps the result out of results/."""
    command = command_line(*arguments, "--json", checkout=checkout, **settings)
    return _finish(command, cwd=cwd, env=env or {})


def in_fresh_process(module: str, function: str, **arguments: Any) -> Finished:
    """Calls a function in a new Python, which prints the value as JSON."""
    call = f"{module}.{function}(**{arguments!r})"
    code = f"import json, {module}; print(json.dumps({call}))"
    return _finish([sys.executable, "-c", code], cwd=ROOT, env={})


def _finish(command: Sequence[str], cwd: Path, env: Mapping[str, str]) -> Finished:
    started = time.monotonic()
    done = subprocess.run(command, cwd=cwd, env=os.environ | env, capture_output=True, text=True)
    seconds = time.monotonic() - started
    return Finished(stdout=done.stdout, stderr=done.stderr, status=done.returncode, seconds=seconds)


class Cost(NamedTuple):
    """The wall time of a command, and the most RAM that its processes held together."""

    seconds: float
    peak_mib: float


def cost_of(*arguments: object, cwd: Path = ROOT, **settings: Any) -> Cost:
    """Runs `run.py`, and watches the memory of it, its worker and any llama-server."""
    started, peak_kib = time.monotonic(), 0
    command = command_line(*arguments, **settings)
    with psutil.Popen(command, cwd=cwd, stdout=subprocess.DEVNULL) as run:
        while run.poll() is None:
            with suppress(psutil.Error, OSError):
                servers = [p for p in run.children(recursive=True) if p.name() == "llama-server"]
                processes = [run, *run.children(), *servers]
                peak_kib = max(peak_kib, sum(peak_kib_of(each.pid) for each in processes))
            time.sleep(0.5)  # A look takes milliseconds, and disturbs the run's timing.
    if run.returncode:
        raise SystemExit(run.returncode)
    return Cost(seconds=time.monotonic() - started, peak_mib=peak_kib / 1024)


def peak_kib_of(pid: int) -> int:
    """Returns the kernel's high-water mark of a process's RAM, or 0 if the process has ended."""
    found = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) if found else 0


# A busy neighbour

RHYTHMS = {
    "flickers": {"pause_s": (0.02, 0.15), "busy_s": (0.005, 0.04)},
    "bursts": {"pause_s": (0.1, 1.0), "busy_s": (0.05, 0.6)},
    "spells": {"pause_s": (0.5, 3.0), "busy_s": (0.2, 1.5)},
    "steady": {"pause_s": (0.0, 0.0), "busy_s": (1.0, 1.0)},
}


@contextmanager
def neighbour(condition: str, at_most_s: float = 3600) -> Iterator[None]:
    """Keeps one core busy in one of the `RHYTHMS`, or does nothing if the condition is "calm"."""
    if condition == "calm":
        yield
        return
    if condition not in RHYTHMS:
        raise SystemExit(f"There is no condition {condition!r}. Use calm, {', '.join(RHYTHMS)}.")
    code = f"import {__name__} as h; print(flush=True); h.keep_busy({condition!r}, {at_most_s})"
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, stdout=subprocess.PIPE) as busy:
        assert busy.stdout
        try:
            busy.stdout.readline()  # Its imports would be a burst outside the rhythm.
            yield
        finally:
            busy.kill()


def keep_busy(condition: str, seconds: float) -> None:
    rhythm, end = RHYTHMS[condition], time.monotonic() + seconds
    while time.monotonic() < end:
        time.sleep(random.uniform(*rhythm["pause_s"]))
        spin(min(random.uniform(*rhythm["busy_s"]), end - time.monotonic()))


def spin(seconds: float) -> None:
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        pass


# Tables


class Table:
    """A Markdown table under its aim. Each row is printed as soon as it is added."""

    def __init__(self, *headings: str, aim: str = "") -> None:
        print(f"\nAim: {aim}. **Bold** marks a miss.\n" if aim else "")
        self.add(*headings)
        self.add(*["---"] * len(headings))

    def add(self, *cells: object) -> None:
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def judged(cell: object, *, met: bool) -> str:
    """Returns the text of a cell, in bold if it misses its aim."""
    return str(cell) if met else f"**{cell}**"


def error_text(found: float, expected: float, *, within: float) -> str:
    """Returns the relative error, in bold if it is larger than `within`."""
    error = found / expected - 1
    return judged(f"{error:+.1%}", met=abs(error) <= within)


def overhead_text(figure: Mapping[str, Any], key: str = "overhead") -> str:
    """Returns a percentage of the product's JSON, with its interval."""
    return change_text(Change(figure[f"{key}_pct"], figure[f"{key}_ci_pct"]))


def mean_and_sd(values: Sequence[float]) -> str:
    return f"{fmean(values):+.2f} ({sd(values):.2f})"


def median_and_range(values: Sequence[float]) -> str:
    return f"{median(values):,.0f} ({min(values):,.0f} to {max(values):,.0f})"


def sd(values: Sequence[float]) -> float:
    """Returns the standard deviation, which is NaN for a single value."""
    return stdev(values) if len(values) > 1 else float("nan")


def median_half_width(intervals: Iterable[Sequence[float] | None]) -> float:
    halves = [(high - low) / 2 for low, high in filter(None, intervals)]
    return median(halves) if halves else float("nan")


def count_holding(value: float, intervals: Iterable[Sequence[float] | None]) -> int:
    return sum(low <= value <= high for low, high in filter(None, intervals))
