"""Sets one model's responses against another's: their prompts, where they stop, and their text."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from statistics import fmean
from typing import NamedTuple

import numpy as np

from adapterbench.answers.picking import TAG, thoughts_of
from adapterbench.engines.transformers.tasks.prompting import common_start
from adapterbench.engines.verifying.probes import Probes
from adapterbench.engines.verifying.responses import Response
from adapterbench.errors import QUOTING, show
from adapterbench.schema.events import Note, Report
from adapterbench.schema.verification import Cause, Verification
from adapterbench.stats.pairs import Array

TIMES_THE_NOISE = 2.5
"""A distance of up to this many times the measured noise counts as equal."""
LEAST_TOLERANCE = 0.02
"""Other kernels alone, or a LoRA that is stored in float16, stay below this distance."""
# Two tokens are tied if they are within this many tolerances of each other.
_TIE = 2
_QUOTED_CHARACTERS = 60


class Problem(NamedTuple):
    """Something that speaks against a model. With no cause, it only leaves the question open."""

    cause: Cause | None
    finding: str
    fix: str | None = None
    quotation: str | None = None
    """Text that shows it, which may come from the user's data."""


class Pair(NamedTuple):
    """The two responses to one probe."""

    expected: Response
    found: Response

    @property
    def shared(self) -> int:
        """The number of tokens that both start with."""
        return len(common_start(self.expected.tokens, self.found.tokens))


def paired(expected: Sequence[Response], found: Sequence[Response]) -> list[Pair]:
    return [Pair(one, other) for one in expected for other in found if one.probe == other.probe]


def listed_by(responses: Sequence[Response]) -> Array:
    """Returns all the log-probabilities of the responses, in one row."""
    by_place = (listed for response in responses for listed in response.predictions)
    return np.array([value for listed in by_place for value in listed.values()])


def distance(one: Array, other: Array) -> float:
    """Returns the root mean square of the differences."""
    return float(np.sqrt(np.mean(np.square(one - other))))


def tolerance_for(noise: float) -> float:
    return max(TIMES_THE_NOISE * noise, LEAST_TOLERANCE)


def conclude(found: Verification, problems: Iterable[Problem], report: Report) -> Verification:
    """Fills in the verdict. It is yes only if there is no problem at all."""
    problem = _deciding(problems)
    if problem is None:
        found.verified = True
        return found
    found.verified = False if problem.cause else None
    found.cause = problem.cause
    found.finding = problem.finding
    found.fix = problem.fix
    if problem.quotation:
        report(Note(f"Here is the first difference.{QUOTING}{problem.quotation}"))
    return found


def _deciding(problems: Iterable[Problem]) -> Problem | None:
    """Returns the first problem with a cause, and looks no further, or else the first doubt."""
    doubt = None
    for problem in problems:
        if problem.cause:
            return problem
        doubt = doubt or problem
    return doubt


def identical_share(pairs: Sequence[Pair]) -> float:
    """Returns the share of the unforced probes to which both gave the same answer."""
    alike = [_is_identical(pair) for pair in pairs if pair.found.probe.forced_end is None]
    return round(fmean(alike), 4) if alike else 0.0


def _is_identical(pair: Pair) -> bool:
    expected, found = pair
    if found.has_all_tokens:
        return found.tokens == expected.tokens
    return found.text.strip() == expected.text.strip()


def unanswered(responses: Sequence[Response], asked: int) -> Iterator[Problem]:
    """Yields a doubt if the model failed on over half of the probes."""
    if 2 * len(responses) < asked:
        finding = f"it answered only {len(responses)} of {asked} prompts"
        yield Problem(None, finding, "See the server's log for why it refuses the others.")


def prompt_problems(responses: Sequence[Response], probes: Probes) -> Iterator[Problem]:
    """Yields a problem if the model read other tokens than it was trained on, or does not say."""
    for response in responses:
        probe = response.probe
        if probe.inputs:
            continue
        if response.prompt_length is None:
            yield Problem(None, "it does not say how many tokens it read")
        elif response.prompt_ids not in (None, probe.ids):
            yield _other_prompt(response, probes)
        elif response.prompt_length != len(probe.ids):
            yield _other_prompt(replace(response, prompt_ids=None), probes)


def _other_prompt(response: Response, probes: Probes) -> Problem:
    probe, tokenizer = response.probe, probes.tokenizer
    ours, theirs = probe.text, response.prompt_text
    if theirs is None and response.prompt_ids is not None:
        ours, theirs = tokenizer.decode(probe.ids), tokenizer.decode(response.prompt_ids)
    start = tokenizer.bos_token or ""
    # Decoding may space a text otherwise, and a second start token is no fault of the template.
    alike = [text.replace(start, "") for text in (probe.text, tokenizer.decode(probe.ids))]
    is_same_text = theirs is not None and theirs.replace(start, "") in alike
    counts = f"It reads {response.prompt_length} tokens where PEFT reads {len(probe.ids)}"
    if response.prompt_length == len(probe.ids):
        counts = "It reads as many tokens as PEFT does, but other ones"
    quotation = _first_difference(ours, theirs) if theirs and theirs != ours else None
    if probe.messages and not is_same_text:
        return Problem(
            "template",
            f"its chat template writes another prompt. {counts}",
            "Serve it with the template that it was trained with. In vLLM that is --chat-template "
            "FILE, and in llama-server --chat-template-file FILE.",
            quotation,
        )
    return Problem(
        "tokens",
        f"it splits the same text into other tokens. {counts}",
        "Serve it with the tokenizer that it was trained with, and see that the start token is "
        "added only once. Convert a GGUF file again, with that tokenizer in its folder.",
        quotation,
    )


