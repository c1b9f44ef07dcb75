"""Writes docs/reference/ from the options' help, the docstrings and the fields' descriptions."""

import inspect
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel

import adapterbench
import utils
from adapterbench.cli import parser_of
from adapterbench.commands import DOORS, command_named, run
from adapterbench.result import BenchmarkResult
from adapterbench.schema.result import Result
from adapterbench.schema.sections import Section
from adapterbench.settings.config import BenchmarkConfig
from adapterbench.settings.forms import MEANINGS
from adapterbench.settings.layers import packaged_defaults
from schemas.descriptions import own_descriptions

FOLDER = Path(__file__).parents[1] / "docs" / "reference"
_NOTICE = "<!-- `make schemas` writes this page from the source. Change it there. -->"
_ALL_COMMANDS = """\
`python run.py` in a clone and `adapterbench` once it is installed are the same program. Progress
goes to stderr. `$ADAPTERBENCH_CACHE`, or else `~/.cache/adapterbench`, holds calibrations, GGUF
files, forms for a server, releases of PEFT and unfinished bisections.

With `--json`, a run, `explain`, `serving` and `training` print `results` and `refused`. Each
[result](results.md) has its `path` and whether it was `cached`. `compare`, `ship`, `verify`,
`versions`, `bisect` and `fit` print the keys of their own section of the result, with its `path`,
`status`, `error` and `warnings`. Bad input prints `{"error": "..."}`."""


def pages() -> dict[Path, str]:
    parts = {"commands": _commands, "settings": _settings, "python": _python, "results": _results}
    return {
        FOLDER / f"{name}.md": "\n\n".join([_NOTICE, *filter(None, write())]) + "\n"
        for name, write in parts.items()
    }


def _commands() -> Iterator[str]:
    yield from ("# Commands", _ALL_COMMANDS, "## A run")
    yield from _command("", run.command)
    for door, names in DOORS.items():
        yield f"## {door}"
        for name in names:
            yield f"### {name}"
            yield from _command(name, command_named(name))
    yield "## The forms of ship"
    yield _table(["Form", "Is"], ([f"`{name}`", text] for name, text in MEANINGS.items()))


def _command(name: str, function: Any) -> Iterator[str]:
    parser = parser_of(function)
    usage = ["adapterbench", name, *parser.collect_usage_pieces(None)]
    yield f"```\n{' '.join(filter(None, usage))}\n```"
    yield _docstring(function).replace("{commands}\n\n", "")
    rows = []
    for parameter in parser.params:
        words = [parameter.metavar]
        if parameter.param_type_name == "option":
            words.insert(0, ", ".join(parameter.opts))
        text = parameter.help
        if parameter.default and not isinstance(parameter.default, bool):
            text += f" Default: {parameter.default}."
        rows.append([f"`{' '.join(filter(None, words))}`", text])
    yield _table(["Argument", "Meaning"], rows)


def _settings() -> Iterator[str]:
    yield "# Settings"
    for model in _models_below(BenchmarkConfig):
        if model is not BenchmarkConfig:
            yield f"## {model.__name__}"
        yield _docstring(model)
        rows = []
        for key, text in own_descriptions(model).items():
            field = model.model_fields[key]
            default = packaged_defaults().values[key] if model is BenchmarkConfig else field.default
            is_needed = field.is_required() and model is not BenchmarkConfig
            shown = "" if is_needed else f"`{json.dumps(default)}`"
            rows.append([f"`{key}`", _type_name(field.annotation), shown, text])
        yield _table(["Setting", "Type", "Default", "Meaning"], rows)


def _python() -> Iterator[str]:
    yield "# Python"
    yield "These names keep working in later releases. Every other name in the package is internal."
    for name in ("run", "compare", "measure", "load", "InputError"):
        yield from _documented(f"adapterbench.{name}", getattr(adapterbench, name))
    yield from _documented("A result", BenchmarkResult)
    yield from ("# utils.py", _docstring(utils))
    for name in utils.__all__:
        yield from _documented(f"utils.{name}", getattr(utils, name))


def _documented(name: str, thing: Any) -> Iterator[str]:
    yield f"## {name}"
    if inspect.isfunction(thing):
        yield f"`{name}{_arguments_of(thing)}`"
    yield _docstring(thing)
    if inspect.isclass(thing) and issubclass(thing, BaseModel):
        methods = {
            key: member
            for key, member in inspect.getmembers(thing, inspect.isroutine)
            if not key.startswith(("_", "model_")) and not hasattr(Section, key)
        }
        shown = (key for key in methods if key not in ("of", "from_layers", "with_role"))
        yield "\n".join(f"- `{key}{_arguments_of(methods[key])}`" for key in shown)


def _arguments_of(function: Any) -> str:
    """Returns a signature without its types, and without `self`."""
    given = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in given if each.name != "self"]
    return str(inspect.Signature(bare)).replace(repr(print), "print")


def _results() -> Iterator[str]:
    yield "# The result format"
    for model in _models_below(Result):
        yield from (f"## {model.__name__}", _docstring(model))
        if parents := _parents(model):
            yield f"It has the keys of {' and '.join(map(_type_name, parents))}."
        rows = [
            [f"`{key}`", _type_name(model.model_fields[key].annotation), text]
            for key, text in own_descriptions(model).items()
        ]
        if rows:
            yield re.sub(r"\bNone\b", "`null`", _table(["Key", "Type", "Meaning"], rows))


def _models_below(top: type[BaseModel]) -> list[type[BaseModel]]:
    """Returns a model and all those that it holds or inherits keys from, each once."""
    found = [top]
    for model in found:
        held = (kind for field in model.model_fields.values() for kind in _kinds(field.annotation))
        for kind in (*_parents(model), *held):
            if inspect.isclass(kind) and issubclass(kind, BaseModel) and kind not in found:
                found.append(kind)
    return found


def _parents(model: type[BaseModel]) -> list[type[BaseModel]]:
    return [base for base in model.__bases__ if issubclass(base, BaseModel) and base.model_fields]


def _kinds(annotation: Any) -> Iterator[Any]:
    yield annotation
    for argument in get_args(annotation):
        yield from _kinds(argument)


def _type_name(annotation: Any) -> str:
    origin = get_origin(annotation)
    arguments = [each for each in get_args(annotation) if each is not NoneType]
    if origin is Annotated:
        return _type_name(arguments[0])
    if origin in (Union, UnionType):
        return " or ".join(map(_type_name, arguments))
    if origin is Literal:
        return ", ".join(f"`{value}`" for value in arguments)
    if origin is list:
        return f"list of {_type_name(arguments[0])}"
    if origin is dict:
        return f"object of {_type_name(arguments[1])}"
    if origin is tuple:
        return "pair"
    if annotation is Any:
        return "any"
    if issubclass(annotation, Enum):
        return ", ".join(f"`{member.value}`" for member in annotation)
    if issubclass(annotation, BaseModel):
        return f"[{annotation.__name__}](#{annotation.__name__.lower()})"
    return {str: "text", bool: "boolean", int: "integer", float: "number"}[annotation]


def _docstring(thing: Any) -> str:
    """Returns a thing's own docstring, with any example as a block of code."""
    text = inspect.cleandoc(thing.__doc__ or "")
    return re.sub(r"(?m)(^>>> .*\n?)+", lambda found: f"```python\n{found[0].strip()}\n```", text)


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
