"""What a run prints: one experiment's summary, or a line for each of a suite and then a table."""

import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from adapterbench.analysis.headline import leading_arm, overheads
from adapterbench.commands import options, view_of
from adapterbench.experiment.paths import TEMPORARY
from adapterbench.experiment.sweep import plain
from adapterbench.files import label
from adapterbench.jsonfile import encode
from adapterbench.runner.saving import Outcome
from adapterbench.runner.selection import Selection
from adapterbench.schema.generation import ArmResult
from adapterbench.schema.result import Result
from adapterbench.stats.samples import BASE
from adapterbench.views import grids
from adapterbench.views.document import Block, Grid, Heading, Items, Paragraph
from adapterbench.views.findings import warnings_once
from adapterbench.views.summary import summary
from adapterbench.views.terminal import print_blocks
from adapterbench.views.text import change_text, console, counted, number, percent, say

remark = partial(say, stderr=True)


class OutcomeView:
    """Prints a run's outcomes. Call `add` as each experiment ends, and then `finish`."""

    def __init__(self, selection: Selection, as_json: bool, verbose: bool) -> None:
        self._selection = selection
        self._as_json = as_json
        self._verbose = verbose
        self._outcomes: list[Outcome] = []
        for error in dict.fromkeys(selection.refused.values()):
            remark(f"Error: {error}")
        for note in selection.notes:
            remark(note)

    def add(self, outcome: Outcome) -> None:
        self._outcomes.append(outcome)
        if not self._selection.is_suite:
            self._show_alone(outcome)
        elif not outcome.cached:
            count = f"{len(self._outcomes)} of {len(self._selection.experiments)}"
            remark(f"{one_line(outcome)} [{count}]")
        if outcome.save_error:
            where = f" It is in {label(outcome.path)}." if outcome.path else ""
            remark(
                f"The result could not be written where it belongs ({outcome.save_error}).{where}"
            )
            if not outcome.path and not self._as_json:
                remark("No other folder took it either, so it follows on stdout.")
                sys.stdout.write(encode(outcome.result.to_dict()))

    def finish(self) -> None:
        selection = self._selection
        places = {experiment.name: place for place, experiment in enumerate(selection.experiments)}
        outcomes = sorted(
            self._outcomes, key=lambda o: places[o.result.run_info.experiment_name or ""]
        )
        say_what_was_replaced(outcomes)
        if self._as_json:
            results = [
                {"path": str(o.path) if o.path else None, "cached": o.cached, **o.result.to_dict()}
                for o in outcomes
            ]
            sys.stdout.write(encode({"results": results, "refused": selection.refused}))
        elif not selection.experiments:
            console().print("No experiment folder differs from that ref.")
        elif selection.is_suite:
            planned = len(selection.experiments)
            print_blocks(console(), describe_suite(planned, outcomes, selection.refused))

    def _show_alone(self, outcome: Outcome) -> None:
        run = outcome.result.run_info
        to_stderr = self._as_json or run.status != "success"
        if outcome.bad_input:
            remark(f"Error: {run.error}")
        elif not self._as_json or run.status != "success":
            name = run.experiment_name or ""
            view = view_of(outcome.result)
            print_blocks(
                console(stderr=to_stderr), summary(name, outcome.result, view, self._verbose)
            )
        if outcome.path:
            say(f"Saved:   {label(outcome.path)}", stderr=to_stderr)


def say_what_was_replaced(outcomes: Sequence[Outcome]) -> None:
    """Says which stored results of other work were replaced, with one line for each reason.

    A changed default replaces every result for the same reason, which should be said only once.
    """
    files: dict[str, list[str]] = {}
    for outcome in outcomes:
        if outcome.replaced and outcome.path:
            files.setdefault(outcome.replaced, []).append(label(outcome.path))
    for reason, (first, *others) in files.items():
        which = f"{first} and {len(others)} more" if others else first
        kept = "Those are" if others else "That one is"
        remark(f"{which} held the result of other work ({reason}). {kept} kept in {TEMPORARY}/.")


def status_of(outcome: Outcome) -> str:
    if outcome.cached:
        return "cached"
    status = outcome.result.run_info.status
    return "ran" if status == "success" else status.value


def one_line(outcome: Outcome) -> str:
    run = outcome.result.run_info
    figures = (f"{arm} {change_text(change)}" for arm, change in overheads(outcome.result).items())
    detail = run.error if run.status != "success" else ", ".join(figures)
    return f"{run.experiment_name}: {status_of(outcome)}: {detail}"


def describe_suite(
    planned: int, outcomes: Sequence[Outcome], refused: Mapping[str, str]
) -> Iterator[Block]:
    results = [outcome.result for outcome in outcomes]
    yield from _finding_of_a_sweep(results)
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
    if warnings := warnings_once(outcome.result for outcome in outcomes if not outcome.cached):
        yield Heading("Warnings")
        yield Items(warnings)
    if folders := dict.fromkeys(Path(o.path).parent for o in outcomes if o.path):
        yield Paragraph(f"Results: {', '.join(f'{label(folder)}/' for folder in folders)}")


def _finding_of_a_sweep(results: Sequence[Result]) -> Iterator[Block]:
    """Yields a sentence on the range of the overhead, if one experiment was swept."""
    swept = set()
    points = {}
    for result in results:
        sweep = result.run_info.sweep
        _, arm = leading_arm(result)
        if sweep and arm.overhead and result.run_info.status == "success":
            swept.add(sweep.experiment)
            point = " ".join(f"{key}={plain(value)}" for key, value in sweep.point.items())
            points[point] = arm.overhead
    if len(swept) != 1 or len(points) < 2:
        return
    least, *_, most = sorted(points, key=lambda point: points[point].value)
    low, high = points[least], points[most]
    text = (
        f"The overhead goes from {percent(low.value)} with {least} "
        f"to {percent(high.value)} with {most}."
    )
    if not (low.interval and high.is_above(low.interval[1])):
        text += " Their intervals do not tell the two apart, so that may be chance."
    yield Paragraph(text, "bold")


def _tables(outcomes: Sequence[Outcome]) -> Iterator[Block]:
    """Yields the table of a suite's overheads, and for sweeps a second of speed and memory."""
    results = [outcome.result for outcome in outcomes]
    sweeps = [sweep for result in results if (sweep := result.run_info.sweep)]
    one_experiment = len({sweep.experiment for sweep in sweeps}) == 1
    costs = []
    speeds = []
    label_columns = 1
    for outcome, result in zip(outcomes, results, strict=True):
        run = result.run_info
        labels = {"Experiment": run.sweep.experiment if run.sweep else run.experiment_name or ""}
        if run.sweep:
            point = {key: plain(value) for key, value in run.sweep.point.items()}
            labels = point if one_experiment else labels | point
        label_columns = len(labels)
        costs.append(labels | {"Status": status_of(outcome)})
        if run.status == "success":
            costs[-1] |= {
                arm.title(): change_text(change) for arm, change in overheads(result).items()
            }
            speeds.append(labels | _speed(result))
    yield Grid.of(costs, label_columns + 1)
    if speeds:
        yield Paragraph("Each percentage is extra time over the base, with its 95% interval.")
    # A sweep may change the work itself, so it also shows what that takes.
    if sweeps and speeds:
        yield Grid.of(speeds, label_columns)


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


def exit_status(outcome: Outcome) -> int:
    if outcome.interrupted:
        return options.INTERRUPTED
    if outcome.bad_input:
        return options.BAD_INPUT
    succeeded = outcome.result.run_info.status == "success" and not outcome.save_error
    return options.SUCCESS if succeeded else options.FAILED
