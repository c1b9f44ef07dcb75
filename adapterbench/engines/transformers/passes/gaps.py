"""How far one arm's outputs lie from another's, and whether rounding alone explains that."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from adapterbench.engines.transformers.arms.sharing import shared_copy
from adapterbench.engines.transformers.tasks.interface import Workload
from adapterbench.schema.sections import OutputDifference
from adapterbench.stats.estimate import significant

# How far rounding alone can move the furthest value, as a share of the largest. In float32, summing
# in another order does about a tenth of this. Half precision goes by its own epsilon.
_FLOAT32_ROUNDING = 1e-4
_EPSILONS = 8
# Through the default model's 30 layers, rounding moves the mean logit by half an epsilon, and the
# furthest of millions by up to 30.
_EPSILONS_OF_LOGITS = 32
# A gap of up to this many times the measured rounding counts as unchanged. Two arms that each round
# lie further apart than one does from float32, and merging rounds the weights too. The furthest
# value scatters more than the mean.
_MEAN_ROUNDINGS = 2
_FURTHEST_ROUNDINGS = 4
# A divisor is raised to this, so that it is never zero.
_TINY = 1e-30
# Only this many rows are widened to float32 or float64 at a time, to save memory.
ROWS_AT_ONCE = 32
# The kinds of output whose rows are logits. The rows of the others are vectors.
PREDICTIONS = ("tokens", "labels")
_HALF_PRECISION = (torch.float16, torch.bfloat16)


class Gap:
    """How far one arm's rows lie from another's, summed over the inputs so far."""

    def __init__(self, workload: Workload, in_float32: bool = False) -> None:
        self._compares_logits = workload.output in PREDICTIONS
        self._epsilon = (
            torch.finfo(torch.float32).eps if in_float32 else rounding_of(workload.model)
        )
        self._sums: dict[str, float] = defaultdict(float)
        self._count = 0
        self._largest = 0.0
        self._scale = 0.0

    def add(self, rows: Tensor, reference: Tensor) -> None:
        # An adapter with added tokens has more logits than a base without them.
        rows, reference = rows[:, : reference.shape[1]], reference[:, : rows.shape[1]]
        metrics = _logit_metrics if self._compares_logits else _vector_metrics
        pieces = zip(rows.split(ROWS_AT_ONCE), reference.split(ROWS_AT_ONCE), strict=True)
        for ours, other in pieces:
            if self._compares_logits:
                ours = ours.to(reference.device).float()
                other = other.float()
            else:
                ours = ours.cpu().double()
                other = other.cpu().double()
            # Some models rule tokens out with minus infinity, in both arms alike.
            distance = torch.where(ours == other, 0, ours - other).abs()
            for key, by_row in metrics(ours, other, distance):
                self._sums[key] += float(by_row.sum())
            self._count += len(ours)
            self._largest = max(self._largest, float(distance.max()))
            scale = other.amax(-1) if self._compares_logits else other
            self._scale = max(self._scale, float(scale.abs().max()))

    @property
    def furthest(self) -> float:
        """The largest difference, as a share of the largest value."""
        return self._largest / max(self._scale, _TINY)

    @property
    def mean(self) -> float:
        """The mean difference, as a share of the largest logit or of each vector's norm."""
        if self._compares_logits:
            return self._sums["mean_logit_difference"] / self._count / max(self._scale, _TINY)
        return self._sums["relative_difference"] / self._count

    @property
    def is_finite(self) -> bool:
        return self._count > 0 and math.isfinite(sum(self._sums.values()))

    @property
    def is_zero(self) -> bool:
        return self.is_finite and self._largest == 0

    @property
    def may_be_rounding(self) -> bool:
        """Whether the gap is too large for float32's rounding, but not for its own dtype's."""
        if not self.is_finite or self._is_within_limits_of(torch.finfo(torch.float32).eps):
            return False
        return self._is_within_limits_of(self._epsilon)

    def difference(self) -> OutputDifference:
        """Returns the figures, with `unchanged` judged by the worst rounding of the dtype."""
        if not self.is_finite:
            return OutputDifference()
        means: dict[str, Any] = {k: significant(v / self._count) for k, v in self._sums.items()}
        if self._compares_logits:
            means["kl_divergence"] = max(means["kl_divergence"], 0)
            means["max_logit_difference"] = significant(self._largest)
        return OutputDifference(**means, unchanged=self._is_within_limits_of(self._epsilon))

    def difference_given(self, rounding: "Gap | None") -> OutputDifference:
        """Returns the figures, with `unchanged` judged by what `measure_rounding` found.

        The limits of half precision are wide enough to hide a real change. So where the rounding
        is not known, a gap within them is neither changed nor unchanged.
        """
        found = self.difference()
        if not self.may_be_rounding:
            return found
        if rounding is None:
            found.unchanged = None
        else:
            found.unchanged = (
                self.mean <= _MEAN_ROUNDINGS * rounding.mean
                and self.furthest <= _FURTHEST_ROUNDINGS * rounding.furthest
            )
        return found

    def _is_within_limits_of(self, epsilon: float) -> bool:
        """Says whether rounding in a dtype with this epsilon could explain the gap."""
        epsilons = _EPSILONS_OF_LOGITS if self._compares_logits else _EPSILONS
        if self.furthest > max(_FLOAT32_ROUNDING, epsilons * epsilon):
            return False
        if not self._compares_logits:
            return True
        # Rounding leaves most logits far closer than the furthest. A real change need not.
        return self.mean <= max(_FLOAT32_ROUNDING / _EPSILONS, epsilon)


