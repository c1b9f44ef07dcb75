"""The quality pass: every arm reads the same inputs, and is compared with the base."""

import math
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from adapterbench.analysis.raw import significant
from adapterbench.errors import first_line
from adapterbench.schema.explanation import REMEDIES
from adapterbench.schema.messages import Note, Progress, Report, Scored
from adapterbench.schema.result import Output, Quality
from adapterbench.schema.sections import OutputDifference
from adapterbench.stats.samples import BASE
from adapterbench.worker.passes.bench import Bench

# Of the largest logit. Summing in another order moves float32 logits by about a tenth of this.
ROUNDING = 1e-4
_ROWS_AT_ONCE = 32
_PREDICTIONS = ("tokens", "labels")


def measure_quality(bench: Bench, report: Report) -> None:
    # What random weights predict means nothing, but how far two arms' vectors lie apart does.
    if bench.workload.experiment.settings.untrained and bench.workload.output in _PREDICTIONS:
        return
    # These calls have other shapes than the timed ones, and would compile again.
    with torch.compiler.set_stance("force_eager"):
        compare_outputs(bench, report)


def difference_between(output: Output, rows: Tensor, reference: Tensor) -> OutputDifference:
    gap = _Gap() if output in _PREDICTIONS else _Distance()
    gap.add(rows, reference)
    return gap.difference()


def compare_outputs(bench: Bench, report: Report) -> None:
    try:
        report(Scored(_score(bench, report)))
    except RuntimeError as error:
        report(
            Note(
                f"Quality could not be measured: {first_line(error)} The times stand. Lower "
                "quality_tokens, or turn quality off."
            )
        )


def _score(bench: Bench, report: Report) -> dict[str, Quality]:
    losses: dict[str, _Loss] = defaultdict(_Loss)
    gaps: dict[tuple[str, str], _Gap | _Distance]
    output, rows = bench.workload.output, 0
    gaps = defaultdict(_Gap if output in _PREDICTIONS else _Distance)
    evaluation_inputs = bench.workload.evaluation_inputs(bench.requests)
    # The adapter goes before its other forms, which are compared with it.
    arms = sorted(bench.arms, key=lambda arm: arm.name in REMEDIES)
    for example in evaluation_inputs:
        report(Progress("quality"))
        kept: dict[str, Tensor] = {}
        for arm in arms:
            logits = bench.workload.predict(arm.model, example)
            rows += len(logits) if arm.name == BASE else 0
            if (following := bench.workload.next_tokens(example)) is not None:
                losses[arm.name].add(logits, following)
            for other in (BASE, "adapter") if arm.name in REMEDIES else (BASE,):
                if other in kept:
                    gaps[arm.name, other].add(logits, kept[other])
            if arm.name in (BASE, "adapter"):
                kept[arm.name] = logits
    return {
        name: Quality(
            **dict(gaps[name, BASE].difference()),
            perplexity=losses[name].perplexity(),
            compared=output,
            tokens=rows if output == "tokens" else None,
            samples=None if output == "tokens" else rows,
            against_adapter=gaps[name, "adapter"].difference()
            if (name, "adapter") in gaps
            else None,
        )
        for name in (arm.name for arm in bench.arms)
    }


@dataclass
class _Loss:
    total: float = 0.0
    count: int = 0

    def add(self, logits: Tensor, tokens: Tensor) -> None:
        following = tokens.to(logits.device).split(_ROWS_AT_ONCE)
        for rows, targets in zip(logits[:-1].split(_ROWS_AT_ONCE), following, strict=True):
            loss = torch.nn.functional.cross_entropy(rows.float(), targets, reduction="sum")
            self.total += float(loss)
            self.count += len(targets)

    def perplexity(self) -> float | None:
        # Past 700, the exponential overflows.
        known = self.count and self.total / self.count < 700
        return significant(math.exp(self.total / self.count)) if known else None


@dataclass
class _Gap:
    count: int = 0
    agreeing: int = 0
    divergence: float = 0.0
    distance: float = 0.0
    largest: float = 0.0
    scale: float = 0.0

    def add(self, logits: Tensor, reference: Tensor) -> None:
        pieces = zip(logits.split(_ROWS_AT_ONCE), reference.split(_ROWS_AT_ONCE), strict=True)
        for piece, reference_piece in pieces:
            own, other = piece.to(reference.device).float(), reference_piece.float()
            # Some models rule tokens out with minus infinity, in both arms alike.
            apart = torch.where(own == other, 0, own - other).abs()
            log_other = other.log_softmax(-1)
            terms = log_other.exp() * (log_other - own.log_softmax(-1))
            self.count += len(own)
            self.agreeing += int((own.argmax(-1) == other.argmax(-1)).sum())
            self.divergence += float(torch.where(other == -math.inf, 0, terms).sum())
            self.distance += float(apart.mean(-1).sum())
            self.largest = max(self.largest, float(apart.max()))
            self.scale = max(self.scale, float(other.amax(-1).abs().max()))

    def difference(self) -> OutputDifference:
        if not self.count or not math.isfinite(self.divergence + self.distance):
            return OutputDifference()
        return OutputDifference(
            kl_divergence=significant(max(self.divergence, 0) / self.count),
            top1_agreement=significant(self.agreeing / self.count),
            mean_logit_difference=significant(self.distance / self.count),
            max_logit_difference=significant(self.largest),
            unchanged=self.largest <= ROUNDING * self.scale,
        )


@dataclass
class _Distance:
    """Between embeddings or latents."""

    count: int = 0
    cosine: float = 0.0
    relative: float = 0.0
    largest: float = 0.0
    scale: float = 0.0

    def add(self, vectors: Tensor, reference: Tensor) -> None:
        own, other = vectors.cpu().double(), reference.cpu().double()
        self.count += len(own)
        self.cosine += float(torch.cosine_similarity(own, other).sum())
        self.relative += float(((own - other).norm(dim=1) / other.norm(dim=1).clamp(1e-30)).sum())
        self.largest = max(self.largest, float((own - other).abs().max()))
        self.scale = max(self.scale, float(other.abs().max()))

    def difference(self) -> OutputDifference:
        if not self.count or not math.isfinite(self.cosine + self.relative):
            return OutputDifference()
        return OutputDifference(
            cosine_similarity=significant(self.cosine / self.count),
            relative_difference=significant(self.relative / self.count),
            unchanged=self.largest <= ROUNDING * self.scale,
        )
