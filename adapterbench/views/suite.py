"""The table that a suite ends in."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from adapterbench.experiment.jsonfile import label
from adapterbench.experiment.sweep import plain
from adapterbench.launch import Outcome
from adapterbench.results.diff import overheads
from adapterbench.results.format import Arm, BenchmarkResult
from adapterbench.views.document import Block, Grid, Heading, Items, Paragraph
from adapterbench.views.text import MISSING, counted, milliseconds, number, with_interval


def status_of(outcome: Outcome) -> str:
    status = outcome.result.run_info.status
    return "cached" if outcome.cached else "ran" if status == "success" else status.value


def one_line(outcome: Outcome) -> str:
    run = outcome.result.run_info
    figures = (f"{arm} {with_interval(*own)}" for arm, own in overheads(outcome.result).items())
    detail = run.error if run.status != "success" else ", ".join(figures)
    return f"{run.experiment_name}: {status_of(outcome)}: {detail}"


def describe_suite(
    planned: int, outcomes: Sequence[Outcome], refused: Mapping[str, str]
) -> Iterator[Block]:
    results = [outcome.result for outcome in outcomes]
    if results:
        yield _table(outcomes)
    counts = Counter(map(status_of, outcomes))
    counts.update({"refused": len(refused), "not run": planned - len(outcomes)})
    tally = ", ".join(f"{count} {status}" for status, count in counts.items() if count)
    lines = [f"{counted(planned + len(refused), 'experiment')}: {tally}."]
    if counts["cached"]:
        lines.append("--force runs the cached ones again.")
    if counts["not run"] or counts["cancelled"]:
        lines.append("The same command, without --force, resumes.")
    yield Paragraph(" ".join(lines), "bold")
    errors = {r.run_info.experiment_name or "": e for r in results if (e := r.run_info.error)}
    if problems := [f"{name}: {error}" for name, error in {**errors, **refused}.items()]:
        yield from (Heading("Errors"), Items(problems))
    warned: dict[str, list[str]] = {}
    for run in (outcome.result.run_info for outcome in outcomes if not outcome.cached):
        for warning in run.warnings:
            warned.setdefault(warning, []).append(run.experiment_name or "")
    if warned:
        yield Heading("Warnings")
        yield Items([f"{', '.join(own)}: {warning}" for warning, own in warned.items()])
    if folders := dict.fromkeys(Path(o.path).parent for o in outcomes if o.path):
        yield Paragraph(f"Results: {', '.join(f'{label(folder)}/' for folder in folders)}")


def _table(outcomes: Sequence[Outcome]) -> Grid:
    runs = [outcome.result.run_info for outcome in outcomes]
    keys = list(dict.fromkeys(key for run in runs if run.sweep for key in run.sweep.point))
    arms = list(dict.fromkeys(arm for o in outcomes for arm in overheads(o.result)))
    rows = []
    for outcome, run in zip(outcomes, runs, strict=True):
        done = run.status == "success"
        own = overheads(outcome.result) if done else {}
        rows.append(
            [
                run.sweep.experiment if run.sweep else run.experiment_name or "",
                *(plain(run.sweep.point[key]) if run.sweep else MISSING for key in keys),
                status_of(outcome),
                *(with_interval(*own[arm]) if arm in own else MISSING for arm in arms),
                *(cell if done else MISSING for cell in _facts(outcome.result, bool(keys))),
            ]
        )
    facts = ["Adapter MiB", "Total ms", "Peak MiB"]
    headings = ["Experiment", *keys, "Status", *(arm.title() for arm in arms), *facts]
    return Grid(headings, rows, 2 + len(keys))


def _facts(result: BenchmarkResult, swept: bool) -> list[str]:
    """A sweep may change the work itself, so it also shows what that takes."""
    arms = result.generation_info.arms
    arm = (arms.get("adapter") or arms.get("base") or Arm()) if swept else Arm()
    return [
        number(result.meta_info.model_size.adapter_size_mb, 2),
        milliseconds(arm.total_time),
        number(arm.peak_accelerator_memory_mb or arm.peak_ram_memory_mb),
    ]
