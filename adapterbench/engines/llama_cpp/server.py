"""Starts llama-server, and has the arms take turns in it, each in a slot of its own."""

import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from adapterbench.answers.questions import Output, Question
from adapterbench.engines.servers.client import Client
from adapterbench.engines.servers.interface import (
    TOP_TOKENS,
    Adapter,
    Completion,
    Reply,
    Server,
    Text,
    WholeRequest,
    times_between,
)
from adapterbench.engines.servers.openai import ANY_TEXT, lora_scales
from adapterbench.engines.servers.process import Program, started
from adapterbench.errors import ServerError
from adapterbench.stats.disturbance import is_disturbed
from adapterbench.worker.timing.evidence import Evidence
from adapterbench.worker.timing.turns import Turns

# A prefill cannot be cut into turns, and so brings most of the noise. It is repeated instead.
_PREFILLS = 3
# An idle server that spins disturbs the one whose turn it is. LLVM's OpenMP would for 200 ms, and
# without OpenMP llama.cpp's own threads would.
_BRIEF_SPIN = {"KMP_BLOCKTIME": "1"}
_NO_POLLING = {"poll": 0}

LLAMA_SERVER = Program(
    name="llama-server",
    how_to_install="`conda install -c conda-forge llama.cpp` or `brew install llama.cpp`",
    key_variable="LLAMA_API_KEY",
    # A log line starts with a timestamp and a letter for its level.
    error_pattern=r"^(?:[\d.]+ \w )?(.*(?:\berror\b|failed|ASSERT).*)",
    environment=_BRIEF_SPIN,
)


def as_words(options: Mapping[str, object]) -> list[str]:
    """Returns llama-server's options as the words of a command line."""
    return [word for name, value in options.items() for word in (f"--{name}", str(value))]


@contextmanager
def llama_server(
    program: str, base: Path, loras: Sequence[Path], options: dict[str, object], timeout: float
) -> Iterator["LlamaServer"]:
    with tempfile.TemporaryDirectory() as scratch:
        # --lora splits its value at commas, which a path may hold, so it is given links.
        links = [Path(scratch, f"{index}.gguf") for index in range(len(loras))]
        for link, file in zip(links, loras, strict=True):
            link.symlink_to(file)
        options = {"model": base, "cache-ram": 0, **options, **_NO_POLLING}
        if links:
            options["lora"] = ",".join(link.name for link in links)
        command = [program, *as_words(options), "--offline", "--no-webui"]
        with started(LLAMA_SERVER, command, Path(scratch), timeout) as server:
            yield LlamaServer(
                server.client,
                adapters=len(loras),
                pid=server.process.pid,
                on_gpu=options.get("device", "none") != "none",
                last_words=server.last_words,
            )


