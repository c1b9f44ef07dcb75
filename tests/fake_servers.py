"""vLLM and SGLang as their sources have them answer, on a loopback port. No model runs."""

import json
import threading
import zlib
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


class Server(ThreadingHTTPServer):
    request_queue_size = 128  # With the default of 5, a burst of requests is reset.


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def send(self, status, body, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def do_GET(self):
        state = self.server.state
        if state.key and (given := self.headers["Authorization"]) != f"Bearer {state.key}":
            return self.send(401, {"error": f"Unauthorized: {given}"})
        cards = [{"id": "base", "parent": None}]
        cards += [{"id": name, "parent": "base"} for name in state.adapters]
        pages = {
            "/v1/models": {"data": [card | {"owned_by": state.kind} for card in cards]},
            "/version" if state.kind == "vllm" else "/get_server_info": {"version": "9.9"},
        }
        return self.send(200 if self.path in pages else 404, pages.get(self.path, {}))

    def do_POST(self):
        state, body = (
            self.server.state,
            json.loads(self.rfile.read(int(self.headers["Content-Length"]))),
        )
        # To SGLang, a name without a colon is the base.
        name = body["model"] if state.kind == "vllm" else body["model"].partition(":")[2] or "base"
        if name not in ("base", *state.adapters):
            return self.send(404, {"error": {"message": f"The model `{name}` does not exist."}})
        state.requests.append(body | {"adapter": name})
        if body.get("stream"):
            with suppress(ConnectionError):
                return self.stream(body, name, state.fault(body, name))
            return None
        if body["max_tokens"] > 1 and (refusal := state.on_question(body)):
            return self.send(400, {"error": {"message": refusal}})
        shift = state.adapters.get(name, 0)
        top = {"a": -1 - shift - zlib.crc32(body["prompt"].encode()) % 7, "b": -9}
        found = {"top_logprobs": [top]}
        if state.like_ollama:
            found = {
                "content": [{"top_logprobs": [{"token": t, "logprob": p} for t, p in top.items()]}]
            }
        text = state.answers.get(name, "a")
        return self.send(200, {"choices": [{"text": text, "logprobs": found}]})

    def stream(self, body, name, fault):
        if fault in (429, 500):
            said = {"error": {"message": f"No, {self.headers['Authorization']}"}}
            self.send(fault, said, Retry_After="0")
            return
        if fault == "hangs up":
            return
        self.send_response(200)
        self.end_headers()
        while fault == "pings" and not self.server.state.ended.wait(0.05):
            self.wfile.write(b": ping\n\n")
        made = body["max_tokens"] - (fault == "stops early")
        events = [
            {"choices": [{"text": self.server.state.token, "finish_reason": None}]}
            for _ in range(made)
        ]
        events[-1]["choices"][0]["finish_reason"] = "length"
        usage = {"prompt_tokens": len(body["prompt"].split()) + (fault == "reads more")}
        usage |= {"completion_tokens": made}
        usage["prompt_tokens_details"] = {"cached_tokens": 32} if fault == "caches" else None
        events.append({"choices": [], "usage": usage})
        events = {
            "cuts": events[:1],
            "stalls": events[:1],
            "fails": [events[0], {"error": {"message": "CUDA is gone"}}],
            "counts nothing": events[:-1],
            "counts no output": [*events[:-1], {"choices": [], "usage": {"prompt_tokens": 3}}],
            "has another layout": [{"choices": ["a"]}],
            "sends one event": events[-2:],
        }.get(fault, events)
        for event in events:
            self.wfile.write(f"data: {json.dumps(event, ensure_ascii=False)}\n\n".encode())
        if fault == "stalls":
            self.server.state.ended.wait(30)
        if fault != "cuts":
            self.wfile.write(b"data: [DONE]\n\n")


@contextmanager
def fake_server(kind):
    """`adapters` says how far each moves the log-probabilities."""
    state = SimpleNamespace(kind=kind, adapters={"sql": 0.5, "chat": 0.7}, key=None, requests=[])
    state.token, state.like_ollama, state.answers = " a", False, {}
    state.on_question = lambda body: None
    state.fault, state.ended = (lambda body, name: None), threading.Event()
    with Server(("127.0.0.1", 0), Handler) as server:
        server.state, state.url = state, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield state
        state.ended.set()
        server.shutdown()
