"""The quality pass: every arm reads the same inputs, and is compared with the base."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from adapterbench.analysis.raw import significant
from adapterbench.errors import first_line
from adapterbench.schema.generation import Quality
from adapterbench.schema.messages import Note, Progress, Report, Scored
from adapterbench.schema.sections import OutputDifference
from adapterbench.stats.samples import BASE
from adapterbench.worker.passes.bench import Bench
from adapterbench.worker.passes.untimed import untimed
from adapterbench.worker.workloads.interface import Workload

# How far rounding alone moves the furthest value, as a share of the largest. In float32, summing in
# another order does about a tenth of this. Half precision goes by its own epsilon.
_FLOAT32_ROUNDING = 1e-4
_EPSILONS = 8
# Through the default model's 30 layers, rounding moves the mean logit by half an epsilon, and the
# furthest of millions by up to 30.
_EPSILONS_OF_LOGITS = 32
_ROWS_AT_ONCE = 32
_PREDICTIONS = ("tokens", "labels")


def measure_quality(bench: Bench, report: Report) -> None:
    # What random weights predict means nothing, but how far two arms' vectors lie apart does.
    if bench.experiment.settings.untrained and bench.workload.output in _PREDICTIONS:
        return
    compare_outputs(bench, report)


def difference_between(workload: Workload, rows: Tensor, reference: Tensor) -> OutputDifference:
    gap = Gap(workload)
    gap.add(rows, reference)
    return gap.difference()


def rounding_of(model: nn.Module) -> float:
    """The epsilon of the coarsest dtype that it computes in."""
    kinds = {tensor.dtype for tensor in model.parameters() if tensor.is_floating_point()}
    kinds |= {getattr(layer, "compute_dtype", None) or torch.float32 for layer in model.modules()}
    return max(torch.finfo(kind).eps for kind in kinds)


def summed_loss(logits: Tensor, tokens: Tensor) -> float:
    targets = tokens.to(logits.device).split(_ROWS_AT_ONCE)
    pieces = zip(logits.split(_ROWS_AT_ONCE), targets, strict=True)
    return sum(float(cross_entropy(rows.float(), right, reduction="sum")) for rows, right in pieces)


def compare_outputs(bench: Bench, report: Report) -> None:
    try:
        with untimed():
            report(Scored(_score(bench, report)))
    except RuntimeError as error:
        if bench.experiment.members:
            # One adapter must not cost the others their figures. Each now runs alone.
            raise
        problem = f"Quality could not be measured: {first_line(error)} The times stand."
        report(Note(f"{problem} Lower quality_tokens, or turn quality off."))


def _score(bench: Bench, report: Report) -> dict[str, Quality]:
    losses: dict[str, _Loss] = defaultdict(_Loss)

    output, rows = bench.workload.output, 0
    gaps: dict[tuple[str, str], Gap] = defaultdict(lambda: Gap(bench.workload))

    # An adapter goes before its other forms, which are compared with it.
    arms = sorted(bench.arms, key=lambda arm: arm.spec.variant_of is not None)
    originals = {arm.name: arm.spec.variant_of or "" for arm in bench.arms}
    for example in bench.workload.evaluation_inputs(bench.requests):
        report(Progress("quality"))
        kept: dict[str, Tensor] = {}
        for arm in arms:
            logits = bench.workload.predict(arm.model, example)
            rows += len(logits) if arm.name == BASE else 0
            if (following := bench.workload.next_tokens(example)) is not None:
                losses[arm.name].add(logits, following)
            for other in (BASE, originals[arm.name]):
                if other in kept:
                    gaps[arm.name, other].add(logits, kept[other])
            if arm.name in (BASE, *originals.values()):
                kept[arm.name] = logits
    return {
        name: Quality(
            **dict(gaps[name, BASE].difference()),
            perplexity=losses[name].perplexity(),
            compared=output,
            tokens=rows if output == "tokens" else None,
            samples=None if output == "tokens" else rows,
            against_adapter=gaps[name, original].difference() if (name, original) in gaps else None,
        )
        for name, original in originals.items()
    }


@dataclass
class _Loss:
    total: float = 0.0
    count: int = 0

    def add(self, logits: Tensor, tokens: Tensor) -> None:
        self.total += summed_loss(logits[:-1], tokens)
        self.count += len(tokens)

    def perplexity(self) -> float | None:
        # Past 700, the exponential overflows.
        known = self.count and self.total / self.count < 700
        return significant(math.exp(self.total / self.count)) if known else None


class Gap:
    """How far one arm's rows lie from another's, summed over the inputs so far."""

    def __init__(self, workload: Workload, in_float32: bool = False) -> None:
        self._predicts = workload.output in _PREDICTIONS
        epsilon = torch.finfo(torch.float32).eps if in_float32 else rounding_of(workload.model)
        furthest = _EPSILONS_OF_LOGITS if self._predicts else _EPSILONS
        self._furthest_by_rounding = max(_FLOAT32_ROUNDING, furthest * epsilon)
        self._mean_by_rounding = max(_FLOAT32_ROUNDING / _EPSILONS, epsilon)
        self._sums: dict[str, float] = defaultdict(float)
        self._count, self._largest, self._scale = 0, 0.0, 0.0

    def add(self, rows: Tensor, reference: Tensor) -> None:
        # An adapter with added tokens has more logits than a base without them.
        rows, reference = rows[:, : reference.shape[1]], reference[:, : rows.shape[1]]
        for pair in zip(rows.split(_ROWS_AT_ONCE), reference.split(_ROWS_AT_ONCE), strict=True):
            ours, other = (
                t.to(reference.device).float() if self._predicts else t.cpu().double() for t in pair
            )
            # Some models rule tokens out with minus infinity, in both arms alike.
            apart = torch.where(ours == other, 0, ours - other).abs()
            for key, by_row in (_of_logits if self._predicts else _of_vectors)(ours, other, apart):
                self._sums[key] += float(by_row.sum())
            self._count += len(ours)
            self._largest = max(self._largest, float(apart.max()))
            scale = other.amax(-1) if self._predicts else other
            self._scale = max(self._scale, float(scale.abs().max()))

    @property
    def furthest(self) -> float:
        """The largest difference, as a share of the largest value."""
        return self._largest / max(self._scale, 1e-30)

    def difference(self) -> OutputDifference:
        if not self._count or not math.isfinite(sum(self._sums.values())):
            return OutputDifference()
        means: dict[str, Any] = {k: significant(v / self._count) for k, v in self._sums.items()}
        if self._predicts:
            means["kl_divergence"] = max(means["kl_divergence"], 0)
            means["max_logit_difference"] = significant(self._largest)
        # Rounding leaves most values far closer than the furthest. A real change need not.
        usual = (
            means["mean_logit_difference"] / self._scale if self._predicts and self._scale else 0
        )
        within = self.furthest <= self._furthest_by_rounding and usual <= self._mean_by_rounding
        return OutputDifference(**means, unchanged=within)


def _of_logits(ours: Tensor, other: Tensor, apart: Tensor) -> Iterator[tuple[str, Tensor]]:
    log_other = other.log_softmax(-1)
    terms = log_other.exp() * (log_other - ours.log_softmax(-1))
    yield "kl_divergence", torch.where(other == -math.inf, 0, terms)
    yield "top1_agreement", ours.argmax(-1) == other.argmax(-1)
    yield "mean_logit_difference", apart.mean(-1)


def _of_vectors(ours: Tensor, other: Tensor, apart: Tensor) -> Iterator[tuple[str, Tensor]]:
    yield "cosine_similarity", torch.cosine_similarity(ours, other)
    yield "relative_difference", apart.norm(dim=1) / other.norm(dim=1).clamp(1e-30)
