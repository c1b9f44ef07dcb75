"""Stands in for the program `vllm`, by replaying replies that a real vLLM gave.

$VLLM_RECORDING names the recording. To record them all again, delete those in
tests/fixtures/vllm/replies, and run the tests against a real vLLM, one at a time:

    RECORD_FROM=/path/to/vllm python -m pytest tests/engines/vllm
"""

import gzip
import json
import os
import socket
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

REPLIES = Path(__file__).parent / "fixtures/vllm/replies"
WORDS = sys.argv[1:]
REAL = os.environ.get("RECORD_FROM")
LOCK = threading.Lock()


class Server(ThreadingHTTPServer):
    request_queue_size = 128


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        self.reply(None)

    def do_POST(self):
        self.reply(self.rfile.read(int(self.headers["Content-Length"])))

    def reply(self, body):
        request = json.loads(body or "{}")
        request.pop("cache_salt", None)
        key = json.dumps([self.path, request], sort_keys=True)
        if self.headers["Authorization"] != f"Bearer {os.environ['VLLM_API_KEY']}":
            status, text = 401, "{}"
        elif REAL:
            status, text = self.recorded_now(key, body)
        else:
            status, text = self.server.replies.get(key, (500, f"Nothing is recorded for {key}"))
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def recorded_now(self, key, body):
        headers = {
            "Authorization": self.headers["Authorization"],
            "Content-Type": "application/json",
        }
        request = urllib.request.Request(self.server.real + self.path, body, headers)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            response = opener.open(request)
        except urllib.error.HTTPError as error:
            response = error
        except OSError:
            return 503, "The real one has not started yet."
        status, text = response.status, response.read().decode()
        if self.path == "/v1/models":
            # These would be paths of the machine that recorded them.
            text = json.dumps({"data": [m | {"root": "."} for m in json.loads(text)["data"]]})
        with LOCK:
            if key not in self.server.replies:
                self.server.replies[key] = (status, text)
                lines = json.dumps(self.server.replies, indent=0, sort_keys=True)
                self.server.file.write_bytes(gzip.compress(lines.encode(), mtime=0))
        return status, text


def main():
    started = {"words": WORDS, "environment": dict(os.environ)}
    with open(os.environ["VLLM_STARTS"], "a") as starts:
        print(json.dumps(started), file=starts)
    if (refused := os.environ.get("VLLM_LACKS")) in WORDS:
        sys.exit(f"vllm: error: unrecognized arguments: {' '.join(WORDS[WORDS.index(refused) :])}")
    # Like the real one, it has a child that would outlive it.
    subprocess.Popen(["sleep", "600"])
    server = Server(("127.0.0.1", int(WORDS[-1])), Handler)
    kind = "lora" if "--enable-lora" in WORDS else "plain"
    # A README's command serves under other names than a run does.
    name = (
        WORDS[WORDS.index("--served-model-name") + 1] if "--served-model-name" in WORDS else "own"
    )
    server.file = REPLIES / f"{os.environ['VLLM_RECORDING']}-{kind}-{name}.json.gz"
    is_recorded = server.file.exists()
    server.replies = json.loads(gzip.decompress(server.file.read_bytes())) if is_recorded else {}
    if REAL:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        server.real = f"http://127.0.0.1:{port}"
        # vLLM makes sockets in the temporary folder, and a test's own has too long a path for them.
        real = subprocess.Popen([REAL, *WORDS[:-1], str(port)], env=os.environ | {"TMPDIR": "/tmp"})
        threading.Thread(target=lambda: os._exit(real.wait()), daemon=True).start()
    server.serve_forever()


if __name__ == "__main__":
    main()
