"""Talks to a running OpenAI-compatible server, such as vLLM, SGLang or llama-server."""

import itertools
import math
import secrets
from contextlib import suppress
from pathlib import PurePath
from typing import Any

from adapterbench.answers.questions import Output, Question
from adapterbench.engines.llama_cpp.server import ANY_TEXT, lora_scales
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


class Endpoint(Server):
    answers_at_once = 16

    def __init__(self, client: Client, base_name: str) -> None:
        super().__init__(client)
        listing = client.ask("/v1/models")
        models = listing.get("data") if isinstance(listing, dict) else None
        if not models:
            raise client.error("lists no models at /v1/models. Is it OpenAI-compatible?")
        self._names = [name for m in models for name in (m["id"], *m.get("aliases", ()))]
        self._base = base_name
        self.context = min(model.get("max_model_len") or math.inf for model in models)
        self._starts = itertools.count(secrets.randbelow(2**32))
        if base_name not in self._names:
            raise _unknown("--base-name", base_name, self._names)
        parent = next((m.get("parent") for m in models if m["id"] == base_name), None)
        if parent:
            raise InputError(f"--base-name {base_name}: is an adapter of {show(parent)}.")
        name, path, key = _KINDS.get(models[0].get("owned_by"), ("openai-compatible", "", ""))
        self.engine = EngineInfo(name=name)
        self._loras: list[Any] = []
        with suppress(ServerError, KeyError, TypeError):
            self.engine.version = str(client.ask(path)[key]) if path else None
        if name == "llama.cpp":
            client.stop_reusing_connections()
            with suppress(ServerError):
                self._loras = client.ask("/lora-adapters")
        self.has_adapters = bool(self._loras) or any(model.get("parent") for model in models)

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
            return name if name.startswith(f"{self._base}:") else f"{self._base}:{name}"
        others = [known for known in self._names if known != self._base]
        if name not in others and not name.startswith(f"{self._base}:"):
            raise _unknown("--adapter-name", name, others)
        return name

    def complete(self, adapter: Adapter, completion: Completion) -> Reply:
        asked = completion.new_tokens
        body = self._body(adapter, f"{self._unseen_start()}\n{completion.prompt}", asked)
        usage_too = {"stream_options": {"include_usage": True}}
        events = self.client.stream("/v1/completions", body | usage_too)
        choices = [(at, event["choices"][0]) for at, event in events if event.get("choices")]
        if not any(choice.get("finish_reason") for _, choice in choices):
            raise self.client.error("cut a stream short. See its log.")
        usage = events[-1][1].get("usage")
        if not usage:
            raise self.client.error("counts no tokens, so equal work cannot be shown.")
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        if cached <= _MAY_BE_CACHED:
            cached = 0
        self.require_work(asked, usage["completion_tokens"], cached)
        if len(choices) == 1 and asked > 1:
            raise self.client.error("sent a whole reply as one event, so it has no first token.")
        text = "".join(choice.get("text") or "" for _, choice in choices)
        return Reply(times_between([at for at, _ in choices], asked), usage["prompt_tokens"], text)

    def log_probabilities(self, adapter: Adapter, prompt: Text) -> dict[Any, float]:
        body = self._body(adapter, prompt, 1) | {"logprobs": TOP_TOKENS}
        found = self.client.ask("/v1/completions", body)["choices"][0].get("logprobs") or {}
        if found.get("content"):
            likeliest = found["content"][0]["top_logprobs"]
            return {each.get("id", each.get("token")): each["logprob"] for each in likeliest}
        by_position = found.get("top_logprobs")
        if not by_position:
            return {}
        return dict(by_position[0] or {})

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
        reply = self.client.ask("/v1/completions", body)
        choice = reply["choices"][0]
        tokens = (reply.get("usage") or {}).get("completion_tokens")
        return Output(str(choice["text"]), tokens, cut_off=choice.get("finish_reason") == "length")

    def _body(self, adapter: Adapter, prompt: Text, new_tokens: int) -> dict[str, Any]:
        body = {
            "model": adapter if isinstance(adapter, str) else self._base,
            "prompt": prompt,
            "max_tokens": new_tokens,
            "temperature": 0,
            "ignore_eos": True,
        }
        if self.engine.name == "llama.cpp":
            return (
                body | {"cache_prompt": False} | ANY_TEXT | lora_scales(adapter, len(self._loras))
            )
        if self.engine.name in ("vllm", "sglang"):
            return body | {"cache_salt": secrets.token_hex(16)}
        return body

    def _unseen_start(self) -> str:
        """Returns "A" and `_WORDS` in a new order. An order recurs only after all 362,880."""
        permutation = next(self._starts) * _STRIDE
        unused = list(_WORDS)
        order = ["A"]
        while unused:
            permutation, place = divmod(permutation, len(unused))
            order.append(unused.pop(place))
        return " ".join(order)


def _unknown(option: str, name: str, known: list[str]) -> InputError:
    listed = f"It has {show(known, 300)}." if known else "Start it with the adapter."
    return InputError(
        f"{option} {name}: the server has none so named. {suggest(name, known, listed)}"
    )
