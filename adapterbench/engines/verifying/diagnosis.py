"""Sets a model against the trained adapter in PEFT, and finds the cause if they differ."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain

import numpy as np
from scipy.optimize import minimize_scalar

from adapterbench.engines.verifying.comparison import (
    LEAST_TOLERANCE,
    Problem,
    answer_problems,
    conclude,
    distance,
    identical_share,
    listed_by,
    paired,
    prompt_problems,
    tolerance_for,
    unanswered,
)
from adapterbench.engines.verifying.responses import NoChatTemplate, Probe, Responder, Response
from adapterbench.engines.verifying.rounding import Precision
from adapterbench.engines.verifying.trained import Trained
from adapterbench.schema.events import Progress, Report
from adapterbench.schema.verification import Verification
from adapterbench.stats.pairs import Array

_FEWEST_PLACES = 8
# The bases are compared on short answers. So is the adapter, in the brief check of a run.
_SHORT_ANSWER = 8
_BRIEF_PROBES = 6
# The adapter must move the predictions by this many tolerances, or a fault could hide in the noise.
_LEAST_EFFECT = 2
# Real quantizers lose less than the plain rounding that stands in for them here.
_TIMES_PLAIN_4_BITS = 1.25
# A scale is the cause if it is off by this share, and leaves at most this share of the distance.
_LEAST_SCALE_ERROR = 0.02
_LEFT_BY_THE_SCALE = 0.7
_SCALE_STEP = 0.05
_SCALES_TO_TRY = (1 / 16, 1 / 4, 1 / 2, 1, 2, 4)

_STATE_THE_BITS = "If its weights are quantized, say to how many bits, as in --weight-bits 4."


@dataclass(frozen=True)
class Subject:
    """The model under check."""

    label: str
    respond: Responder
    respond_as_base: Responder | None = None
    """Asks its base for the very tokens of each probe, where that is served too."""
    precision: Precision | None = None
    """It is None where the server does not say."""


def verify(trained: Trained, subject: Subject, report: Report) -> Verification:
    """Checks the prompt's tokens, the log-probabilities, the answers and where they stop."""
    check = _Check(trained, subject)
    return conclude(check.found, check.all_problems(report), report)


def verify_briefly(trained: Trained, subject: Subject, report: Report) -> Verification:
    """Checks only the log-probabilities, on a few short answers."""
    check = _Check(trained, subject)
    probes = trained.probes.shortened(_BRIEF_PROBES, _SHORT_ANSWER)
    problems = chain(check.base_problems(probes), check.weight_problems(subject.respond(probes)))
    return conclude(check.found, problems, report)


