"""A result on one screen."""

import io
from collections.abc import Iterator

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from adapterbench.results.format import Arm, BenchmarkResult, BenchmarkStatus, Overhead, Quality
from adapterbench.stats.samples import BASE
from adapterbench.views.text import (
    console,
    counted,
    interval,
    milliseconds,
    number,
    percent,
    printable,
    rough,
    share,
    table,
    with_interval,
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


def show_summary(screen: Console, name: str, result: BenchmarkResult) -> None:
    for part in _summary(name, result):
        # Sentences are left to the terminal to wrap, so that a search finds them whole.
        screen.print(part, soft_wrap=not isinstance(part, Table))


def summary_text(name: str, result: BenchmarkResult) -> str:
    buffer = io.StringIO()
    show_summary(console(buffer), name, result)
    return buffer.getvalue()


def _summary(name: str, result: BenchmarkResult) -> Iterator[RenderableType]:
    run, info = result.run_info, result.generation_info
    yield _heading(name, result)
    if run.status is not BenchmarkStatus.SUCCESS:
        cause = f": {run.error}" if run.error else ""
        yield Text(printable(f"{run.status.title()} at stage {run.stage}{cause}"), "bold red")
    timed = {name: arm for name, arm in info.arms.items() if arm.total_time is not None}
    if timed and run.status is not BenchmarkStatus.SUCCESS:
        yield "The figures are from the samples so far."
    for arm_name, arm in info.arms.items():
        if arm.skipped:
            yield printable(f"No {arm_name} arm: {arm.skipped.rstrip('.')}.")
        elif arm.overhead_pct is not None:
            yield Text(printable(_answer(arm_name, arm)), "bold")
            if arm_name == "adapter" and arm.prefill and arm.decode:
                prefill, decode = _with_interval(arm.prefill), _with_interval(arm.decode)
                yield f"  Prefill {prefill}, decode {decode}."
            if output := _output(arm_name, info.quality or {}):
                yield f"  {output}"
    if not info.arms and info.overall.inference_overhead_pct is not None:
        yield f"Overhead {percent(info.overall.inference_overhead_pct)}, with no interval."
    if timed:
        yield from ("", _by_category(timed), "", _by_arm(timed), "")
    if any(own.unchanged is False for own in (info.quality or {}).values()):
        yield from (_by_quality(info.quality or {}), "")
    yield from _footer(result)
    for warning in run.warnings:
        yield Text(printable(f"Warning: {warning}"), "yellow")


def _heading(name: str, result: BenchmarkResult) -> str:
    hardware, meta = result.run_info.hardware, result.meta_info
    facts = [*(meta.base_dtypes or []), hardware.accelerator_type]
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


def _answer(name: str, arm: Arm) -> str:
    subject, value = _SUBJECTS.get(name, name), arm.overhead_pct or 0.0
    if arm.overhead_ci_pct is None:
        return (
            f"{subject} differs from the base by {percent(value)}, too few steps for an interval."
        )
    claim = {
        "slower": f"takes {value:.1f}% longer than the base",
        "faster": f"takes {-value:.1f}% less time than the base",
        "same": f"is as fast as the base: {percent(value)}",
    }.get(arm.verdict or "", f"cannot be told from the base: {percent(value)}")
    return f"{subject} {claim} (95% interval {interval(arm.overhead_ci_pct)})."


def _output(name: str, quality: dict[str, Quality]) -> str | None:
    if (own := quality.get(name)) is None:
        return None
    difference, other = (own.against_adapter, "unmerged") if own.against_adapter else (own, "base")
    if difference.unchanged is False:
        agreement = share(difference.top1_agreement)
        return f"It predicts the same token as the {other} model {agreement} of the time."
    if difference.unchanged and name == "adapter":
        return "It is the identity on the prompts compared: the output is the base's."
    return None


def _with_interval(overhead: Overhead) -> str:
    return with_interval(overhead.overhead_pct, overhead.overhead_ci_pct)


def _by_category(arms: dict[str, Arm]) -> Table:
    grid = table("Category", "Arm", "Base ms", "Arm ms", "Overhead", "95% interval", "Verdict")
    for category, base in arms[BASE].by_category.items():
        label = printable(category)
        for name, arm in arms.items():
            figures = arm.by_category[category]
            if name != BASE and figures.total_time is not None:
                grid.add_row(
                    label,
                    printable(name),
                    milliseconds(base.total_time),
                    milliseconds(figures.total_time),
                    percent(figures.overhead_pct),
                    interval(figures.overhead_ci_pct),
                    figures.verdict,
                )
                label = ""
    return grid


def _by_arm(arms: dict[str, Arm]) -> Table:
    accelerated = any(arm.peak_accelerator_memory_mb is not None for arm in arms.values())
    peaks = ["Peak RAM MiB", "Peak GPU MiB"][: 1 + accelerated]
    grid = table("Arm", "First token ms", "Next token ms", "Tokens/s", "Size MiB", *peaks)
    for name, arm in arms.items():
        memory = [arm.peak_ram_memory_mb, arm.peak_accelerator_memory_mb][: 1 + accelerated]
        grid.add_row(
            printable(name),
            milliseconds(arm.time_to_first_token),
            milliseconds(arm.time_per_output_token),
            number(arm.tokens_per_second, 1),
            number(arm.size_mb, 1),
            *map(number, memory),
        )
    return grid


def _by_quality(quality: dict[str, Quality]) -> Table:
    grid = table("Arm", "Perplexity", "KL to base", "Same top token", "Largest logit change")
    for name, own in quality.items():
        grid.add_row(
            printable(name),
            number(own.perplexity, 2),
            rough(own.kl_divergence),
            share(own.top1_agreement),
            rough(own.max_logit_difference),
        )
    return grid


def _footer(result: BenchmarkResult) -> Iterator[str]:
    meta, sampling = result.meta_info, result.generation_info.sampling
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
        for name, arm in result.generation_info.arms.items()
        if (c := arm.compile)
    ]
    if compiled:
        yield f"Compile: {', '.join(compiled)}; not in the times above"
    if sampling:
        why = f", {_STOPS[sampling.stopped_by]}" if sampling.stopped_by in _STOPS else ""
        count = counted(sampling.generations, "generation")
        yield f"Timed:   {count} per arm in {sampling.timed_s:.1f} s{why}"
