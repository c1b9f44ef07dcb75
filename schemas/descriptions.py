"""Reads the docstring below each field of a class, which Python itself does not keep."""

import ast
import inspect
from functools import cache
from itertools import pairwise


@cache
def own_descriptions(model: type) -> dict[str, str]:
    """Returns the fields that a class itself declares, each with its docstring as one line."""
    [definition] = ast.parse(inspect.getsource(model)).body
    assert isinstance(definition, ast.ClassDef)
    found = {}
    for statement, following in pairwise([*definition.body, None]):
        if isinstance(statement, ast.AnnAssign) and isinstance(statement.target, ast.Name):
            text = ""
            if isinstance(following, ast.Expr):
                text = ast.literal_eval(following.value)
            found[statement.target.id] = " ".join(text.split())
    return found
