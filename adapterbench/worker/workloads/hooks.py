"""Finds the edge of a phase inside a library's own loop."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any
from unittest.mock import patch


@contextmanager
def at_first_call(
    owner: Any,
    method: str,
    before: Callable[[], None] = lambda: None,
    after: Callable[[], None] = lambda: None,
) -> Iterator[None]:
    """Patches a method so that `before` and `after` run around its first call only."""
    original = getattr(owner, method)
    called = False

    # transformers chooses the arguments by the signature.
    @wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        nonlocal called
        if called:
            return original(*args, **kwargs)
        called = True
        before()
        output = original(*args, **kwargs)
        after()
        return output

    with patch.object(owner, method, hooked):
        yield
