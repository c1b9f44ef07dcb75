"""Talks to a running OpenAI-compatible server, such as vLLM, SGLang or llama-server."""

import itertools
import math
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from adapterbench.answers.questions import Output, Question
from adapterbench.engines.servers.client import Client
from adapterbench.engines.servers.interface import (
    TOP_TOKENS,
    Adapter,
    Completion,
    Reply,
    Server,
    Text,
    times_between,
)
from adapterbench.errors import InputError, ServerError, show, suggest
from adapterbench.experiment.experiment import Experiment
from adapterbench.schema.result import EngineInfo

# The key is what a server gives as its models' owner. The value is the server's name, and the
# path and the JSON key at which it gives its version.
_KINDS = {
    "vllm": ("vllm", "/version", "version"),
    "sglang": ("sglang", "/get_server_info", "version"),
    "llamacpp": ("llama.cpp", "/props", "build_info"),
}
# Each prompt begins with these words in a new order. No cache has seen that order, and every order
# has the same number of tokens.
_WORDS = ("the", "of", "and", "to", "in", "is", "it", "on", "as")
# The stride is a prime, so that it steps through all orders.
_STRIDE = 224_267
# A cache may still match the start of such a prompt, so this many cached tokens are allowed.
_MAY_BE_CACHED = len(_WORDS) + 2


# This grammar allows only valid text. llama-server fails a request whose output is not, as when a
# turn begins in the middle of a character.
ANY_TEXT = {"grammar": r"root ::= [\x01-\uD7FF\uE000-\U0010FFFF]+"}
COMPLETIONS = "/v1/completions"
# With this field, vLLM names a token by this prefix and its id, and not by its text.
TOKENS_AS_IDS = {"return_tokens_as_token_ids": True}
_ID_PREFIX = "token_id:"


class Step(NamedTuple):
    """One generated token. A token is its id where the server gives that, and else its text."""

    token: int | str
    likeliest: dict[int | str, float]
    """The log-probabilities of the likeliest tokens at its place."""


def lora_scales(adapter: Adapter, count: int) -> dict[str, Any]:
    """Returns llama-server's field that turns on `adapter`, and no other of the `count` adapters.

    An empty list would leave every adapter on, so the base needs explicit zeros.
    """
    return {"lora": [{"id": index, "scale": int(index == adapter)} for index in range(count)]}


def client_for(url: str, experiment: Experiment) -> Client:
    """Returns a client for an address that the user gave, which may end in one of the routes."""
    root = url.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
    return Client(root, experiment.server.key(), experiment.settings.request_timeout_s)


def steps_in(choice: Mapping[str, Any]) -> list[Step]:
    """Reads a reply's log-probabilities, in the chat route's layout or in the older one."""

    def token_named(text: str) -> int | str:
        return int(text.removeprefix(_ID_PREFIX)) if text.startswith(_ID_PREFIX) else text

    def token_of(entry: Mapping[str, Any]) -> int | str:
        return int(entry["id"]) if "id" in entry else token_named(entry.get("token", ""))

    found = choice.get("logprobs") or {}
    if found.get("content"):
        return [
            Step(token_of(entry), {token_of(e): e["logprob"] for e in entry["top_logprobs"]})
            for entry in found["content"]
        ]
    by_place = found.get("top_logprobs") or []
    texts = found.get("tokens") or [""] * len(by_place)
    return [
        Step(token_named(text), {token_named(key): value for key, value in (top or {}).items()})
        for text, top in zip(texts, by_place, strict=False)
    ]


