"""Starts llama-server, and has the arms take turns in it, each in a slot of its own."""

import os
import re
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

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
from adapterbench.errors import InputError, ServerError
from adapterbench.stats.disturbance import is_disturbed
from adapterbench.worker.process import yield_to_parent
from adapterbench.worker.timing.evidence import Evidence
from adapterbench.worker.timing.turns import Turns

_INSTALL = "`conda install -c conda-forge llama.cpp` or `brew install llama.cpp`"
# A prefill cannot be cut into turns, and so brings most of the noise. It is repeated instead.
_PREFILLS = 3
# An idle server that spins disturbs the one whose turn it is. LLVM's OpenMP would for 200 ms, and
# without OpenMP llama.cpp's own threads would.
_BRIEF_SPIN = {"KMP_BLOCKTIME": "1"}
_NO_POLLING = {"poll": 0}
_MAX_QUOTED_CHARS = 400
# This grammar allows only valid text. llama-server fails a request whose output is not, as when a
# turn begins in the middle of a character.
ANY_TEXT = {"grammar": r"root ::= [\x01-\uD7FF\uE000-\U0010FFFF]+"}


def find_program(named: str | None) -> str:
    if found := shutil.which(os.path.expanduser(named or "llama-server")):
        return os.path.abspath(found)
    problem = f"--llama-server {named}: no such program." if named else "No llama-server on PATH."
    raise InputError(f"{problem} Install it with {_INSTALL}, or name it with --llama-server.")


def lora_scales(adapter: Adapter, count: int) -> dict[str, Any]:
    """Returns the request field that turns on `adapter`, and no other of the `count` adapters.

    An empty list would leave every adapter on, so the base needs explicit zeros.
    """
    return {"lora": [{"id": index, "scale": int(index == adapter)} for index in range(count)]}


@contextmanager
def llama_server(
    program: str, base: Path, loras: Sequence[Path], options: dict[str, object], timeout: float
) -> Iterator["LlamaServer"]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # The key keeps other users out, and us out of another server that took the port first.
    key = secrets.token_hex(16)
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as log:
        # --lora splits its value at commas, which a path may hold, so it is given links.
        links = [Path(scratch, f"{index}.gguf") for index in range(len(loras))]
        for link, file in zip(links, loras, strict=True):
            link.symlink_to(file)
        options = {"model": base, "host": "127.0.0.1", "port": port, "cache-ram": 0, **options}
        options |= _NO_POLLING
        if links:
            options["lora"] = ",".join(link.name for link in links)
        words = [word for name, value in options.items() for word in (f"--{name}", str(value))]
        process = subprocess.Popen(
            [program, *words, "--offline", "--no-webui"],
            cwd=scratch,
            env={**_BRIEF_SPIN, **os.environ, "LLAMA_API_KEY": key},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            preexec_fn=yield_to_parent if os.name == "posix" else None,
        )
        last_words = partial(_last_words, process, log)
        try:
            with closing(Client(f"http://127.0.0.1:{port}", key, timeout)) as client:
                _wait_until_ready(client, process, timeout)
                on_gpu = options.get("device", "none") != "none"
                yield LlamaServer(
                    client,
                    adapters=len(loras),
                    pid=process.pid,
                    on_gpu=on_gpu,
                    last_words=last_words,
                )
        except ServerError as error:
            if said := last_words():
                raise ServerError(said) from error
            raise
        finally:
            process.kill()
            process.wait()


def _wait_until_ready(client: Client, process: subprocess.Popen[bytes], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(ServerError):
            client.ask("/health")
            return
        time.sleep(0.05)
    raise ServerError(f"llama-server was not ready after request_timeout_s={timeout:g}. Raise it.")


def _last_words(process: subprocess.Popen[bytes], log: IO[bytes]) -> str | None:
    """Returns how the server ended, with the error from its log, or None if it is still running."""
    try:
        status = process.wait(1)
    except subprocess.TimeoutExpired:
        return None
    log.seek(0)
    lines = log.read().decode(errors="replace").splitlines()
    errors = [line for line in lines if re.search(r"\berror\b|failed|ASSERT", line)]
    quoted = "".join(errors[:1] if errors else lines[-1:])
    # A log line starts with a timestamp and a letter for its level.
    said = re.sub(r"^[\d.]+ \w ", "", quoted)[:_MAX_QUOTED_CHARS]
    how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
    return f"llama-server {how}" + (f": {said}" if errors or status > 0 else ".")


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
        super().__init__(client)
        self._last_words = last_words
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
        # A token that ends in the middle of a character would come back with no probabilities.
        body = self._body(adapter, Completion(prompt, 1)) | {"grammar": "root ::= [ -~]+"}
        reply = self.client.ask("/completion", body | {"n_probs": count})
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

    def cause_of(self, error: ServerError) -> str:
        return self._last_words() or str(error)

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