class LlamaServer(Server):
    """Talks to a llama-server that `llama_server` has started, through its native API."""

    def __init__(
        self,
        client: Client,
        adapters: int,
        pid: int,
        on_gpu: bool,
        last_words: Callable[[], str | None] = lambda: None,
    ) -> None:
        super().__init__(client, last_words)
        self.pid = pid
        self.on_gpu = on_gpu
        # On a GPU, every change of adapter makes it capture its CUDA graph again, some steps later.
        self.takes_turns = not on_gpu
        client.stop_reusing_connections()
        self._adapters = adapters
        self.properties = client.ask("/props")
        self.context = self.properties["default_generation_settings"]["n_ctx"]
        loaded = len(client.ask("/lora-adapters"))
        if loaded != adapters:
            raise ServerError(f"llama-server has {loaded} adapters, and was given {adapters}.")

    def complete(self, adapter: Adapter, completion: Completion) -> Reply:
        events = self.client.stream("/completion", self._body(adapter, completion))
        if not events or not events[-1][1].get("stop"):
            raise self.client.error("cut a stream short.")
        timings = events[-1][1]["timings"]
        prompt_tokens = len(completion.prompt)
        cached = prompt_tokens - timings["prompt_n"]
        self.require_work(completion.new_tokens, timings["predicted_n"], cached)
        text = "".join(event["content"] for _, event in events)
        times = times_between([at for at, _ in events], completion.new_tokens)
        return Reply(times, prompt_tokens, text)

    def generate(
        self, adapter: Adapter, completion: Completion, slot: int, resume: bool = False
    ) -> Reply:
        """Generates in `slot`, timed by the server's own clock.

        With `resume`, it goes on from the slot's cache. The reply is not streamed, since that would
        take a core from the server at every token. So the tokens after the first share their time
        evenly.
        """
        asked = completion.new_tokens
        prompt_tokens = len(completion.prompt)
        options = {"id_slot": slot, "cache_prompt": resume, "return_tokens": True}
        reply = self.client.ask("/completion", self._body(adapter, completion) | options)
        timings = reply["timings"]
        cached = 0 if resume else prompt_tokens - timings["prompt_n"]
        self.require_work(asked, timings["predicted_n"], cached)
        later = [timings["predicted_ms"] / 1000 / (asked - 1) for _ in range(asked - 1)]
        return Reply(
            times=[timings["prompt_ms"] / 1000, *later],
            prompt_tokens=prompt_tokens,
            text=reply["content"],
            tokens=reply["tokens"],
        )

    def log_probabilities(
        self, adapter: Adapter, prompt: Text, count: int = TOP_TOKENS
    ) -> dict[Any, float]:
        return self._likeliest(adapter, prompt, {"n_probs": count})

    def cached_log_probabilities(
        self, adapter: Adapter, prompt: list[int], count: int
    ) -> dict[Any, float]:
        return self._likeliest(adapter, prompt, {"n_probs": count, "cache_prompt": True})

    def _likeliest(
        self, adapter: Adapter, prompt: Text, fields: dict[str, Any]
    ) -> dict[Any, float]:
        # A token that ends in the middle of a character would come back with no probabilities.
        body = self._body(adapter, Completion(prompt, 1)) | {"grammar": "root ::= [ -~]+"}
        reply = self.client.ask("/completion", body | fields)
        [first] = reply["completion_probabilities"]
        return {each["id"]: each["logprob"] for each in first["top_logprobs"]}

    def answer(self, adapter: Adapter, question: Question, limit: int) -> Output:
        body = self._body(adapter, Completion(question.asked, limit))
        untimed = {"ignore_eos": False, "cache_prompt": True, "return_tokens": True, "id_slot": 0}
        reply = self.client.ask("/completion", body | untimed)
        tokens = reply["tokens"]
        # The reply's own text lacks the special tokens, among which a thought's tags may be.
        spoken = tokens[:-1] if reply["stop_type"] == "eos" else tokens
        text = self.client.ask("/detokenize", {"tokens": spoken})["content"]
        return Output(text, len(tokens), cut_off=reply["stop_type"] == "limit")

    def tokenize(self, text: str, add_special: bool) -> list[int]:
        return list(
            self.client.ask("/tokenize", {"content": text, "add_special": add_special})["tokens"]
        )

    def start(self, adapter: Adapter, completion: Completion, slot: int) -> Turns:
        return _SlotTurns(self, adapter, completion, slot)

    def _body(self, adapter: Adapter, completion: Completion) -> dict[str, Any]:
        asked = {"prompt": completion.prompt, "n_predict": completion.new_tokens}
        fixed = {"ignore_eos": True, "temperature": 0, "cache_prompt": False}
        return asked | fixed | ANY_TEXT | lora_scales(adapter, self._adapters)


class _SlotTurns(WholeRequest):
    """One arm's generation in its own slot, where each turn is a request to the server.

    A slot is the server's cache for one sequence, so the generation can go on where it paused.
    A turn begins with an untimed step, which pays for changing adapters.
    """

    def __init__(
        self, server: LlamaServer, adapter: Adapter, completion: Completion, slot: int
    ) -> None:
        super().__init__(server, adapter, completion)
        self._generate = server.generate
        self._slot = slot
        self._tokens: list[int] = []
        self._evidence = Evidence.of(server.pid)
        self._prefills: list[tuple[float, float | None]] = []

    def advance(self, slices: float = float("inf")) -> None:
        prompt = list(map(int, self._completion.prompt))
        made = len(self._tokens)
        steps = int(min(slices, self._completion.new_tokens - made))
        if made:
            # The last token is generated again, as the untimed step.
            again = Completion([*prompt, *self._tokens[:-1]], steps + 1)
            reply, waited = self._watched(again, resume=True)
            times = reply.times[1:]
        else:
            self._generate(self._adapter, Completion(prompt[:1], 1), self._slot)
            reply, waited = self._watched(Completion(prompt, steps), resume=False)
            self._prefills.append((reply.times[0], waited))
            if slices == 1 and len(self._prefills) < _PREFILLS:
                return
            # The median of the undisturbed prefills counts, or that of all if each was disturbed.
            calm = [
                (took, lost) for took, lost in self._prefills if not is_disturbed(took, lost or 0)
            ]
            tries = sorted(calm or self._prefills)
            prefill, waited = tries[len(tries) // 2]
            times = [prefill, *reply.times[1:]]
        self._tokens += reply.tokens[-steps:]
        self.output = Reply(times=[], prompt_tokens=len(prompt), text="", tokens=self._tokens)
        self._record(times, waited)

    def _watched(self, completion: Completion, resume: bool) -> tuple[Reply, float | None]:
        """Generates, and returns the reply and how long the server waited for a core, if known.

        The time that this client's own work took does not count as waiting.
        """
        if not self._evidence:
            return self._generate(self._adapter, completion, self._slot, resume), None
        self._evidence.mark()
        started = time.process_time()
        reply = self._generate(self._adapter, completion, self._slot, resume)
        return reply, max(self._evidence.waited() - (time.process_time() - started), 0)