class _Check:
    """One check. Its methods yield the problems that they meet, and put figures into `found`."""

    def __init__(self, trained: Trained, subject: Subject) -> None:
        self.found = Verification(target=subject.label)
        self._trained = trained
        self._subject = subject
        self._base_noise: float | None = None
        self._rounding_of_the_base = 0.0
        self._coarsest = subject.precision
        """The coarsest precision that the served weights are known to have gone through."""
        if bits := trained.trained_bits:
            # Such an adapter is often served on the base's original weights.
            stated = subject.precision.bits if subject.precision else None
            self._coarsest = Precision(bits=min(bits, stated or bits))

    def all_problems(self, report: Report) -> Iterator[Problem]:
        """Yields the problems in such an order that the first is the cause of any others."""
        trained, probes = self._trained, self._trained.probes
        report(Progress("asking"))
        refusal = None
        try:
            responses = self._subject.respond(probes.items)
        except NoChatTemplate as error:
            responses, refusal = [], error
        report(Progress("verifying"))
        pairs = paired(trained.respond([response.probe for response in responses]), responses)
        self.found.identical_answers = identical_share(pairs)
        yield from self.base_problems(probes.shortened(len(probes.items), _SHORT_ANSWER))
        if refusal:
            yield Problem(
                "template",
                "it has no chat template that works",
                "Serve it with the tokenizer that was saved with the adapter, and with that one's "
                "chat template.",
                quotation=str(refusal),
            )
        yield from unanswered(responses, len(probes.items))
        yield from prompt_problems(responses, probes)
        yield from self.weight_problems([r for r in responses if r.probe.forced_end is None])
        tolerance = self.found.tolerance or LEAST_TOLERANCE
        yield from answer_problems(pairs, probes, tolerance, trained.shapes_its_answers)

    def base_problems(self, probes: Sequence[Probe]) -> Iterator[Problem]:
        """Measures the noise between the two bases. No rounding explains another base."""
        if not self._subject.respond_as_base:
            return
        responses = self._subject.respond_as_base(probes)
        if _places(responses) < _FEWEST_PLACES:
            return
        base = self._trained.base
        exact = self._trained.predict(base, responses)
        apart = distance(listed_by(responses), exact)

        @cache
        def rounding(precision: Precision) -> float:
            return distance(self._trained.predict(base, responses, precision), exact)

        self._base_noise = apart
        self._rounding_of_the_base = rounding(Precision())
        allowed = (Precision(), self._coarsest or Precision(bits=8))
        if any(apart <= tolerance_for(rounding(precision)) for precision in allowed):
            return
        how_far = f"its base is {apart:.2f} from the adapter's own"
        if not self._coarsest and apart <= _TIMES_PLAIN_4_BITS * rounding(Precision(bits=4)):
            finding = f"{how_far}, which only another base or weights of under 8 bits explain"
            yield Problem(None, finding, _STATE_THE_BITS)
        else:
            yield Problem(
                "base",
                f"{how_far}, and no rounding explains that",
                "Serve the base and the revision that the adapter was trained on. A plain base and "
                "its Instruct version are different models.",
            )

    def weight_problems(self, responses: Sequence[Response]) -> Iterator[Problem]:
        trained, found = self._trained, self.found
        found.prompts = len(responses)
        found.places = _places(responses)
        if found.places < _FEWEST_PLACES:
            finding = f"it gave log-probabilities for only {found.places} of its tokens"
            yield Problem(None, finding, "Start the server so that it gives log-probabilities.")
            return
        served = listed_by(responses)
        exact = trained.predict(trained.model, responses)
        of_base = trained.predict(trained.base, responses)
        if not np.isfinite(exact).all():
            yield Problem(
                None, "the adapter's outputs in PEFT are not finite", "Check its weights."
            )
            return
        if not np.isfinite(served).all():
            yield Problem(
                "weights", "its outputs are not finite", "Check its weights and its dtype."
            )
            return
        apart = distance(served, exact)
        effect = distance(of_base, exact)
        noise = self._noise(responses, exact, apart)
        if not np.isfinite([noise, effect]).all():
            yield Problem(None, "the noise could not be measured", "Serve it in another precision.")
            return
        tolerance = tolerance_for(noise)
        found.distance, found.effect = round(apart, 4), round(effect, 4)
        found.noise, found.tolerance = round(noise, 4), round(tolerance, 4)
        if apart > tolerance and distance(served, of_base) <= min(tolerance, apart / 2):
            yield Problem(
                "not_applied",
                "it predicts as the base does, so the adapter is not applied",
                "Check the name that requests give, and that the names of the adapter's tensors "
                "fit the served base. A merge into 4-bit weights can also erase an adapter.",
            )
        elif scale := self._better_scale(responses, exact, apart, noise):
            found.scale = round(scale, 3)
            yield Problem(
                "scale",
                f"it applies the adapter at {scale:.0%} of its trained strength",
                "Check lora_alpha, r and use_rslora in the served adapter_config.json, and any "
                "scale that the server or the merge was given.",
            )
        elif apart > tolerance:
            yield self._other_weights(responses, exact, apart)
        elif effect < _LEAST_EFFECT * tolerance:
            yield Problem(
                None,
                f"the adapter moves the predictions by only {effect:.2f}, so a fault could hide in "
                f"the tolerance of {tolerance:.2f}",
                "Give it prompts like those that it was trained on, with --set dataset=FILE, or "
                "serve it in a higher precision.",
            )

    def _noise(self, responses: Sequence[Response], exact: Array, apart: float) -> float:
        """Returns how far the server may be from PEFT, although it has the right weights."""
        trained = self._trained

        def rounding(precision: Precision) -> float:
            return distance(trained.predict(trained.model, responses, precision), exact)

        if self._base_noise is not None:
            self.found.noise_from = "the two bases"
            # Training can make a model more sensitive to rounding than its base is.
            sensitivity = rounding(Precision()) / max(self._rounding_of_the_base, 1e-9)
            return self._base_noise * max(sensitivity, 1)
        precision = self._subject.precision or Precision()
        noise = rounding(precision)
        if apart > tolerance_for(noise) and self._coarsest not in (None, precision):
            precision = self._coarsest or precision
            noise = rounding(precision)
        self.found.noise_from = f"rounding to {precision}"
        return noise

    def _better_scale(
        self, responses: Sequence[Response], exact: Array, apart: float, noise: float
    ) -> float | None:
        """Returns the strength of the adapter that explains the distance, if there is one.

        This also finds a small error that lies within the tolerance, since noise has no direction.
        """
        if not self._trained.has_a_scale or apart <= max(noise, LEAST_TOLERANCE):
            return None
        served = listed_by(responses)

        is_large = apart > tolerance_for(noise)
        if not is_large:
            # One step shows whether the differences point the way that a change of scale does.
            step = self._trained.at_scale(1 - _SCALE_STEP, responses) - exact
            along = np.dot(served - exact, step) / max(np.dot(step, step), 1e-12)
            if distance(served, exact + along * step) > _LEFT_BY_THE_SCALE * apart:
                return None

        @cache
        def distance_at(power: float) -> float:
            return distance(served, self._trained.at_scale(2**power, responses))

        # The effect is far from linear in the scale, so a large error needs a coarse search first.
        start = min(np.log2(_SCALES_TO_TRY), key=distance_at) if is_large else 0.0
        best = minimize_scalar(
            distance_at, bounds=(start - 1, start + 1), options={"xatol": 0.01, "maxiter": 10}
        )
        scale = float(2**best.x)
        explains_it = best.fun <= min(_LEFT_BY_THE_SCALE * apart, tolerance_for(noise))
        return scale if explains_it and abs(scale - 1) >= _LEAST_SCALE_ERROR else None

    def _other_weights(self, responses: Sequence[Response], exact: Array, apart: float) -> Problem:
        trained = self._trained
        finding = f"its predictions are {apart:.2f} from the trained model's"
        if self._base_noise is not None:
            return Problem(
                "weights",
                f"{finding}, although its base is right. Some of the adapter's tensors are missing "
                "or differ",
                "Check that it is the same checkpoint, and that the server loads all its tensors. "
                "vLLM skips in silence those under another prefix, and those outside "
                "--lora-target-modules.",
            )
        if not self._coarsest:
            in_4_bits = trained.predict(trained.model, responses, Precision(bits=4))
            if apart <= _TIMES_PLAIN_4_BITS * distance(in_4_bits, exact):
                return Problem(None, f"{finding}, which quantizing could explain", _STATE_THE_BITS)
        return Problem(
            "weights",
            f"{finding}, so it has other weights",
            "Merge this checkpoint again, into the base that it was trained on. If that base was "
            "in 4 bits, check with --set use_4bit=true.",
        )


def _places(responses: Sequence[Response]) -> int:
    return sum(bool(listed) for response in responses for listed in response.predictions)
