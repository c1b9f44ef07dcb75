"""An OpenAI-compatible server with no model. It serves one request at a time, in a known time."""

import asyncio
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from benchmarks.harness import ROOT

_TOKEN = b'data: {"choices": [{"text": " a", "finish_reason": %s}]}\n\n'
_BETWEEN_TOKENS_S = 0.001


class QueueServer:
    def __init__(self, service_s: dict[str, float]) -> None:
        self._service_s, self._free_at = service_s, 0.0

    async def connected(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while head := (await reader.readuntil(b"\r\n\r\n")).lower():
                length = head.partition(b"content-length:")[2].partition(b"\r")[0]
                body = json.loads(await reader.readexactly(int(length))) if length else {}
                writer.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
                if body.get("stream"):
                    await self._stream(body, writer)
                else:
                    _write(writer, json.dumps(self._answer(body)).encode())
                _write(writer, b"")

    def _answer(self, body: dict[str, Any]) -> dict[str, Any]:
        if not body:
            return {"data": [{"id": name} for name in self._service_s]}
        top = {"a": -1.0 if body["model"] == "base" else -2.0}
        return {"choices": [{"text": "a", "logprobs": {"top_logprobs": [top]}}]}

    async def _stream(self, body: dict[str, Any], writer: asyncio.StreamWriter) -> None:
        """The queue is for the first token. The others follow without holding it."""
        self._free_at = max(self._free_at, time.monotonic()) + self._service_s[body["model"]]
        await asyncio.sleep(self._free_at - time.monotonic())
        for _ in range(body["max_tokens"] - 1):
            _write(writer, _TOKEN % b"null")
            await asyncio.sleep(_BETWEEN_TOKENS_S)
        usage = {"prompt_tokens": 1, "completion_tokens": body["max_tokens"]}
        _write(
            writer, _TOKEN % b'"length"' + b"data: %s\n\n" % json.dumps({"usage": usage}).encode()
        )


def _write(writer: asyncio.StreamWriter, chunk: bytes) -> None:
    writer.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))


@contextmanager
def queue_server(**service_s: float) -> Iterator[tuple[str, int]]:
    """Starts the server with these seconds for each model, and gives its URL and process id."""
    command = [sys.executable, "-m", __name__, json.dumps(service_s)]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}", process.pid
        finally:
            process.kill()


async def _serve() -> None:
    connected = QueueServer(json.loads(sys.argv[1])).connected
    server = await asyncio.start_server(connected, "127.0.0.1", 0, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(_serve())
