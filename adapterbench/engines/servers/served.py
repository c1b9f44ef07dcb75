"""Asks a model in a server for what a check compares, through the routes that users call.

It never asks for the log-probabilities of a prompt, since with LoRA on that can kill vLLM.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from adapterbench.engines.servers.interface import Adapter
from adapterbench.engines.servers.openai import COMPLETIONS, TOKENS_AS_IDS, Endpoint, steps_in
from adapterbench.engines.verifying.diagnosis import Subject
from adapterbench.engines.verifying.responses import TOP_TOKENS, NoChatTemplate, Probe, Response
from adapterbench.engines.verifying.rounding import Precision
from adapterbench.errors import QUOTING, ServerError
from adapterbench.worker.timing.loop import retry_while_busy

_CHAT = "/v1/chat/completions"
# This is the most that OpenAI's API allows a bias to be.
_FORCING_BIAS = 100
# Below this, a server gives a stand-in for minus infinity.
_LEAST_LOG_PROBABILITY = -60
# A tokenizer shows this for a token that is only a part of a character.
_BROKEN = "\ufffd"


class ServedModel:
    """An adapter in a server, or with None its base."""

    def __init__(
        self,
        server: Endpoint,
        adapter: Adapter,
        tokenizer: Any,
        template_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._server = server
        self._adapter = adapter
        self._tokenizer = tokenizer
        self._template_options = template_options

    def as_a_user_would(self, probes: Sequence[Probe]) -> list[Response]:
        """Sends chats to the chat route and text to the other, as text. Raises if all fail."""
        responses, errors = self._ask_all(probes, by_ids=False)
        if responses:
            return responses
        if "template" in str(errors[0]).lower():
            raise NoChatTemplate(errors[0])
        raise ServerError(f"Every prompt failed with an error.{QUOTING}{errors[0]}")

    def by_ids(self, probes: Sequence[Probe]) -> list[Response]:
        """Sends the very tokens of each probe, so that no template or tokenizer plays a part."""
        responses, _ = self._ask_all(probes, by_ids=True)
        return responses

    def subject(self, label: str, by_ids: bool, weight_bits: int | None = None) -> Subject:
        """Returns this model for a check. The server's base gives the noise, if there is one."""
        bits = weight_bits or self._server.weight_bits
        base = ServedModel(self._server, None, self._tokenizer)
        return Subject(
            label,
            respond=self.by_ids if by_ids else self.as_a_user_would,
            respond_as_base=None if self._adapter is None else base.by_ids,
            precision=Precision.with_weights_of(bits) if bits else None,
        )

    def _ask_all(
        self, probes: Sequence[Probe], by_ids: bool
    ) -> tuple[list[Response], list[ServerError]]:
        def ask(probe: Probe) -> Response | ServerError:
            try:
                return retry_while_busy(partial(self._ask, probe, by_ids), lambda event: None)
            except ServerError as error:
                return error

        with ThreadPoolExecutor(self._server.answers_at_once) as pool:
            outcomes = list(pool.map(ask, probes))
        responses = [each for each in outcomes if isinstance(each, Response)]
        return responses, [each for each in outcomes if isinstance(each, ServerError)]

    def _ask(self, probe: Probe, by_ids: bool) -> Response:
        server = self._server
        body = server.selecting(self._adapter) | server.without_cache()
        body |= {"max_tokens": probe.limit, "temperature": 0}
        if not by_ids and (self._adapter is None or server.is_on_by_default(self._adapter)):
            # Its users name no adapter, and so get it at the scale that the server was given.
            body.pop("lora", None)
        if server.engine.name == "vllm":
            body |= TOKENS_AS_IDS | {"return_token_ids": True}
        if probe.forced_end is not None:
            body["logit_bias"] = {str(probe.forced_end): _FORCING_BIAS}
        if probe.messages and not by_ids:
            path = _CHAT
            body |= self._chat_of(probe) | {"logprobs": True, "top_logprobs": TOP_TOKENS}
            if server.engine.name == "vllm":
                body["return_prompt_text"] = True
        else:
            path = COMPLETIONS
            body |= {"prompt": probe.ids if by_ids else probe.text, "logprobs": TOP_TOKENS}
        reply = server.client.ask(path, body)
        with server.client.reading(path):
            response = self._response_in(reply, probe)
        if server.engine.name == "llama.cpp" and not by_ids:
            return self._with_llama_cpps_prompt(response)
        return response

    def _chat_of(self, probe: Probe) -> dict[str, Any]:
        chat: dict[str, Any] = {"messages": probe.messages}
        if probe.tools:
            chat["tools"] = probe.tools
        if self._template_options:
            chat["chat_template_kwargs"] = self._template_options
        return chat

    def _response_in(self, reply: Any, probe: Probe) -> Response:
        choice = reply["choices"][0]
        usage = reply.get("usage") or {}
        message = choice.get("message") or {"content": choice["text"]}
        texts = (message.get(key) or "" for key in ("reasoning_content", "reasoning", "content"))
        steps = steps_in(choice)
        has_every_step = len(steps) == usage.get("completion_tokens")
        tokens, predictions = [], []
        for step in steps:
            token = self._id_of(step.token)
            # llama-server gives no step for the first part of a character.
            if token is None or not (has_every_step or self._is_whole_text(token)):
                break
            tokens.append(token)
            predictions.append(self._by_id(step.likeliest))
        return Response(
            probe,
            text="".join(texts),
            ended=choice.get("finish_reason") in ("stop", "tool_calls"),
            tokens=tokens,
            has_all_tokens=has_every_step and len(tokens) == len(steps),
            predictions=predictions,
            prompt_length=usage.get("prompt_tokens"),
            prompt_ids=reply.get("prompt_token_ids") or choice.get("prompt_token_ids"),
            prompt_text=reply.get("prompt_text"),
        )

    def _with_llama_cpps_prompt(self, response: Response) -> Response:
        """Adds the prompt's text and tokens, for which llama-server has routes of its own."""
        ask, probe = self._server.client.ask, response.probe
        # A proxy may pass on only OpenAI's routes.
        with suppress(ServerError, KeyError):
            text = probe.text
            if probe.messages:
                text = ask("/apply-template", self._chat_of(probe))["prompt"]
            ids = ask("/tokenize", {"content": text, "add_special": True})["tokens"]
            return replace(response, prompt_text=text, prompt_ids=ids)
        return response

    def _by_id(self, likeliest: Mapping[int | str, float | None]) -> dict[int, float]:
        found = {}
        for named, value in likeliest.items():
            token = self._id_of(named)
            if token is not None and value is not None and value > _LEAST_LOG_PROBABILITY:
                found[token] = value
        return found

    def _id_of(self, token: int | str) -> int | None:
        """Returns a token's id, or None if the trained model's tokenizer has no one such token."""
        if isinstance(token, str):
            return self._ids_by_text.get(token)
        return token if token < self._vocabulary else None

    def _is_whole_text(self, token: int) -> bool:
        return _BROKEN not in self._tokenizer.decode([token])

    @cached_property
    def _vocabulary(self) -> int:
        return len(self._tokenizer)

    @cached_property
    def _ids_by_text(self) -> dict[str, int]:
        # A token is decoded after a letter, since some tokenizers drop a leading space.
        letter = self._tokenizer("a", add_special_tokens=False)["input_ids"]
        decoded = self._tokenizer.batch_decode([[*letter, n] for n in range(self._vocabulary)])
        texts = [text.removeprefix(self._tokenizer.decode(letter)) for text in decoded]
        counts = Counter(texts)
        return {text: n for n, text in enumerate(texts) if text and counts[text] == 1}
