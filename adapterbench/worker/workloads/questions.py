"""Turns a data set's examples into questions that a decoder can be marked on."""

import re
from collections.abc import Iterable
from dataclasses import replace

from adapterbench.experiment.conversations import as_plain_text
from adapterbench.experiment.prompts import Example
from adapterbench.worker.marking import Question
from adapterbench.worker.workloads.prompting import Prompter

_MARK = "x7q"


class Questioner:
    def __init__(self, prompter: Prompter, end_ids: Iterable[int] = ()) -> None:
        """`end_ids` are those at which the checkpoint's own generation config stops."""
        self._prompter = prompter
        named = getattr(prompter.tokenizer, "eos_token", None)
        self._ends = tuple(filter(None, [named, *(prompter.decode([n]) for n in end_ids)]))

    def continuing(self, example: Example) -> Question:
        """For a decoder that goes on from its prompt."""
        asked, answer = self._prompter.encode_prompt(example.prompt), example.answer
        prompt, tokens = self._prompter.continued(example)
        expected = as_plain_text(answer).strip()
        found = Question(asked.text, asked.ids, prompt, tokens, expected, ends=self._ends)
        if not self._prompter.is_chat(example.prompt):
            return replace(found, ends_with_its_line=True)
        lead, end = self._frame_of_its_turn(example)
        ends = (*self._ends, *end.split()[:1])
        tokens = self._up_to_its_end(tokens, end)
        found = replace(
            found, answer=tokens, lead=lead, ends=ends, ends_with_its_line=end.isspace()
        )
        if isinstance(answer, dict) and answer.get("tool_calls"):
            return replace(found, expected=found.read(self._prompter.decode(tokens))[0])
        return found

    def translating(self, example: Example) -> Question:
        """For the decoder of an encoder-decoder."""
        prompter, answer = self._prompter, as_plain_text(example.answer)
        asked, tokens = prompter.encode_prompt(example.prompt), prompter.target(answer)
        lead = prompter.decode(prompter.target(_MARK)).partition(_MARK)[0].strip()
        return Question(asked.text, asked.ids, asked.ids, tokens, answer.strip(), lead, self._ends)

    def _up_to_its_end(self, tokens: list[int], end: str) -> list[int]:
        """No model writes what follows its end of turn, and many were never trained on it."""
        after = re.sub(r"^\s*\S*", "", end)
        while (last := self._prompter.decode(tokens[-1:])) and after.endswith(last):
            tokens, after = tokens[:-1], after.removesuffix(last)
        return tokens

    def _frame_of_its_turn(self, example: Example) -> tuple[str, str]:
        """What the chat template writes before an answer, and after it."""
        answer = self._prompter.continued(Example(example.prompt, _MARK))[1]
        lead, _, end = self._prompter.decode(answer).partition(_MARK)
        return lead.strip(), end
