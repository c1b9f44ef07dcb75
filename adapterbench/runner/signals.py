"""Turns Ctrl-C, SIGTERM and a closed terminal into one orderly cancellation."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_SIGNALS = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, n)]


class Cancellation:
    """Catches the signals that cancel a run, and records the first one in `signal`.

    Only the first signal interrupts, and only inside `allowed`, so a save is never cut short.
    """

    def __init__(self) -> None:
        self.signal: str | None = None
        self._allowed = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "Cancellation":
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                # `nohup` asks for the hang-up to be ignored.
                if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:
                    self._previous[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler or signal.SIG_DFL)

    @contextmanager
    def allowed(self) -> Iterator[None]:
        """Lets a signal raise `KeyboardInterrupt` in this block, even one that came earlier."""
        self._allowed = True
        try:
            if self.signal:
                raise KeyboardInterrupt
            yield
        finally:
            self._allowed = False

    def _receive(self, number: int, _frame: object) -> None:
        if not self.signal:
            self.signal = signal.Signals(number).name
        if self._allowed:
            self._allowed = False
            raise KeyboardInterrupt
