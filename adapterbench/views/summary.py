"""A result on one screen, and `StudyView`, through which a command adds its own part to it."""

import io
import shlex
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from adapterbench.analysis.headline import leading_arm
from adapterbench.analysis.memory import ram_resolution
from adapterbench.experiment.engine import engine_label
from adapterbench.schema.generation import GenerationInfo
from adapterbench.schema.result import BenchmarkStatus, Result
from adapterbench.stats.samples import BASE
from adapterbench.views import grids, load
from adapterbench.views.document import Block, Figure, Grid, Paragraph, without_detail
from adapterbench.views.findings import about_arm, next_step
from adapterbench.views.models import (
    how_answers_were_marked,
    model_table,
    rows_of,
    score_table,
    wrong_answers,
)
from adapterbench.views.terminal import print_blocks
from adapterbench.views.text import WIDTH, console, counted, number, percent, printable, some

_STOP_REASONS = {
    "time_budget_s": "until time_budget_s was spent",
    "num_inference_runs": "all that num_inference_runs asks for",
    "need": "until its interval was narrow enough to rank it",
    "precision_pct": "until precision_pct was reached",
}


@dataclass(frozen=True)
class StudyView:
    """How the result of a study, a command with arms of its own, is shown."""

    title: str = "{}"
    """A format string, which is filled with the experiment's name."""
    describe: Callable[[Result], list[Block]] = lambda result: []
    charts: Callable[[Result], Iterable[Figure]] = lambda result: ()
    """It must import `views.charts` only when called, since the chart libraries load slowly."""
    conclusion: Callable[[Result], str | None] = lambda result: None
    """Returns the study's advice, which comes first on the screen and in its report section."""
    closing: Callable[[Result], Iterable[Block]] = lambda result: ()
    """Yields what the user needs next, which comes last, after any warnings."""
    has_own_times: bool = False
    """Whether all the study's figures are in its own section, and none in `generation_info`."""

    def blocks(self, result: Result) -> list[Block]:
        blocks: list[Block] = []
        if conclusion := self.conclusion(result):
            blocks.append(Paragraph(conclusion, "bold"))
        return [*blocks, *self.describe(result), *self.closing(result)]

    def heading(self, result: Result) -> str:
        return self.title.format(result.run_info.experiment_name)


def summary_text(
    name: str, result: Result, study: StudyView, detailed: bool = False, width: int = WIDTH
) -> str:
    buffer = io.StringIO()
    screen = console(buffer)
    screen.width = width
    print_blocks(screen, summary(name, result, study, detailed))
    return buffer.getvalue()


def summary(name: str, result: Result, study: StudyView, detailed: bool) -> Iterator[Block]:
    run, info = result.run_info, result.generation_info
    yield Paragraph(_heading(name, result))
    timed = any(arm.total_time is not None for arm in info.arms.values())
    if run.status is not BenchmarkStatus.SUCCESS:
        cause = f": {run.error}" if run.error else ""
        yield Paragraph(f"{run.status.title()} at stage {run.stage}{cause}", "error", tight=True)
        if timed:
            yield Paragraph("The figures are from the samples so far.", tight=True)
    if conclusion := study.conclusion(result):
        yield Paragraph(conclusion, "bold")
    yield from load.answers(result)
    if run.command == "run":
        yield from _without_gaps(_findings(result))
        if timed:
            tables = _tables(result, detailed)
            yield from (each for each in tables if not isinstance(each, Grid) or each.rows)
        if detailed:
            yield from wrong_answers(info)
    elif timed or study.has_own_times:
        blocks = study.describe(result)
        yield from blocks if detailed else without_detail(blocks)
    yield from load.tables(result.concurrency or (), detailed)
    closing = [Paragraph(line) for line in _caveats(info)]
    if run.command == "run" and info.matches and not detailed:
        closing.append(Paragraph(" ".join(how_answers_were_marked(info))))
    if detailed:
        closing += map(Paragraph, _footer(result))
    closing += [Paragraph(f"Warning: {warning}", "warning") for warning in run.warnings]
    is_whole_run = run.command == "run" and run.status is BenchmarkStatus.SUCCESS
    if is_whole_run and (advice := next_step(result)):
        closing.append(Paragraph(advice))
    yield from _without_gaps(closing)
    yield from study.closing(result)


