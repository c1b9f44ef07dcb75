"""Picks the final answer out of an output: past its thought, before its end, after its marker."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import regex

from adapterbench.answers.questions import Layout
from adapterbench.errors import InputError

# Models write these whatever their chat template knows, since many templates drop thoughts.
_USUAL_THOUGHTS = (
    ("<think>", "</think>"),
    ("<thinking>", "</thinking>"),
    ("<reasoning>", "</reasoning>"),
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought", "<channel|>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<seed:think>", "</seed:think>"),
)
TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
"""Matches a tag of a chat template, such as <|im_end|> or [THINK]."""

_BOXED = re.compile(r"\\boxed\s*\{")
_IN_TAGS = re.compile(r"<answer>(.*?)</answer>", re.DOTALL)
_AFTER_A_MARKER = re.compile(
    r"(?:####|\b(?:final answer(?: is)?|the answer is)\b\W?:?|^\W*answer\W*:)(.*)", re.IGNORECASE
)
_LATEX_TEXT = re.compile(r"\\text\w*\{([^{}]*)\}")
_FENCED = re.compile(r"```\w*\s*(.*?)```", re.DOTALL)
# A pattern comes from a folder that may be a stranger's, and runs in the parent.
_PATTERN_TIMEOUT_S = 1


class Reply(NamedTuple):
    """What an output says once its thought, and the template's own text, are taken off."""

    text: str
    has_ended: bool = False
    is_thinking: bool = False
    """Whether a thought is still open, so that the answer is yet to come."""
    has_thought: bool = False

    @property
    def needs_room(self) -> bool:
        """Whether the output gets the longer limit, which is for a thought and its answer."""
        return self.is_thinking or self.has_thought


def reply_in(output: str, layout: Layout) -> Reply:
    thought, text, is_open = _split_at_thought(output, layout)
    # What follows a thought may hold more tags before the template's lead.
    if TAG.search(layout.lead) and layout.lead in text:
        text = text.partition(layout.lead)[2]
    text = text.lstrip().removeprefix(layout.lead).lstrip()
    ends = [text.index(end) for end in layout.ends if end in text]
    return Reply(
        text=text[: min(ends, default=None)],
        has_ended=bool(ends),
        is_thinking=is_open and not ends,
        has_thought=bool(thought.strip()),
    )


def thoughts_of(layout: Layout) -> Sequence[tuple[str, str]]:
    """Returns the pairs of tags that open and close a thought, with the template's own first."""
    return (layout.thought, *_USUAL_THOUGHTS) if layout.thought else _USUAL_THOUGHTS


def _split_at_thought(output: str, layout: Layout) -> tuple[str, str, bool]:
    """Returns an output's thought, the text after it, and whether the thought is still open."""
    for opening, closing in thoughts_of(layout):
        is_opened = output.lstrip().startswith(opening)
        # A template's own closing tag may also be the one that ends an answer.
        is_unmistakable = (opening, closing) in _USUAL_THOUGHTS or layout.starts_in_thought
        if closing in output and (is_opened or is_unmistakable):
            thought, _, rest = output.partition(closing)
            return thought.replace(opening, ""), rest, False
        if is_opened:
            return output, "", True
    # An adapter may have learnt to answer at once, although the prompt opens a thought.
    return "", output, layout.starts_in_thought


def final_answer(text: str) -> str | None:
    """Returns what a worked answer marks as its result, or None if it marks nothing."""
    if tagged := _IN_TAGS.findall(text):
        inside: str = tagged[-1].strip()
        return final_answer(inside) or inside
    if (boxed := _last_boxed(text)) is not None:
        return _LATEX_TEXT.sub(r"\1", boxed).strip()
    for line in reversed(text.splitlines()):
        marked = _AFTER_A_MARKER.search(line)
        if marked and (result := marked[1].strip(" \t*:").removesuffix(".").strip("*")):
            return final_answer(result) or result
    return None


def _last_boxed(text: str) -> str | None:
    """Returns the contents of the last \\boxed{}, which may hold braces of its own."""
    openings = list(_BOXED.finditer(text))
    if not openings:
        return None
    start = openings[-1].end()
    depth = 1
    for place in range(start, len(text)):
        depth += {"{": 1, "}": -1}.get(text[place], 0)
        if depth == 0:
            return text[start:place]
    return None


def by_pattern(pattern: str, text: str) -> str | None:
    """Returns the last match of the user's pattern, or its first group that took part."""
    try:
        matches = list(regex.finditer(pattern, text, timeout=_PATTERN_TIMEOUT_S))
    except TimeoutError:
        raise InputError("answer_pattern takes too long on an output. Simplify it.") from None
    if not matches:
        return None
    groups = (group for group in matches[-1].groups() if group is not None)
    return next(groups, matches[-1][0]).strip()


def without_fence(text: str) -> str:
    """Returns the contents of a Markdown code block, or the whole text if it has none."""
    fenced = _FENCED.search(text)
    return (fenced[1] if fenced else text).strip()