def _first_difference(ours: str, theirs: str) -> str:
    alike = len(common_start(list(map(ord, ours)), list(map(ord, theirs))))
    start = max(alike - _QUOTED_CHARACTERS // 3, 0)
    stretch = slice(start, start + _QUOTED_CHARACTERS)
    return f"{show(theirs[stretch], 200)}, in place of {show(ours[stretch], 200)}."


def answer_problems(
    pairs: Sequence[Pair], probes: Probes, tolerance: float, may_choose_otherwise: bool = False
) -> Iterator[Problem]:
    """Yields what is wrong with the answers of a model whose log-probabilities are right.

    `may_choose_otherwise` is for a reference with a penalty, which a server need not apply.
    """
    for pair in pairs:
        yield from _stop_problems(pair, probes, tolerance)
        yield from _lost_tags(pair.found, probes)
        if _has_other_text(pair, probes):
            finding = "it generates the right tokens, but returns another text"
            yield Problem(None, finding, "Look for a parser or a proxy that changes its answers.")
        if _differs_beyond_a_tie(pair, tolerance) and not may_choose_otherwise:
            yield Problem(
                None,
                "its log-probabilities agree, but it chooses other tokens",
                "Turn off any penalty or other sampling setting that it applies by default.",
            )
    was_forced = any(pair.found.probe.forced_end is not None for pair in pairs)
    should_show_an_end = any(pair.expected.ended for pair in pairs) or not was_forced
    if probes.ends and should_show_an_end and not any(pair.found.ended for pair in pairs):
        yield Problem(
            None,
            "none of its answers ended, so there is no telling where it stops",
            "Give it rows with short answers, as in --set dataset=eval.jsonl.",
        )


def _stop_problems(pair: Pair, probes: Probes, tolerance: float) -> Iterator[Problem]:
    expected, found = pair

    def named(token: int) -> str:
        return show(probes.tokenizer.decode([token]))

    passed = [token for token in found.tokens[:-1] if token in probes.ends]
    is_at_the_end = expected.ended and pair.shared == len(expected.tokens) - 1
    if is_at_the_end and _differs_beyond_a_tie(pair, tolerance):
        # It is kept from writing the end token at all.
        passed.append(expected.tokens[-1])
    if passed:
        yield Problem(
            "stop",
            f"it writes on past {named(passed[0])}, where the trained model ends its answer",
            f"Add {passed[0]} to eos_token_id in its generation_config.json, and convert any GGUF "
            "file again. Start the server without --ignore-eos.",
        )
    last = found.tokens[-1] if found.tokens and found.has_all_tokens else None
    if found.ended and last not in (None, *probes.ends) and found.tokens != expected.tokens:
        yield Problem(
            "stop",
            "it stops in the middle of an answer",
            f"Take {last} out of its end tokens, and remove any stop string.",
        )


def _differs_beyond_a_tie(pair: Pair, tolerance: float) -> bool:
    expected, found = pair
    place = pair.shared
    if found.probe.forced_end is not None or place >= min(len(expected.tokens), len(found.tokens)):
        return False
    listed = found.predictions[place]
    if not listed:
        return False
    least = min(listed.values())
    gap = listed.get(found.tokens[place], least) - listed.get(expected.tokens[place], least)
    return abs(gap) > _TIE * tolerance


def _has_other_text(pair: Pair, probes: Probes) -> bool:
    """Says whether an answer's text differs although its tokens agree, beyond its spacing."""
    expected, found = pair
    spoken = [token for token in expected.tokens if token not in probes.ends]
    if not spoken or found.probe.tools or found.tokens not in (expected.tokens, spoken):
        return False
    text = probes.tokenizer.decode(spoken)
    # A server may take a thought or its own tags out, and cannot show half a character.
    if TAG.search(text) or "\ufffd" in text:
        return False
    return "".join(text.split()) != "".join(found.text.split())


def _lost_tags(found: Response, probes: Probes) -> Iterator[Problem]:
    """Yields a problem for an added, ordinary token that was generated but is not in the text."""
    # A server takes the tags of a call or of a thought out on purpose.
    if found.probe.tools or not found.tokens:
        return
    of_thoughts = " ".join(chain.from_iterable(thoughts_of(probes.layout)))
    added = probes.tokenizer.added_tokens_decoder
    for token in set(found.tokens) - probes.ends:
        if token not in added or added[token].special:
            continue
        tag = added[token].content.strip()
        if tag not in found.text and tag not in of_thoughts:
            yield Problem(
                "tokens",
                f"it generates the added token {show(tag)}, and leaves it out of the answer",
                "Its vocabulary marks that as a control token. Convert it again, as a user-defined "
                "token.",
            )
