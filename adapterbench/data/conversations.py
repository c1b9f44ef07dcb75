"""Turns a row of chat, instruction or preference data into the conversation that its trainer saw.

It reads the layouts of TRL, LLaMA-Factory, Axolotl and OpenAI.
"""

import json
from contextlib import suppress
from typing import Any

from adapterbench.data.prompts import TOOLS, Conversation, Turn, check_text
from adapterbench.data.rows import Row
from adapterbench.errors import InputError, show

SYSTEM_COLUMNS = ("system", "system_prompt")
CONTEXT_COLUMNS = (*SYSTEM_COLUMNS, "history", TOOLS)
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "observation": "tool",
}


def is_turns(value: Any) -> bool:
    """Checks whether a cell holds a list of messages or one message, and not some other value."""
    messages = value if isinstance(value, list) else [value]
    return bool(messages) and all(map(_is_message, messages))


def _is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    # An extracted record may well have a field "role" or "from".
    is_turn = "role" in value and ("content" in value or "tool_calls" in value)
    return is_turn or {"from", "value"} <= value.keys()


def turns_of(value: Any) -> Conversation:
    """Returns the conversation in a list of messages, or in one message."""
    return [_turn(each) for each in (value if isinstance(value, list) else [value])]


def continued_by(prompt: Conversation, answer: Conversation) -> Conversation:
    """Returns the prompt followed by the answer.

    Preference data may repeat the prompt in its answer, which is then the whole conversation.
    """
    if answer and answer[0]["role"] in ("system", "user"):
        return answer
    return [*prompt, *answer]


def earlier_turns(row: Row) -> Conversation:
    """Returns the system prompt and the history that a row holds in columns of their own."""
    system = next((row[name] for name in SYSTEM_COLUMNS if isinstance(row.get(name), str)), "")
    turns = [{"role": "system", "content": system}] if system.strip() else []
    for pair in _parsed(row.get("history")) or ():
        if isinstance(pair, list) and len(pair) == 2:
            turns.append(_turn({"role": "user", "content": pair[0]}))
            turns.append(_turn({"role": "assistant", "content": pair[1]}))
        else:
            turns.append(_turn(pair))
    return turns


def in_context(turns: Conversation, row: Row) -> Conversation:
    """Returns the conversation with the row's system prompt, history and tools added.

    If the conversation has a system turn already, that wins over the row's.
    """
    earlier = earlier_turns(row)
    if not turns:
        return turns
    if turns[0]["role"] == "system":
        turns = [turns[0], *(turn for turn in earlier if turn["role"] != "system"), *turns[1:]]
    else:
        turns = [*earlier, *turns]
    if tools := _parsed(row.get(TOOLS)):
        if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
            raise InputError(f"{TOOLS}: {show(tools)} is no list of tools.")
        offered = [t if "function" in t else {"type": "function", "function": t} for t in tools]
        turns = [turns[0] | {TOOLS: offered}, *turns[1:]]
    return turns


def as_plain_text(turn: str | Turn) -> str:
    if isinstance(turn, str):
        return turn
    calls = [json.dumps(call, ensure_ascii=False) for call in turn.get("tool_calls", ())]
    return "".join([turn["content"], *calls])


def _turn(given: Any) -> Turn:
    """Converts a message in any of the known layouts into a turn with `role` and `content`."""
    # Parquet gives every message the keys of all the others.
    fields = {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else {}
    role = fields.pop("from", None) or fields.pop("role", None)
    if not isinstance(role, str) or not role.strip():
        raise InputError(f'{show(given)} is no message. Write {{"role": ..., "content": ...}}.')
    content = _text(fields.pop("value", None) or fields.pop("content", ""))
    if role == "function_call":
        fields["tool_calls"] = _parsed(content)
        role = "assistant"
        content = ""
    if calls := fields.pop("tool_calls", None):
        fields["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    return {**fields, "role": _ROLES.get(role.strip(), role.strip()), "content": content}


def _text(content: Any) -> str:
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, dict) else part for part in content]
        if all(isinstance(part, str) for part in parts):
            content = "".join(map(str, parts))
    if isinstance(content, list | dict | bytes):
        raise InputError(f"content: {show(content)} is not text. Use another column.")
    text = str(content)
    if not text.strip():
        return ""
    check_text(text, "content")
    return text


def _call(call: Any) -> dict[str, Any]:
    """Returns a tool call in the form that chat templates take.

    OpenAI writes the arguments as a string, and chat templates take them as an object.
    """
    if not isinstance(call, dict):
        raise InputError(f"{show(call)} is no call of a tool.")
    if "function" not in call:
        call = {"type": "function", "function": call}
    function = call["function"]
    if isinstance(function, dict) and "arguments" in function:
        return dict(call) | {"function": function | {"arguments": _parsed(function["arguments"])}}
    return dict(call)


def _parsed(value: Any) -> Any:
    """Parses a string that holds JSON, since a table's cell holds a list as text.

    NaN, which is an empty cell, becomes None. Any other value is returned as it is.
    """
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    is_nan = value != value
    return None if is_nan else value
