"""What the parts of the result format are built from."""

import math
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from adapterbench.stats.change import Change, Interval, Verdict, judge
from adapterbench.stats.estimate import Estimate
from adapterbench.stats.ruling import Ruling

EQUAL_WITHIN = 1e-4
"""Outputs this close are equal. Unchanged ones that lie further apart differ by rounding."""


class Section(BaseModel):
    """Reads as attributes, and also as the dict that scripts for PEFT's benchmark expect."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    def keys(self) -> list[str]:
        return [key for key, _ in self]

    def items(self) -> list[tuple[str, Any]]:
        return list(self)

    def get(self, key: str, default: Any = None) -> Any:
        return dict(self.items()).get(key, default)

    def __getitem__(self, key: str) -> Any:
        return dict(self.items())[key]

    def __contains__(self, key: str) -> bool:
        return key in dict(self.items())


class Hardware(Section):
    """The machine, and the accelerators that the model landed on."""

    num_accelerators: int | None = None
    accelerator_type: str | None = None
    cuda_version: str | None = None
    pytorch_version: str | None = None
    device: str | None = None
    accelerator_memory_mb: float | None = None
    cpu_model: str | None = None
    cpu_count: int | None = None
    cpu_quota: float | None = None
    """The cores' worth of time that a container allowed, if that was less than `cpu_count`."""
    num_threads: int | None = None
    ram_mb: float | None = None


class HasOverhead(Section):
    """The extra time over the base, in percent, with its 95% interval."""

    overhead_pct: float | None = None
    overhead_ci_pct: Interval | None = None

    @property
    def overhead(self) -> Change | None:
        if self.overhead_pct is None:
            return None
        return Change(self.overhead_pct, self.overhead_ci_pct)


class Overhead(HasOverhead):
    """An overhead with its verdict."""

    verdict: Verdict | None = None
    """`same` if the interval lies within one point of zero.

    Otherwise it is `slower` or `faster` if the interval lies wholly on one side of zero, and
    `unsure` if it does not.
    """

    @classmethod
    def of(cls, change: Change | None) -> Self:
        if change is None:
            return cls()
        return cls(
            overhead_pct=change.value, overhead_ci_pct=change.interval, verdict=judge(change)
        )


class HasChange(Section):
    """The change against a reference, in percent, with its 95% interval."""

    change_pct: float | None = None
    change_ci_pct: Interval | None = None

    @property
    def change(self) -> Change | None:
        if self.change_pct is None:
            return None
        return Change(self.change_pct, self.change_ci_pct)


class TimeChange(HasChange):
    """A change in time, with a verdict like that of an overhead."""

    verdict: Verdict | None = None

    def set_change(self, change: Change) -> None:
        self.change_pct, self.change_ci_pct = change
        self.verdict = judge(change)


class IntervalParts(Section):
    """The parts of an interval, in percentage points. `docs/method.md` says how they add up."""

    within_sd: float
    """The standard error from the noise within the run."""
    degrees_of_freedom: float
    between_sd: float
    """The standard deviation that is allowed for between fresh runs."""

    @classmethod
    def of(cls, estimate: Estimate) -> Self | None:
        if estimate.variance is None:
            return None
        return cls(
            within_sd=round(math.sqrt(estimate.variance), 4),
            degrees_of_freedom=round(estimate.degrees_of_freedom, 4),
            between_sd=round(estimate.between, 4),
        )

    def around(self, value: float) -> Estimate:
        return Estimate(
            value, self.within_sd**2, self.degrees_of_freedom, between_runs=self.between_sd
        )


class EstimatedOverhead(Overhead):
    """An overhead with the parts of its interval."""

    interval_parts: IntervalParts | None = None

    @classmethod
    def from_estimate(cls, estimate: Estimate) -> Self:
        found = cls.of(estimate.as_change())
        found.interval_parts = IntervalParts.of(estimate)
        return found

    @property
    def estimate(self) -> Estimate | None:
        """The overhead with the parts of its interval, for setting it against another."""
        if self.overhead_pct is None or self.interval_parts is None:
            return None
        return self.interval_parts.around(self.overhead_pct)


class BetweenRuns(Section):
    """The standard deviation between fresh runs."""

    points: float
    """The part that is fixed, in points."""
    share: float
    """The part that grows with the overhead, as a share of it."""
    processes: int | None = None
    """Over how many runs `calibrate` measured it, or None if it is assumed."""


class Gated(Section):
    """What a gate found of one thing, which passes only with no regression and no doubt."""

    regression: bool = False
    reasons: list[str] = []
    """Why it is a regression."""
    could_not_tell: list[str] = []
    """Why something that the gate should judge could not be judged."""

    def add_ruling(self, ruling: Ruling) -> None:
        self.reasons = [*self.reasons, *ruling.failures]
        self.could_not_tell = [*self.could_not_tell, *ruling.doubts]
        self.regression = self.regression or bool(ruling.failures)

    @property
    def ruling(self) -> Ruling:
        found = Ruling(tuple(self.reasons), tuple(self.could_not_tell))
        if self.regression and not self.reasons:
            return found & Ruling.no("it is slower")
        return found


class Scores(Section):
    """How good a model's answers are.

    Losses are in nats per token. A change is against a reference on the same rows, and each `_ci`
    is its 95% interval over rows.
    """

    answer_loss: float | None = None
    """The cross-entropy of the expected answers, in a chat with their end of turn.

    It leaves out rows that the model answers rightly in its own words. A model with over a tenth of
    such rows has no loss, and neither has one in a server.
    """
    loss_change: float | None = None
    loss_change_ci: Interval | None = None
    exact_match: float | None = None
    """The share of the rows that were marked right, by any rule."""
    exact_match_change: float | None = None
    exact_match_change_ci: Interval | None = None
    """The interval is Agresti and Min's, for paired proportions."""
    score: float | None = None
    """The mean of chrF or of your own scorer, from 0 to 1."""
    score_change: float | None = None
    score_change_ci: Interval | None = None
    valid_json: float | None = None
    """The share of the outputs that are valid JSON."""
    answer_tokens: float | None = None
    """The mean length of an output, with its end token."""
    request_time: float | None = None
    """The seconds for an answer of that many tokens, at the speed that was measured."""
    forgetting: float | None = None
    """The loss on general text, less the base's."""


class OutputDifference(Section):
    """How far two models' outputs lie apart on the same inputs.

    Text generation compares the predictions on the prompts. The other tasks that generate compare
    them along the base's answer. Classifiers compare labels, encoders their mean embedding, and
    pipelines their final latents.
    """

    kl_divergence: float | None = None
    """The divergence from the reference's prediction, in nats per token."""
    top1_agreement: float | None = None
    """The share of the places at which both predict the same token or label."""
    mean_logit_difference: float | None = None
    max_logit_difference: float | None = None
    cosine_similarity: float | None = None
    relative_difference: float | None = None
    """For vectors: their distance, over the length of the reference's."""
    unchanged: bool | None = None
    """Whether rounding alone explains the difference, or None if that could not be told.

    In float32, no logit may move by over a ten-thousandth of the largest. In half precision, the
    difference is held against how far the reference lies from itself in float32.
    """

    @property
    def is_finite(self) -> bool:
        """Whether the outputs were numbers. If so, an `unchanged` of None means "cannot tell"."""
        figures = (self.unchanged, self.mean_logit_difference, self.relative_difference)
        return any(figure is not None for figure in figures)