class Endpoint(Server):
    answers_at_once = 16

    def __init__(
        self,
        client: Client,
        base_name: str | None = None,
        last_words: Callable[[], str | None] = lambda: None,
    ) -> None:
        """Without a `base_name`, the base is the first model that the server lists."""
        super().__init__(client, last_words)
        listing = client.ask("/v1/models")
        models = listing.get("data") if isinstance(listing, dict) else None
        if not models:
            raise client.error("lists no models at /v1/models. Is it OpenAI-compatible?")
        with client.reading("/v1/models"):
            self._names = [name for m in models for name in (m["id"], *m.get("aliases", ()))]
            self._parents = {
                m["id"]: m["parent"] for m in models if m.get("parent") not in (None, "", m["id"])
            }
        self.base_name: str = base_name or self._names[0]
        self.context = min(model.get("max_model_len") or math.inf for model in models)
        self._starts = itertools.count(secrets.randbelow(2**32))
        if self.base_name not in self._names:
            raise _unknown("--base-name", self.base_name, self._names)
        if base_name in self._parents:
            parent = show(self._parents[base_name])
            raise InputError(f"--base-name {base_name}: is an adapter of {parent}.")
        name, path, key = _KINDS.get(models[0].get("owned_by"), ("openai-compatible", "", ""))
        self.engine = EngineInfo(name=name)
        self._loras: list[Any] = []
        self.weight_bits: int | None = None
        """The bits of one of its weights, if the server says."""
        with suppress(ServerError, KeyError, TypeError):
            self.engine.version = str(client.ask(path)[key]) if path else None
        if name == "llama.cpp":
            client.stop_reusing_connections()
            with suppress(ServerError):
                self._loras = client.ask("/lora-adapters")
            with suppress(KeyError, TypeError):
                meta = models[0]["meta"]
                # Half a bit of each weight goes to the scale of its block.
                self.weight_bits = int(8 * meta["size"] / meta["n_params"] - 0.5)
        self.has_adapters = bool(self._loras or self._parents)

    def model_named(self, name: str) -> Adapter:
        """Returns what selects a model that may be an adapter, or else a whole, merged one.

        A whole model becomes the server's base, and so None is returned for it.
        """
        if name in self._parents:
            self.base_name = self._parents[name]
        elif name in self._names:
            self.base_name = name
            return None
        elif not self._loras:
            raise _unknown("--adapter-name", name, self._names)
        return self.adapter_named(name)

    def selecting(self, adapter: Adapter) -> dict[str, Any]:
        """Returns the fields of a request that select an adapter, or the base."""
        fields: dict[str, Any] = {"model": adapter if isinstance(adapter, str) else self.base_name}
        if self.engine.name == "llama.cpp":
            fields |= lora_scales(adapter, len(self._loras))
        return fields

    def is_on_by_default(self, adapter: Adapter) -> bool:
        """Says whether llama-server applies this adapter alone to a request that names none."""
        switched_on = [lora["id"] for lora in self._loras if lora.get("scale")]
        return switched_on == [adapter]

    def without_cache(self) -> dict[str, Any]:
        """Returns the fields that keep a request from being served by the prompt cache."""
        if self.engine.name == "llama.cpp":
            return {"cache_prompt": False}
        if self.engine.name in ("vllm", "sglang"):
            return {"cache_salt": secrets.token_hex(16)}
        return {}

    def adapter_named(self, name: str) -> Adapter:
        """Returns the id or name by which a request selects the adapter that the user named."""
        if self._loras:
            for lora in self._loras:
                file = PurePath(lora["path"])
                if name in (str(lora["id"]), str(file), file.name, file.stem):
                    return int(lora["id"])
            raise _unknown("--adapter-name", name, [PurePath(x["path"]).stem for x in self._loras])
        if self.engine.name == "sglang":
            # SGLang would take a bare name to mean the base.
            return name if name.startswith(f"{self.base_name}:") else f"{self.base_name}:{name}"
        others = [known for known in self._names if known != self.base_name]
        if name not in others and not name.startswith(f"{self.base_name}:"):
            raise _unknown("--adapter-name", name, others)
        return name

    def complete(self, adapter: Adapter, completion: Completion) -> Reply:
        prompt = completion.prompt
        if isinstance(prompt, str):
            prompt = f"{self._unseen_start()}\n{prompt}"
        stream_options = {"include_usage": True}
        if self.engine.name == "vllm":
            stream_options["continuous_usage_stats"] = True
        body = self._body(adapter, prompt, completion.new_tokens)
        events = self.client.stream(COMPLETIONS, body | {"stream_options": stream_options})
        with self.client.reading(COMPLETIONS):
            return self._reply_in(events, completion.new_tokens)

    def _reply_in(self, events: Sequence[tuple[float, Any]], asked: int) -> Reply:
        with_text = [(at, event) for at, event in events if event.get("choices")]
        choices = [event["choices"][0] for _, event in with_text]
        if not any(choice.get("finish_reason") for choice in choices):
            raise self.client.error("cut a stream short. See its log.")
        usage = events[-1][1].get("usage") or {}
        if None in (usage.get("completion_tokens"), usage.get("prompt_tokens")):
            raise self.client.error("counts no tokens, so equal work cannot be shown.")
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        if cached <= _MAY_BE_CACHED:
            cached = 0
        self.require_work(asked, usage["completion_tokens"], cached)
        arrivals = [at for at, _ in with_text]
        counts = [(event.get("usage") or {}).get("completion_tokens", 0) for _, event in with_text]
        if self.engine.name == "vllm" and all(counts):
            # Under load, vLLM joins the tokens that wait to be sent, and counts them in each event.
            moments = np.interp(range(1, asked + 1), counts, arrivals)
            times = list(map(float, np.diff(moments, prepend=0)))
        elif len(choices) == 1 and asked > 1:
            raise self.client.error("sent a whole reply as one event, so it has no first token.")
        else:
            times = times_between(arrivals, asked)
        text = "".join(choice.get("text") or "" for choice in choices)
        return Reply(times, usage["prompt_tokens"], text)

    def log_probabilities(
        self, adapter: Adapter, prompt: Text, count: int = TOP_TOKENS
    ) -> dict[Any, float]:
        body = self._body(adapter, prompt, 1) | {"logprobs": count}
        if self.engine.name == "vllm" and not isinstance(prompt, str):
            body |= TOKENS_AS_IDS
        reply = self.client.ask(COMPLETIONS, body)
        with self.client.reading(COMPLETIONS):
            steps = steps_in(reply["choices"][0])
        return steps[0].likeliest if steps else {}

    def answer(self, adapter: Adapter, question: Question, limit: int) -> Output:
        body = self._body(adapter, question.text, limit) | {"ignore_eos": False}
        # An answer is not timed, so it may come from a cache.
        body.pop("cache_salt", None)
        if self.engine.name in ("vllm", "sglang"):
            # The tags of a thought or a call may be special tokens.
            body["skip_special_tokens"] = False
        if self.engine.name == "vllm" and not question.layout.is_plain_text:
            # The chat template has written the start token already.
            body["add_special_tokens"] = False
        reply = self.client.ask(COMPLETIONS, body)
        with self.client.reading(COMPLETIONS):
            choice = reply["choices"][0]
            tokens = (reply.get("usage") or {}).get("completion_tokens")
            is_cut_off = choice.get("finish_reason") == "length"
            return Output(str(choice["text"]), tokens, cut_off=is_cut_off)

    def _body(self, adapter: Adapter, prompt: Text, new_tokens: int) -> dict[str, Any]:
        body = {"prompt": prompt, "max_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
        if self.engine.name == "llama.cpp":
            body |= ANY_TEXT
        return self.selecting(adapter) | body | self.without_cache()

    def _unseen_start(self) -> str:
        """Returns "A" and `_WORDS` in a new order. An order recurs only after all 362,880."""
        permutation = next(self._starts) * _STRIDE
        unused = list(_WORDS)
        order = ["A"]
        while unused:
            permutation, place = divmod(permutation, len(unused))
            order.append(unused.pop(place))
        return " ".join(order)


def as_endpoint(server: Server) -> Endpoint:
    """Returns a server as its OpenAI routes show it. llama-server has those beside its own."""
    return server if isinstance(server, Endpoint) else Endpoint(server.client)


def _unknown(option: str, name: str, known: list[str]) -> InputError:
    listed = f"It has {show(known, 300)}." if known else "Start it with the adapter."
    return InputError(
        f"{option} {name}: the server has none so named. {suggest(name, known, listed)}"
    )