def measure_rounding(workload: Workload, model: nn.Module, examples: Sequence[Any]) -> Gap | None:
    """Returns the gap between a model and itself in float32, or None if it cannot run so.

    An adapter that insists on its dtype, as a LoRA on fused experts does, gets its base's gap.
    """
    # bitsandbytes recasts the biases of a model that it runs, so these are copies.
    own = _gap_to_float32(workload, shared_copy(model), examples)
    return own or _gap_to_float32(workload, shared_copy(workload.model), examples)


def _gap_to_float32(workload: Workload, model: nn.Module, examples: Sequence[Any]) -> Gap | None:
    gap = Gap(workload)
    for example in examples:
        rounded = workload.predict(model, example)
        try:
            with InFloat32():
                exact = workload.predict(model, example)
        except (RuntimeError, ValueError):
            return None
        gap.add(rounded, exact)
    return gap if gap.is_finite else None


def rounding_of(model: nn.Module) -> float:
    """Returns the epsilon of the coarsest dtype that a model computes in."""
    kinds = {tensor.dtype for tensor in model.parameters() if tensor.is_floating_point()}
    kinds |= {getattr(layer, "compute_dtype", None) or torch.float32 for layer in model.modules()}
    return max(torch.finfo(kind).eps for kind in kinds)


def while_alike(one: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    """Cuts the logits of two generations after the first step at which they choose differently.

    Rounding can tip a near tie, after which the two go on with different texts.
    """
    same = [bool(a.argmax() == b.argmax()) for a, b in zip(one, other, strict=False)]
    alike = same.index(False) if False in same else len(same)
    steps = alike + 1
    return one[:steps], other[:steps]


def _logit_metrics(ours: Tensor, other: Tensor, distance: Tensor) -> Iterator[tuple[str, Tensor]]:
    log_other = other.log_softmax(-1)
    terms = log_other.exp() * (log_other - ours.log_softmax(-1))
    yield "kl_divergence", torch.where(other == -math.inf, 0, terms)
    yield "top1_agreement", ours.argmax(-1) == other.argmax(-1)
    yield "mean_logit_difference", distance.mean(-1)


def _vector_metrics(ours: Tensor, other: Tensor, distance: Tensor) -> Iterator[tuple[str, Tensor]]:
    yield "cosine_similarity", torch.cosine_similarity(ours, other)
    yield "relative_difference", distance.norm(dim=1) / other.norm(dim=1).clamp(_TINY)


class InFloat32(TorchDispatchMode):
    """Widens the inputs of each operator, so that a weight is in float32 only while it is used.

    With `rounded_to`, they are first rounded as that dtype would round them.
    """

    def __init__(self, rounded_to: torch.dtype = torch.float32) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._rounded_to = rounded_to

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # A view and a write need the tensor itself, and a quantizer's operator its own dtypes.
        if func.namespace == "aten" and not (func.is_view or func._schema.is_mutable):
            args, kwargs = tree_map_only(Tensor, self._widened, (args, kwargs))
        return func(*args, **kwargs)

    def _widened(self, tensor: Tensor) -> Tensor:
        if tensor.dtype in (*_HALF_PRECISION, torch.float32):
            return tensor.to(self._rounded_to).float()
        return tensor
