"""Reads from a finished result the figures by which results are ranked and compared."""

from adapterbench.schema.generation import ArmResult
from adapterbench.schema.result import Result
from adapterbench.stats.change import Change
from adapterbench.stats.samples import BASE


def overheads(result: Result) -> dict[str, Change]:
    """Returns each arm's overhead. A result of PEFT's benchmark has one, with no interval."""
    info = result.generation_info
    if not info.arms and info.overall.inference_overhead_pct is not None:
        return {info.subject or "": Change(info.overall.inference_overhead_pct)}
    return {name: arm.overhead for name, arm in info.arms.items() if name != BASE and arm.overhead}


def leading_arm(result: Result) -> tuple[str, ArmResult]:
    """Returns the arm that stands for a result: the adapter, or else the first one compared."""
    compared = overheads(result)
    name = result.generation_info.subject or ""
    if name not in compared:
        name = next(iter(compared), name)
    return name, result.generation_info.arms.get(name, ArmResult())


def figures_of(result: Result, arm: str) -> dict[str, float | None]:
    """Returns an arm's figures, other than its overhead in time, as one flat mapping."""
    info = result.generation_info
    meta = result.meta_info
    figures = info.arms.get(arm)
    quality = (info.quality or {}).get(arm)
    energy = info.energy.arms.get(arm) if info.energy else None
    memory = figures or info.memory
    is_adapter = arm == info.subject
    return {
        "peak_ram_memory_mb": memory.peak_ram_memory_mb,
        # PEFT's benchmark writes 0 where there is no accelerator.
        "peak_accelerator_memory_mb": memory.peak_accelerator_memory_mb or None,
        "total_time": figures.total_time if figures else None,
        "base_total_time": info.arms[BASE].total_time if BASE in info.arms else None,
        "size_mb": figures.size_mb if figures else None,
        "adapter_size_mb": meta.model_size.adapter_size_mb if is_adapter else None,
        "trainable_params": meta.parameters.trainable_params if is_adapter else None,
        "answer_loss": quality.answer_loss if quality else None,
        "exact_match": quality.exact_match if quality else None,
        "score": quality.score if quality else None,
        "forgetting": quality.forgetting if quality else None,
        "perplexity": quality.perplexity if quality else None,
        "kl_divergence": quality.kl_divergence if quality else None,
        "top1_agreement": quality.top1_agreement if quality else None,
        "cosine_similarity": quality.cosine_similarity if quality else None,
        "relative_difference": quality.relative_difference if quality else None,
        # An estimate has keys of its own, so that it is never taken for a measurement.
        **{
            f"{source}_{key}": energy[figure] if energy and energy.source == source else None
            for source in ("measured", "estimated")
            for key, figure in (("joules", "joules"), ("energy_overhead_pct", "overhead_pct"))
        },
    }
