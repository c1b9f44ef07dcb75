"""Starts a server on a free loopback port, and stops it however this process ends."""

import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from adapterbench.engines.servers.client import Client
from adapterbench.errors import InputError, ServerError
from adapterbench.worker.process import yield_to_parent

LOOPBACK = "127.0.0.1"
_MAX_QUOTED_CHARS = 400


@dataclass(frozen=True)
class Program:
    """A kind of server that a run can start."""

    name: str
    """The name of its command, which is also the name of the option that gives another path."""
    how_to_install: str
    key_variable: str
    """The environment variable from which it takes the key that requests must bring."""
    error_pattern: str
    """A regex that finds, in its log, the words that say why it ended."""
    environment: Mapping[str, str] = field(default_factory=dict)
    """Variables that it gets unless the user has set them."""

    def find(self, named: str | None) -> str:
        """Returns the path of the program that the user named, or else of the one on PATH."""
        if found := shutil.which(os.path.expanduser(named or self.name)):
            return os.path.abspath(found)
        problem = (
            f"--{self.name} {named}: no such program." if named else f"No {self.name} on PATH."
        )
        raise InputError(
            f"{problem} Install it with {self.how_to_install}, or name it with --{self.name}."
        )


@dataclass(frozen=True)
class Started:
    """A server that is running, with a client for it."""

    program: Program
    client: Client
    process: subprocess.Popen[bytes]
    log: IO[bytes]

    def last_words(self) -> str | None:
        """Returns how the server ended, with the error from its log, or None while it runs."""
        try:
            status = self.process.wait(1)
        except subprocess.TimeoutExpired:
            return None
        self.log.seek(0)
        text = self.log.read().decode(errors="replace").strip()
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        ending = f"{self.program.name} {how}"
        if error := re.search(self.program.error_pattern, text, re.MULTILINE):
            return f"{ending}: {error[1][:_MAX_QUOTED_CHARS]}"
        if status > 0 and text:
            return f"{ending}: {text.splitlines()[-1][:_MAX_QUOTED_CHARS]}"
        return f"{ending}."

    def wait_until_ready(self, timeout: float) -> None:
        """Waits for as long as the log grows, since a large model takes minutes to load."""
        logged = 0
        deadline = time.monotonic() + timeout
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(ServerError):
                self.client.ask("/v1/models")
                self.client.require_success("/health")
                return
            if (size := os.fstat(self.log.fileno()).st_size) > logged:
                logged = size
                deadline = time.monotonic() + timeout
            time.sleep(0.05)
        raise ServerError(
            f"{self.program.name} was not ready after request_timeout_s={timeout:g}. Raise it."
        )


@contextmanager
def started(
    program: Program,
    command: Sequence[str],
    folder: Path,
    timeout: float,
    environment: Mapping[str, str] | None = None,
) -> Iterator[Started]:
    """Runs `command` in `folder`, with a host and a port added, and yields once it answers."""
    with socket.create_server((LOOPBACK, 0)) as free:
        port = free.getsockname()[1]
    # The key keeps other users out, and us out of another server that took the port first.
    key = secrets.token_hex(16)
    with (
        tempfile.TemporaryFile() as log,
        closing(Client(f"http://{LOOPBACK}:{port}", key, timeout)) as client,
        _process_group() as group,
    ):
        process = subprocess.Popen(
            [*command, "--host", LOOPBACK, "--port", str(port)],
            cwd=folder,
            env={
                **program.environment,
                **os.environ,
                **(environment or {}),
                program.key_variable: key,
            },
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            process_group=group,
            preexec_fn=yield_to_parent if os.name == "posix" else None,
        )
        server = Started(program, client, process, log)
        try:
            server.wait_until_ready(timeout)
            yield server
        except ServerError as error:
            if said := server.last_words():
                raise ServerError(said) from error
            raise
        finally:
            process.kill()
            process.wait()


@contextmanager
def _process_group() -> Iterator[int | None]:
    """Yields a process group whose members are killed when the block or this process ends.

    A server may start processes of its own, which would outlive it. So the group is led by a shell
    that waits on a pipe, and the system closes that pipe even if this process is killed.
    """
    if os.name != "posix":
        yield None
        return
    guard = ["/bin/sh", "-c", "read line; kill -s KILL 0"]
    with subprocess.Popen(guard, stdin=subprocess.PIPE, process_group=0) as leader:
        try:
            yield leader.pid
        finally:
            os.killpg(leader.pid, signal.SIGKILL)
