"""Sets a written folder against the responses that its form gave when it was measured."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from adapterbench.engines.verifying.comparison import (
    Pair,
    Problem,
    answer_problems,
    conclude,
    distance,
    identical_share,
    paired,
    prompt_problems,
    tolerance_for,
    unanswered,
)
from adapterbench.engines.verifying.probes import Probes
from adapterbench.engines.verifying.responses import NoChatTemplate, Responder, Response
from adapterbench.schema.events import Report
from adapterbench.schema.verification import Verification


@dataclass(frozen=True)
class Record:
    """What a measured form gave for the very tokens of each probe."""

    probes: Probes
    responses: Sequence[Response]
    noise: float
    """The distance that its precision explains."""

    def verify(self, respond: Responder, report: Report) -> Verification:
        found = Verification(noise=self.noise, tolerance=tolerance_for(self.noise))
        return conclude(found, self._problems(respond, found), report)

    def _problems(self, respond: Responder, found: Verification) -> Iterator[Problem]:
        try:
            responses = respond([response.probe for response in self.responses])
        except NoChatTemplate as error:
            yield Problem("template", "its chat template does not work", quotation=str(error))
            return
        pairs = paired(self.responses, responses)
        tolerance = tolerance_for(self.noise)
        found.prompts = len(pairs)
        found.identical_answers = identical_share(pairs)
        yield from unanswered(responses, len(self.responses))
        yield from prompt_problems(responses, self.probes)
        apart = distance_between(pairs)
        # The test is negated so that NaN fails it too.
        if not apart <= tolerance:
            yield Problem("weights", f"its predictions are {apart:.2f} from the measured ones")
        yield from answer_problems(pairs, self.probes, tolerance)


def distance_between(pairs: Sequence[Pair]) -> float:
    """Returns the distance on the tokens that both list, up to where their answers part."""
    expected, found = [], []
    for pair in pairs:
        if pair.found.probe.forced_end is not None:
            continue
        places = zip(pair.expected.predictions, pair.found.predictions, strict=False)
        for ours, theirs in islice(places, pair.shared + 1):
            for token in ours.keys() & theirs.keys():
                expected.append(ours[token])
                found.append(theirs[token])
    return distance(np.array(expected), np.array(found)) if found else math.inf
