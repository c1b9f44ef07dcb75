"""Marks the edge of a phase inside a library's own loop."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any


@contextmanager
def at_first_call(
    owner: Any,
    method: str,
    before: Callable[[], None] = lambda: None,
    after: Callable[[], None] = lambda: None,
) -> Iterator[None]:
    original, shadowed, called = getattr(owner, method), method in vars(owner), False

    # transformers chooses the arguments by the signature.
    @wraps(original)
    def marked(*args: Any, **kwargs: Any) -> Any:
        nonlocal called
        if called:
            return original(*args, **kwargs)
        called = True
        before()
        output = original(*args, **kwargs)
        after()
        return output

    vars(owner)[method] = marked
    try:
        yield
    finally:
        if shadowed:
            vars(owner)[method] = original
        else:
            del vars(owner)[method]
