"""Talks to a server over HTTP, and turns each way in which that fails into a clear error."""

import json
import re
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import httpx

from adapterbench.errors import QUOTING, Busy, Refused, ServerError, first_line

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
# These statuses say that the fault is in one request, and not in the server or the key.
_OF_ONE_REQUEST = (400, 413, 422)
# A busy server's Retry-After is obeyed up to this.
_LONGEST_WAIT_S = 30
_LONGEST_MESSAGE = 300


class Client:
    def __init__(self, url: str, key: str | None, timeout: float) -> None:
        if key and not re.fullmatch(r"[!-~]+", key):
            raise ServerError("The key holds a space or a letter that no header can. Mend it.")
        parts = urlsplit(url)
        self.key = key
        self._timeout = timeout
        self.address = parts.netloc
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        is_remote = parts.hostname not in _LOOPBACK
        tls = httpx.create_ssl_context(trust_env=is_remote)
        self._new_connection = partial(
            httpx.Client, base_url=url, timeout=timeout, verify=tls, trust_env=is_remote
        )
        self._idle = [self._new_connection()]

    def stop_reusing_connections(self) -> None:
        """Closes each connection after use, since llama-server silently does after a stream."""
        self._headers["Connection"] = "close"

    def close(self) -> None:
        for connection in self._idle:
            connection.close()

    def ask(self, path: str, body: Any = None) -> Any:
        """Returns the JSON answer to a POST of `body`, or to a GET if there is no body."""
        with self._response(path, body) as response:
            started = time.perf_counter()
            parts = []
            for chunk in response.iter_bytes():
                parts.append(chunk)
                # A proxy may send blanks to keep the connection open, while nothing is behind it.
                if not chunk.strip():
                    self._require_news(time.perf_counter() - started)
            return json.loads(b"".join(parts))

    def require_success(self, path: str) -> None:
        with self._response(path, body=None) as response:
            response.read()

    @contextmanager
    def reading(self, path: str) -> Iterator[None]:
        """Turns a failure to find a field in a reply into an error that names the field."""
        try:
            yield
        except (KeyError, IndexError, TypeError, AttributeError) as error:
            what = f"lacks {error}" if isinstance(error, KeyError) else "has another layout"
            raise self.error(f"answers {path} unlike OpenAI's API: its reply {what}.") from None

    def stream(self, path: str, body: dict[str, Any]) -> list[tuple[float, Any]]:
        """Returns each event of a streamed answer, with the seconds from request to arrival."""
        started = time.perf_counter()
        with self._response(path, body | {"stream": True}) as response:
            data: list[tuple[float, bytes]] = []
            for line in _lines(response):
                at = time.perf_counter() - started
                text = line.removeprefix(b"data:").strip()
                if line.startswith(b"data:") and text not in (b"", b"{}", b"[DONE]"):
                    data.append((at, text))
                elif text != b"[DONE]":
                    # A ping keeps the connection open, and says nothing of the request.
                    self._require_news(at - data[-1][0] if data else at)
            events = [(at, json.loads(text)) for at, text in data]
        for _, event in events:
            if "error" in event or event.get("object") == "error":
                said = self._message_in(json.dumps(event))
                raise self.error(f"failed in mid-stream.{QUOTING}{said}")
        return events

    def error(self, problem: str) -> ServerError:
        return ServerError(f"The server at {self.address} {problem}")

    @contextmanager
    def _line(self) -> Iterator[httpx.Client]:
        """Lends a connection, which serves one request at a time.

        A shared pool is avoided, since it polls all its connections for each request, and may close
        one that another thread has just been given.
        """
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self._new_connection()
        try:
            yield connection
        finally:
            self._idle.append(connection)

    @contextmanager
    def _response(self, path: str, body: Any) -> Iterator[httpx.Response]:
        method = "GET" if body is None else "POST"
        try:
            with (
                self._line() as connection,
                closing(self._send(connection, method, path, body)) as response,
            ):
                if not response.is_success:
                    raise self._refusal(response)
                yield response
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise self.error(f"cannot be reached ({first_line(error)}). Is it running?") from None
        except httpx.TimeoutException:
            raise self.error(
                f"stalled: it sent nothing for request_timeout_s={self._timeout:g}. Raise that if "
                "it is only slow."
            ) from None
        except httpx.HTTPError as error:
            problem = f"cut the connection ({self._message_in(first_line(error))})"
            raise self.error(f"{problem}. See its log.") from None
        except ValueError:
            raise self.error(f"answers {path} with something other than JSON.") from None

    def _send(self, connection: httpx.Client, method: str, path: str, body: Any) -> httpx.Response:
        request = connection.build_request(method, path, json=body, headers=self._headers)
        try:
            return connection.send(request, stream=True)
        except (httpx.RemoteProtocolError, httpx.ReadError, httpx.WriteError):
            # A server closes an idle connection, and may do so just as a request sets out on it.
            return connection.send(request, stream=True)

    def _require_news(self, silent_s: float) -> None:
        if silent_s > self._timeout:
            raise httpx.ReadTimeout("only pings came")

    def _refusal(self, response: httpx.Response) -> ServerError:
        status = response.status_code
        said = self._message_in(response.read().decode(errors="replace"))
        if status in (401, 403):
            sent = "It did not take the key." if self.key else "No key was sent."
            advice = "Name the variable that holds its key with --api-key-env NAME."
            return self.error(f"refuses access ({status}). {sent} {advice}")
        if status in (429, 503):
            wait = response.headers.get("Retry-After", "")
            problem = "limits the rate" if status == 429 else "is not available"
            message = str(self.error(f"{problem} ({status}): {said}"))
            seconds = min(int(wait), _LONGEST_WAIT_S) if wait.isdecimal() else 1
            return Busy(message, wait=seconds)
        error = self.error(f"refuses {response.url.path} ({status}).{QUOTING}{said}")
        return Refused(str(error)) if status in _OF_ONE_REQUEST else error

    def _message_in(self, text: str) -> str:
        """Returns the server's message as one short line. It hides the key, which may be quoted."""
        if self.key:
            text = text.replace(self.key, "<key>")
        message = re.search(r'"(?:message|detail)": ?"((?:[^"\\]|\\.)*)"', text)
        return " ".join((message[1] if message else text).split())[:_LONGEST_MESSAGE]


def _lines(response: httpx.Response) -> Iterator[bytes]:
    """Yields the lines of a response, split only at CR and LF.

    httpx's own `iter_lines` would also end a line at U+2028 and U+0085, which a token may hold.
    """
    rest = b""
    for chunk in response.iter_bytes():
        *lines, rest = re.split(rb"[\r\n]", rest + chunk)
        yield from lines
    yield rest
