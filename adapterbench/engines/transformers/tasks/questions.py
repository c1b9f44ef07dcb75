"""Turns a data set's examples into questions that a decoder can be marked on."""

import re
from collections.abc import Iterable
from dataclasses import replace

from adapterbench.answers.marking import Question
from adapterbench.data.conversations import as_plain_text
from adapterbench.data.prompts import Example
from adapterbench.engines.transformers.tasks.prompting import Prompter

# This stands in for an answer, to show what a tokenizer or a chat template writes around one.
_MARK = "x7q"


class Questioner:
    def __init__(self, prompter: Prompter, end_ids: Iterable[int] = ()) -> None:
        """Takes as `end_ids` the tokens at which the checkpoint's own generation config stops."""
        self._prompter = prompter
        named = getattr(prompter.tokenizer, "eos_token", None)
        self._ends = tuple(filter(None, [named, *(prompter.decode([n]) for n in end_ids)]))

    def continuing(self, example: Example) -> Question:
        """Returns the question for a decoder that goes on from its prompt."""
        asked = self._prompter.encode_prompt(example.prompt)
        answer = example.answer
        prompt, tokens = self._prompter.continued(example)
        expected = as_plain_text(answer).strip()
        found = Question(
            text=asked.text,
            asked=asked.ids,
            prompt=prompt,
            answer=tokens,
            expected=expected,
            ends=self._ends,
        )
        if not self._prompter.is_chat(example.prompt):
            return replace(found, ends_with_its_line=True)
        lead, end = self._text_around_answer(example)
        ends = (*self._ends, *end.split()[:1])
        tokens = self._cut_after_end_of_turn(tokens, end)
        found = replace(
            found, answer=tokens, lead=lead, ends=ends, ends_with_its_line=end.isspace()
        )
        if isinstance(answer, dict) and answer.get("tool_calls"):
            return replace(found, expected=found.read(self._prompter.decode(tokens))[0])
        return found

    def translating(self, example: Example) -> Question:
        """Returns the question for the decoder of an encoder-decoder."""
        prompter = self._prompter
        answer = as_plain_text(example.answer)
        asked = prompter.encode_prompt(example.prompt)
        tokens = prompter.target(answer)
        lead = prompter.decode(prompter.target(_MARK)).partition(_MARK)[0].strip()
        return Question(
            text=asked.text,
            asked=asked.ids,
            prompt=asked.ids,
            answer=tokens,
            expected=answer.strip(),
            lead=lead,
            ends=self._ends,
        )

    def _cut_after_end_of_turn(self, tokens: list[int], end: str) -> list[int]:
        """Drops the tokens that follow the end-of-turn mark, which is the first word of `end`.

        No model writes what follows its end of turn, and many were never trained on it.
        """
        after = re.sub(r"^\s*\S*", "", end)
        while True:
            last = self._prompter.decode(tokens[-1:])
            if not last or not after.endswith(last):
                return tokens
            tokens = tokens[:-1]
            after = after.removesuffix(last)

    def _text_around_answer(self, example: Example) -> tuple[str, str]:
        """Returns what the chat template writes before an answer, and what it writes after it."""
        _, answer = self._prompter.continued(Example(example.prompt, _MARK))
        lead, _, end = self._prompter.decode(answer).partition(_MARK)
        return lead.strip(), end
