"""A result on one screen."""

import io
from collections.abc import Iterator

from rich.console import Console
from rich.text import Text

from adapterbench.comparison.comparability import settings_of
from adapterbench.comparison.figures import leading_arm
from adapterbench.comparison.memory import ram_resolution
from adapterbench.schema.generation import GenerationInfo
from adapterbench.schema.result import BenchmarkResult
from adapterbench.schema.run import BenchmarkStatus
from adapterbench.views import grids
from adapterbench.views.document import Block, show, without_detail
from adapterbench.views.findings import about_arm, next_step
from adapterbench.views.studies import StudyView
from adapterbench.views.text import (
    WIDTH,
    console,
    counted,
    number,
    percent,
    printable,
    some,
    wrapped,
)

Part = str | Text | list[Block]
_STOPS = {
    "time_budget_s": "until time_budget_s was spent",
    "num_inference_runs": "all that num_inference_runs asks for",
    "precision_pct": "until precision_pct was reached",
}


def show_summary(
    screen: Console, name: str, result: BenchmarkResult, study: StudyView, detailed: bool = False
) -> None:
    for part in summary_parts(name, result, study, detailed):
        if isinstance(part, list):
            show(screen, part)
        elif isinstance(part, Text) and part.no_wrap:
            screen.print(part, soft_wrap=True)
        else:
            style = part.style if isinstance(part, Text) else ""
            screen.print(Text(wrapped(str(part), screen.width), style), soft_wrap=True)


def summary_text(
    name: str, result: BenchmarkResult, study: StudyView, detailed: bool = False, width: int = WIDTH
) -> str:
    screen = console(buffer := io.StringIO())
    screen.width = width
    show_summary(screen, name, result, study, detailed)
    return buffer.getvalue()


def summary_parts(
    name: str, result: BenchmarkResult, study: StudyView, detailed: bool
) -> Iterator[Part]:
    run, info = result.run_info, result.generation_info
    yield _heading(name, result)
    timed = any(arm.total_time is not None for arm in info.arms.values())
    if run.status is not BenchmarkStatus.SUCCESS:
        cause = f": {run.error}" if run.error else ""
        ending = printable(f"{run.status.title()} at stage {run.stage}{cause}")
        yield Text(ending, "bold red", no_wrap=True)
        yield from ["The figures are from the samples so far."] * timed
    yield ""
    if conclusion := study.conclusion(result):
        yield from (Text(conclusion, "bold"), Text())
    if run.command == "run":
        yield from _figures(result, timed, detailed)
    elif blocks := (timed or study.has_own_times) and study.describe(result):
        yield blocks if detailed else list(without_detail(blocks))
        yield ""
    if result.concurrency:
        yield "Under load: the base's figures, and each arm's change with its 95% interval."
        yield [grids.by_load(result.concurrency)]
        yield ""
    yield from _caveats(info)
    yield from _footer(result) if detailed else ()
    for warning in run.warnings:
        yield Text(f"Warning: {warning}", "yellow")
    if run.command == "run" and timed and (advice := next_step(result)):
        yield advice


def _figures(result: BenchmarkResult, timed: bool, detailed: bool) -> Iterator[Part]:
    info = result.generation_info
    for name in info.arms:
        if sentences := list(about_arm(name, result)):
            yield Text(sentences[0], "" if info.arms[name].skipped else "bold")
            yield from (f"  {sentence}" for sentence in sentences[1:])
    if not info.arms and info.overall.inference_overhead_pct is not None:
        yield f"Overhead {percent(info.overall.inference_overhead_pct)}, with no interval."
    if timed:
        tables = [grids.by_category(info, None if detailed else leading_arm(result)[0])]
        if detailed:
            changed = any(quality.unchanged is False for quality in (info.quality or {}).values())
            tables += [
                grids.by_arm(info),
                *[grids.by_quality(info)] * changed,
                grids.by_stage(info),
            ]
        for grid in (*tables, grids.by_energy(info)):
            if grid.rows:
                yield ""
                yield [grid]
        yield ""


def _heading(name: str, result: BenchmarkResult) -> str:
    hardware, meta = result.run_info.hardware, result.meta_info
    facts = [*(meta.base_dtypes or []), hardware.accelerator_type]
    if settings_of(result)["engine"] == "llama.cpp":
        facts.insert(0, "llama.cpp")
    if hardware.device == "cpu":
        facts.append(counted(hardware.num_threads or 0, "thread"))
    settings = result.run_info.benchmark_config or {}
    if settings.get("batch_size", 1) != 1:
        facts.append(f"batches of {settings['batch_size']}")
    if settings.get("torch_compile"):
        facts.append("compiled")
    if meta.base_weights == "random":
        facts.append("random weights")
    detail = ", ".join(fact for fact in facts if fact)
    return printable(f"{name} on {meta.model_id}" + (f" ({detail})" if detail else ""))


def _caveats(info: GenerationInfo) -> Iterator[str]:
    compiled = [
        f"{name} {c.time:.0f} s with {c.graph_breaks} graph breaks"
        for name, arm in info.arms.items()
        if (c := arm.compile)
    ]
    if compiled:
        yield f"Compile: {', '.join(compiled)}; not in the times above"
    if (energy := info.energy) and energy.source:
        how = "estimated from load, not measured" if energy.source == "estimated" else "measured"
        yield f"Energy:  {how}, in {energy.rounds} rounds. {energy.reason or ''}".strip()


def _footer(result: BenchmarkResult) -> Iterator[str]:
    meta, info = result.meta_info, result.generation_info
    counts, size = meta.parameters, meta.model_size
    if counts.base_params is not None:
        mib = number(size.base_model_size_mb, 1)
        yield f"Base:    {counts.base_params:,} parameters, {mib} MiB"
    if counts.trainable_params is not None:
        weights = f", {meta.adapter_weights} weights" if meta.adapter_weights else ""
        yield (
            f"Adapter: {counts.trainable_params:,} parameters ({counts.param_ratio or 0:.2%}), "
            f"{number(size.adapter_size_mb, 2)} MiB{weights}"
        )
    if sampling := info.sampling:
        why = f", {_STOPS[sampling.stopped_by]}" if sampling.stopped_by in _STOPS else ""
        count = counted(sampling.generations, "generation" if info.unit == "tokens" else "run")
        yield f"Timed:   {count} in {sampling.timed_s:.1f} s{why}"
        if sampling.shared_with:
            yield f"Group:   in one lockstep with {some(sampling.shared_with)}"
        runs = sampling.between_runs and sampling.between_runs.processes
        how = f"measured over {runs} runs" if runs else "assumed until calibrated"
        yield (
            f"Intervals cover this run's noise and the scatter between runs, which is {how}. They "
            "do not cover another machine, or a cost too rare for this run to meet."
        )
    if info.memory.method:
        resolution = ram_resolution(result, leading_arm(result)[0])
        how = "a process for each arm" if info.memory.method == "own process" else "subtraction"
        yield f"Peaks are from {how}. RAM is good to about {resolution:.0f} MiB."
