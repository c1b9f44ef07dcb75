"""The "outputs" pass: every arm reads the same inputs, and is compared with the base."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import cross_entropy

from adapterbench.engines.transformers.arms import Arm
from adapterbench.engines.transformers.passes.bench import Bench
from adapterbench.engines.transformers.passes.gaps import ROWS_AT_ONCE, Gap, measure_rounding
from adapterbench.engines.transformers.passes.untimed import untimed
from adapterbench.errors import first_line
from adapterbench.schema.events import Note, Progress, Report, Scored
from adapterbench.schema.generation import Quality
from adapterbench.stats.estimate import significant
from adapterbench.stats.samples import BASE

# Past this mean loss, the exponential overflows.
_LARGEST_LOSS = 700


def summed_loss(logits: Tensor, tokens: Tensor) -> float:
    """Returns the summed cross-entropy, with only a few rows in float32 at a time."""
    targets = tokens.to(logits.device).split(ROWS_AT_ONCE)
    pieces = zip(logits.split(ROWS_AT_ONCE), targets, strict=True)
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


@dataclass
class _Loss:
    """The summed loss of an arm's predictions of the next token, and their number."""

    total: float = 0.0
    count: int = 0

    def add(self, logits: Tensor, tokens: Tensor) -> None:
        self.total += summed_loss(logits[:-1], tokens)
        self.count += len(tokens)

    def perplexity(self) -> float | None:
        if self.count and self.total / self.count < _LARGEST_LOSS:
            return significant(math.exp(self.total / self.count))
        return None


def _score(bench: Bench, report: Report) -> dict[str, Quality]:
    """Returns each arm's gap to the base, and for another form also its gap to the adapter."""
    losses: dict[str, _Loss] = defaultdict(_Loss)

    output = bench.workload.output
    rows = Counter[str]()
    gaps: dict[tuple[str, str], Gap] = defaultdict(lambda: Gap(bench.workload))

    # An adapter goes before its other forms, which are compared with it.
    arms = sorted(bench.arms, key=lambda arm: arm.spec.form_of is not None)
    originals = {arm.name: arm.spec.form_of or "" for arm in bench.arms}
    examples = bench.inputs_to_compare()
    for place, example in enumerate(examples):
        report(Progress("quality"))
        kept: dict[str, Tensor] = {}
        if place == 1:
            settled = _fresh_and_equal_to_the_base(arms, gaps)
            arms = [arm for arm in arms if arm.name not in settled]
            losses.update(dict.fromkeys(settled, losses[BASE]))
        for arm in arms:
            logits = bench.workload.predict(arm.model, example)
            rows[arm.name] += len(logits)
            following = bench.workload.next_tokens(example)
            if following is not None:
                losses[arm.name].add(logits, following)
            for other in (BASE, originals[arm.name]):
                if other in kept:
                    gaps[arm.name, other].add(logits, kept[other])
            if arm.name == BASE or arm.name in originals.values():
                kept[arm.name] = logits

    in_doubt = {other for (_, other), gap in gaps.items() if gap.may_be_rounding}
    roundings = {
        arm.name: measure_rounding(bench.workload, arm.model, examples)
        for arm in arms
        if arm.name in in_doubt
    }
    differences = {
        (name, other): gap.difference_given(roundings.get(other))
        for (name, other), gap in gaps.items()
    }
    return {
        name: Quality(
            **dict(differences.get((name, BASE), ())),
            perplexity=losses[name].perplexity(),
            compared=output,
            tokens=rows[name] if output == "tokens" else None,
            samples=None if output == "tokens" else rows[name],
            against_adapter=differences.get((name, original)),
        )
        for name, original in originals.items()
    }


def _fresh_and_equal_to_the_base(
    arms: Sequence[Arm], gaps: Mapping[tuple[str, str], Gap]
) -> set[str]:
    """Returns the arms of each untrained adapter that gave the base's very output in all forms.

    Such an adapter adds zeros, so further inputs would show nothing. Its loss is the base's.
    """
    forms_by_adapter: dict[str, list[Arm]] = defaultdict(list)
    for arm in arms:
        if arm.spec.adapter and not arm.spec.adapter.trained:
            forms_by_adapter[arm.spec.form_of or arm.name].append(arm)
    return {
        arm.name
        for forms in forms_by_adapter.values()
        if all(gaps[form.name, BASE].is_zero for form in forms)
        for arm in forms
    }
