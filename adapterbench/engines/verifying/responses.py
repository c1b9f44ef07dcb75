"""What a model is asked in a check, and what it gives back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

TOP_TOKENS = 10
"""The log-probabilities of this many of the likeliest tokens are compared at each place."""


@dataclass(frozen=True)
class Probe:
    """One prompt, both as a user would send it and as the trained model reads it."""

    text: str
    """The whole prompt, with all that a chat template writes."""
    ids: list[int]
    limit: int
    """The most tokens to generate."""
    messages: Sequence[Mapping[str, Any]] | None = None
    """The chat that `text` was made of, or None for plain text."""
    tools: Any = None
    forced_end: int | None = None
    """An end token that the model is made to write, to show whether generation stops there."""
    inputs: Mapping[str, Any] | None = field(default=None, compare=False)
    """For a model that reads images or sound, the tensors that take the place of the text."""


@dataclass(frozen=True)
class Response:
    """What a model made of a probe, greedily. Whatever a server does not tell is None or empty."""

    probe: Probe
    text: str = ""
    ended: bool = False
    """Whether it stopped by itself, before the limit."""
    tokens: list[int] = field(default_factory=list)
    """The tokens that it generated, as far as they are known."""
    has_all_tokens: bool = True
    predictions: list[dict[int, float]] = field(default_factory=list)
    """For each of `tokens`, the log-probabilities of the likeliest tokens at its place."""
    prompt_length: int | None = None
    prompt_ids: list[int] | None = None
    prompt_text: str | None = None


Responder = Callable[[Sequence[Probe]], list[Response]]
"""Asks a model. A probe that it refuses, such as one that is too long, gets no response."""


class NoChatTemplate(Exception):
    """The model cannot be asked a chat, since it has no template or its template fails."""
