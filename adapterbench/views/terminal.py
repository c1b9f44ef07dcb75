"""A result on one screen."""

import io
from collections.abc import Iterator

from rich.console import Console
from rich.text import Text

from adapterbench.comparison.comparability import settings_of
from adapterbench.schema.generation import ArmResult, GenerationInfo
from adapterbench.schema.result import BenchmarkResult
from adapterbench.schema.run import BenchmarkStatus
from adapterbench.views import grids
from adapterbench.views.document import Block, show
from adapterbench.views.studies import StudyView
from adapterbench.views.text import (
    console,
    counted,
    interval,
    loss_change_text,
    number,
    overhead_text,
    percent,
    printable,
    rough,
    share,
)

_SUBJECTS = {
    "adapter": "The adapter",
    "merged": "Merged, it",
    "control": "The control",
    "unquantized": "The unquantized model",
}
_STOPS = {
    "time_budget_s": "until time_budget_s was spent",
    "num_inference_runs": "all that num_inference_runs asks for",
    "precision_pct": "until precision_pct was reached",
}


def show_summary(screen: Console, name: str, result: BenchmarkResult, study: StudyView) -> None:
    for part in summary_parts(name, result, study):
        if isinstance(part, list):
            show(screen, part)
        else:
            # Sentences are left to the terminal to wrap, so that a search finds them whole.
            screen.print(part, soft_wrap=True)


def summary_text(name: str, result: BenchmarkResult, study: StudyView) -> str:
    buffer = io.StringIO()
    show_summary(console(buffer), name, result, study)
    return buffer.getvalue()


def summary_parts(
    name: str, result: BenchmarkResult, study: StudyView
) -> Iterator[str | Text | list[Block]]:
    run, info = result.run_info, result.generation_info
    yield _heading(name, result)
    if run.status is not BenchmarkStatus.SUCCESS:
        cause = f": {run.error}" if run.error else ""
        yield Text(printable(f"{run.status.title()} at stage {run.stage}{cause}"), "bold red")
    timed = any(arm.total_time is not None for arm in info.arms.values())
    if timed and run.status is not BenchmarkStatus.SUCCESS:
        yield "The figures are from the samples so far."
    if run.command == "run":
        yield from _figures(result, timed)
    elif blocks := (timed or study.has_own_times) and study.describe(result):
        yield from (blocks, "")
    if result.concurrency:
        yield "Under load: the base's figures, and each arm's change with its 95% interval."
        yield [grids.by_load(result.concurrency)]
        yield ""
    yield from _footer(result)
    for warning in run.warnings:
        yield Text(printable(f"Warning: {warning}"), "yellow")
    if conclusion := study.conclusion(result):
        yield ""
        yield Text(printable(conclusion), "bold")


def _figures(result: BenchmarkResult, timed: bool) -> Iterator[str | Text | list[Block]]:
    info = result.generation_info
    for arm_name, arm in info.arms.items():
        if arm.skipped:
            yield printable(f"No {arm_name} arm: {arm.skipped.rstrip('.')}.")
        elif arm.overhead_pct is not None:
            yield Text(printable(_answer(arm_name, arm)), "bold")
            if arm_name == info.subject and len(phases := grids.phases(arm)) > 1:
                parts = ", ".join(
                    f"{name} {overhead_text(phase)}" for name, phase in phases.items()
                )
                yield printable(f"  {grids.spoken(parts)}.")
            if output := _output(arm_name, info):
                yield f"  {output}"
            if info.answers and (loss := (info.quality or {}).get(arm_name)) and loss.answer_loss:
                yield (
                    f"  Its loss on {counted(len(info.answers.tokens), 'answer')} is "
                    f"{loss.answer_loss:.3f}, a change of {loss_change_text(loss)} from the base's."
                )
    if not info.arms and info.overall.inference_overhead_pct is not None:
        yield f"Overhead {percent(info.overall.inference_overhead_pct)}, with no interval."
    if timed:
        tables = [grids.by_category(info), grids.by_arm(info)]
        if any(quality.unchanged is False for quality in (info.quality or {}).values()):
            tables.append(grids.by_quality(info))
        for grid in (*tables, grids.by_stage(info), grids.by_energy(info)):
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


def _answer(name: str, arm: ArmResult) -> str:
    subject, value = _SUBJECTS.get(name, name), arm.overhead_pct or 0.0
    if arm.overhead_ci_pct is None:
        return f"{subject} differs from the base by {percent(value)}. Too few steps to say more."
    if arm.verdict == "unsure":
        low, high = arm.overhead_ci_pct
        extent = f"between {-low:.1f}% faster and {high:.1f}% slower than the base"
        return f"{subject} is {extent}: too noisy to tell. Raise time_budget_s."
    claim = {
        "slower": f"takes {value:.1f}% longer than the base",
        "faster": f"takes {-value:.1f}% less time than the base",
    }.get(arm.verdict or "", f"is as fast as the base: {percent(value)}")
    return f"{subject} {claim} (95% interval {interval(arm.overhead_ci_pct)})."


def _output(name: str, info: GenerationInfo) -> str | None:
    if (quality := (info.quality or {}).get(name)) is None:
        return None
    difference, other = (
        (quality.against_adapter, "unmerged") if quality.against_adapter else (quality, "base")
    )
    if difference.unchanged is False and difference.top1_agreement is None:
        distance = rough(100 * (difference.relative_difference or 0))
        return f"Its {quality.compared} differ from the {other} model's by {distance}%."
    if difference.unchanged is False:
        agreement, what = share(difference.top1_agreement), quality.compared.removesuffix("s")
        return f"It predicts the same {what} as the {other} model {agreement} of the time."
    if difference.unchanged and (difference.mean_logit_difference or 0) > 1e-4:
        return f"Its output equals the {other} model's, within the rounding of its dtype."
    if difference.unchanged and name == info.subject:
        return (
            "Its output equals the base's, as an untrained adapter's does. Its timing still holds."
        )
    return None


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
    compiled = [
        f"{printable(name)} {c.time:.0f} s with {c.graph_breaks} graph breaks"
        for name, arm in info.arms.items()
        if (c := arm.compile)
    ]
    if compiled:
        yield f"Compile: {', '.join(compiled)}; not in the times above"
    if (energy := info.energy) and energy.source:
        how = "estimated from load, not measured" if energy.source == "estimated" else "measured"
        yield printable(f"Energy:  {how}, in {energy.rounds} rounds. {energy.reason or ''}".strip())
    if sampling := info.sampling:
        why = f", {_STOPS[sampling.stopped_by]}" if sampling.stopped_by in _STOPS else ""
        count = counted(sampling.generations, "generation" if info.unit == "tokens" else "run")
        yield f"Timed:   {count} per arm in {sampling.timed_s:.1f} s{why}"
        runs = sampling.between_runs and sampling.between_runs.processes
        how = f"measured over {runs} runs" if runs else "assumed until calibrated"
        yield f"Range:   intervals cover this run's noise, and scatter between runs, {how}."
        yield "         They do not cover another machine, or a cost too rare for this run to meet."
    if resolution := info.memory.ram_resolution_mb:
        how = "a process for each arm" if info.memory.method == "own process" else "subtraction"
        yield f"Memory:  peaks are from {how}. RAM is good to about {resolution:.0f} MiB."
