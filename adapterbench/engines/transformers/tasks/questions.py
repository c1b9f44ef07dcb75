"""Turns a data set's examples into questions, with what the model writes around its answers."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from adapterbench.answers.picking import TAG, thoughts_of
from adapterbench.answers.questions import Layout, Question
from adapterbench.data.conversations import as_plain_text
from adapterbench.data.prompts import TOOLS, Conversation, Example, Turn
from adapterbench.engines.transformers.tasks.prompting import Prompter
from adapterbench.errors import InputError

# These stand in for an answer and a thought, to show what a template writes around them.
_ANSWER = "x7q"
_THOUGHT = "z9k"
# Templates read a turn's thought from one of these keys.
_THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")
_ANY_CHAT = [{"role": "user", "content": "Hi"}]


class Questioner:
    def __init__(self, prompter: Prompter, config: Any = None) -> None:
        """Takes as `config` the checkpoint's generation config, which may name further ends."""
        self._prompter = prompter
        ends = [getattr(prompter.tokenizer, "eos_token", None)]
        ends += (prompter.decode([token]) for token in end_tokens_of(config))
        ends += _as_list(getattr(config, "stop_strings", None))
        self._ends = tuple(dict.fromkeys(filter(None, ends)))

    def continuing(self, row: int, example: Example) -> Question:
        """Returns the question for a decoder that goes on from its prompt."""
        asked = self._prompter.encode_prompt(example.prompt)
        prompt, answer = self._prompter.continued(example)
        expected = as_plain_text(example.answer).strip()
        tools = _tools_of(example)
        if self._prompter.is_chat(example.prompt):
            layout, end = self._chat_layout(example.prompt)
            answer = self._cut_after_end_of_turn(answer, end)
        else:
            layout = self._plain_layout(expected, answer)
        if tools:
            # A call is written in the template's own layout, if the template writes it at all.
            expected = self._prompter.decode(answer).strip().removeprefix(layout.lead).strip()
            if not any(name in expected for name in tools):
                raise InputError("the chat template writes no calls of tools.")
        openings = tuple(opening for opening, _ in thoughts_of(layout))
        return Question(
            row=row,
            text=asked.text,
            asked=asked.ids,
            prompt=prompt,
            answer=answer,
            expected=expected,
            others=example.others,
            tools=tools,
            layout=replace(layout, starts_in_thought=asked.text.rstrip().endswith(openings)),
        )

    def translating(self, row: int, example: Example) -> Question:
        """Returns the question for the decoder of an encoder-decoder."""
        answer = as_plain_text(example.answer)
        asked = self._prompter.encode_prompt(example.prompt)
        return Question(
            row=row,
            text=asked.text,
            asked=asked.ids,
            prompt=asked.ids,
            answer=self._prompter.target(answer) if answer else [],
            expected=answer.strip(),
            others=example.others,
            layout=Layout(ends=self._ends),
        )

    def layout_of_chats(self) -> Layout:
        """Returns what the chat template writes around any answer. Its last end is a turn's."""
        try:
            layout, _ = self._chat_layout(_ANY_CHAT)
        except InputError:
            return Layout(ends=self._ends)
        return layout

    def _plain_layout(self, expected: str, answer: list[int]) -> Layout:
        """Returns the layout of plain text, which may have been formatted by hand with its end."""
        last = self._prompter.decode(answer[-1:]).strip()
        is_special = last in getattr(self._prompter.tokenizer, "all_special_tokens", ())
        if (is_special or last in self._ends) and expected.endswith(last):
            return Layout(ends=(*self._ends, last))
        return Layout(ends=self._ends, is_plain_text=True)

    def _chat_layout(self, prompt: str | Conversation) -> tuple[Layout, str]:
        """Returns the chat template's layout, and all that it writes after an answer."""
        lead, _, end = self._written_for(prompt, _ANSWER).partition(_ANSWER)
        layout = Layout(
            ends=(*self._ends, *filter(None, [_first_tag(end)])),
            lead=lead.strip(),
            thought=self._thought_tags,
            is_plain_text=end.isspace(),
        )
        return layout, end

    @cached_property
    def _thought_tags(self) -> tuple[str, str] | None:
        """The text that opens a thought and the tag that closes it, if the template writes any."""
        turn = {"role": "assistant", "content": _ANSWER, **dict.fromkeys(_THOUGHT_KEYS, _THOUGHT)}
        try:
            written = self._written_for(_ANY_CHAT, turn)
        except InputError:
            return None
        opening, thought, rest = written.partition(_THOUGHT)
        closing = _first_tag(rest.partition(_ANSWER)[0])
        if not (thought and closing):
            return None
        # Where the prompt itself opens the thought, its last tag is the opening.
        tags_of_prompt = TAG.findall(self._prompter.encode_prompt(_ANY_CHAT).text)
        opening = opening.strip() or "".join(tags_of_prompt[-1:])
        return (opening, closing) if opening else None

    def _written_for(self, prompt: str | Conversation, answer: str | Turn) -> str:
        """Returns all that the chat template writes after a prompt, given this answer."""
        _, tokens = self._prompter.continued(Example(prompt, answer))
        return self._prompter.decode(tokens)

    def _cut_after_end_of_turn(self, tokens: list[int], end: str) -> list[int]:
        """Drops the tokens that follow the end-of-turn mark, which `end` starts with.

        No model writes what follows its end of turn, and many were never trained on it.
        """
        after = end.lstrip().removeprefix(_first_tag(end))
        while True:
            last = self._prompter.decode(tokens[-1:])
            if not last or not after.endswith(last):
                return tokens
            tokens = tokens[:-1]
            after = after.removesuffix(last)


def end_tokens_of(config: Any) -> list[int]:
    """Returns the tokens at which a generation config stops."""
    return _as_list(getattr(config, "eos_token_id", None))


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _first_tag(text: str) -> str:
    """Returns the tag that a text starts with, or else its first word."""
    tag = TAG.match(text.lstrip())
    return tag[0] if tag else "".join(text.split()[:1])


def _tools_of(example: Example) -> tuple[str, ...]:
    """Returns the names of the tools that an answer calls and is offered, if it calls any."""
    calls = example.answer.get("tool_calls") if isinstance(example.answer, dict) else None
    if not calls:
        return ()
    offered = [] if isinstance(example.prompt, str) else example.prompt[0].get(TOOLS) or []
    functions = (each.get("function") for each in [*calls, *offered])
    names = (str(each["name"]) for each in functions if isinstance(each, dict) and "name" in each)
    return tuple(dict.fromkeys(names))