def _without_gaps(paragraphs: Iterable[Paragraph]) -> Iterator[Paragraph]:
    """Returns the paragraphs, set to follow one another with no empty line between them."""
    return (replace(each, tight=place > 0) for place, each in enumerate(paragraphs))


def _findings(result: Result) -> Iterator[Paragraph]:
    info = result.generation_info
    for name, arm in info.arms.items():
        if sentences := list(about_arm(name, result)):
            yield Paragraph(sentences[0], "" if arm.skipped else "bold")
            yield from (Paragraph(f"  {sentence}") for sentence in sentences[1:])
    if not info.arms and (overhead := info.overall.inference_overhead_pct) is not None:
        yield Paragraph(f"Overhead {percent(overhead)}, with no interval.")


def _tables(result: Result, detailed: bool) -> Iterator[Block]:
    info = result.generation_info
    yield grids.by_category(info, None if detailed else leading_arm(result)[0])
    if detailed:
        yield model_table(rows_of(info))
        yield from score_table(rows_of(info), info, reference=BASE)
        if any(quality.unchanged is False for quality in (info.quality or {}).values()):
            yield grids.by_output(info)
        yield grids.by_stage(info)
    yield grids.by_energy(info)


def _heading(name: str, result: Result) -> str:
    hardware, meta = result.run_info.hardware, result.meta_info
    settings = result.run_info.benchmark_config or {}
    engine = engine_label(settings["engine"]) if "engine" in settings else None
    # In a server, `ship` loads the base only as a reference. Its table names the server's dtype.
    is_only_a_reference = result.shipping and result.shipping.engine != "transformers"
    dtypes = [] if is_only_a_reference else meta.base_dtypes or []
    facts = [engine, *dtypes, hardware.accelerator_type]
    if hardware.device == "cpu" and hardware.num_threads:
        facts.append(counted(hardware.num_threads, "thread"))
    if hardware.cpu_quota:
        facts.append(f"a CPU quota of {hardware.cpu_quota:g}")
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
        f"{name} {arm.compile.time:.0f} s with {arm.compile.graph_breaks} graph breaks"
        for name, arm in info.arms.items()
        if arm.compile
    ]
    if compiled:
        yield f"Compile: {', '.join(compiled)}; not in the times above"
    energy = info.energy
    if energy and energy.source:
        how = "estimated from load, not measured" if energy.source == "estimated" else "measured"
        yield f"Energy:  {how}, in {energy.rounds} rounds. {energy.reason or ''}".strip()


def _footer(result: Result) -> Iterator[str]:
    meta, info = result.meta_info, result.generation_info
    counts, size = meta.parameters, meta.model_size
    if counts.base_params is not None:
        mib = f", {number(size.base_model_size_mb, 1)} MiB" if size.base_model_size_mb else ""
        yield f"Base:    {counts.base_params:,} parameters{mib}"
    if meta.engine and meta.engine.flags:
        yield f"Flags:   {shlex.join(meta.engine.flags)}"
    if counts.trainable_params is not None:
        weights = f", {meta.adapter_weights} weights" if meta.adapter_weights else ""
        yield (
            f"Adapter: {counts.trainable_params:,} parameters ({counts.param_ratio or 0:.2%}), "
            f"{number(size.adapter_size_mb, 2)} MiB{weights}"
        )
    if sampling := info.sampling:
        why = (
            f", {_STOP_REASONS[sampling.stopped_by]}"
            if sampling.stopped_by in _STOP_REASONS
            else ""
        )
        count = counted(sampling.generations, "generation" if info.unit == "tokens" else "run")
        yield f"Timed:   {count} in {sampling.timed_s:.1f} s{why}"
        if sampling.undisturbed is not None:
            yield f"Counted: the {sampling.undisturbed:.0%} of the slices that nothing disturbed"
        if sampling.shared_with:
            yield f"Group:   in one lockstep with {some(sampling.shared_with)}"
        runs = sampling.between_runs.processes if sampling.between_runs else None
        how = "assumed until you run calibrate --processes 6"
        if runs:
            how = f"measured over {runs} runs"
        yield (
            f"Intervals cover this run's noise and the scatter between runs, which is {how}. They "
            "do not cover another machine, or a cost too rare for this run to meet."
        )
    if info.memory.method:
        resolution = ram_resolution(result, leading_arm(result)[0])
        how = "a process for each model" if info.memory.method == "own process" else "subtraction"
        yield f"Peaks are from {how}. RAM is good to about {resolution:.0f} MiB."
