"""The table that a suite ends in."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from adapterbench.comparison.figures import overheads
from adapterbench.experiment.jsonfile import label
from adapterbench.experiment.sweep import plain
from adapterbench.runner.saving import Outcome
from adapterbench.schema.generation import ArmResult
from adapterbench.schema.result import Result
from adapterbench.stats.samples import BASE
from adapterbench.views import grids
from adapterbench.views.document import Block, Grid, Heading, Items, Paragraph
from adapterbench.views.text import counted, number, some, with_interval


def status_of(outcome: Outcome) -> str:
    if outcome.cached:
        return "cached"
    status = outcome.result.run_info.status
    return "ran" if status == "success" else status.value


def one_line(outcome: Outcome) -> str:
    run = outcome.result.run_info
    figures = (f"{arm} {with_interval(*pct)}" for arm, pct in overheads(outcome.result).items())
    detail = run.error if run.status != "success" else ", ".join(figures)
    return f"{run.experiment_name}: {status_of(outcome)}: {detail}"


def describe_suite(
    planned: int, outcomes: Sequence[Outcome], refused: Mapping[str, str]
) -> Iterator[Block]:
    results = [outcome.result for outcome in outcomes]
    if results:
        yield from _tables(outcomes)
    counts = Counter(map(status_of, outcomes))
    counts.update({"refused": len(refused), "not run": planned - len(outcomes)})
    tally = ", ".join(f"{count} {status}" for status, count in counts.items() if count)
    lines = [f"{counted(planned + len(refused), 'experiment')}: {tally}."]
    if counts["cached"]:
        lines.append("--force runs the cached ones again.")
    if counts["not run"] or counts["cancelled"]:
        lines.append("The same command, without --force, resumes.")
    yield Paragraph(" ".join(lines), "bold")
    runs = [result.run_info for result in results]
    errors = {run.experiment_name or "": run.error for run in runs if run.error}
    if problems := [f"{name}: {error}" for name, error in {**errors, **refused}.items()]:
        yield Heading("Errors")
        yield Items(problems, may_wrap=False)
    warned: dict[str, list[str]] = {}
    for run in (outcome.result.run_info for outcome in outcomes if not outcome.cached):
        for warning in run.warnings:
            warned.setdefault(warning, []).append(run.experiment_name or "")
    if warned:
        yield Heading("Warnings")
        yield Items([f"{some(names)}: {warning}" for warning, names in warned.items()])
    if folders := dict.fromkeys(Path(o.path).parent for o in outcomes if o.path):
        yield Paragraph(f"Results: {', '.join(f'{label(folder)}/' for folder in folders)}")


def _tables(outcomes: Sequence[Outcome]) -> Iterator[Block]:
    results = [outcome.result for outcome in outcomes]
    sweeps = [sweep for result in results if (sweep := result.run_info.sweep)]
    one_experiment = len({sweep.experiment for sweep in sweeps}) == 1
    costs = []
    speeds = []
    left = 1
    for outcome, result in zip(outcomes, results, strict=True):
        run = result.run_info
        labels = {"Experiment": run.sweep.experiment if run.sweep else run.experiment_name or ""}
        if run.sweep:
            point = {key: plain(value) for key, value in run.sweep.point.items()}
            labels = point if one_experiment else labels | point
        left = len(labels)
        costs.append(labels | {"Status": status_of(outcome)})
        if run.status == "success":
            costs[-1] |= {
                arm.title(): with_interval(*pct) for arm, pct in overheads(result).items()
            }
            speeds.append(labels | _speed(result))
    yield Grid.of(costs, left + 1)
    # A sweep may change the work itself, so it also shows what that takes.
    if sweeps and speeds:
        yield Grid.of(speeds, left)


def _speed(result: Result) -> dict[str, str]:
    info = result.generation_info
    arm = info.arms.get(info.subject or BASE) or info.arms.get(BASE) or ArmResult()
    loaded = [log for log in info.memory.memory_logs if log.stage.endswith("model_loaded")]
    loaded_mb = None
    if loaded:
        loaded_mb = loaded[-1].accelerator_allocated_mb or loaded[-1].ram_mb
    return grids.speeds(arm) | {
        "Adapter MiB": number(result.meta_info.model_size.adapter_size_mb, 2),
        "Loaded MiB": number(loaded_mb),
        "Peak MiB": number(arm.peak_accelerator_memory_mb or arm.peak_ram_memory_mb),
    }
