"""The entry point of the command line. It finds the command, and turns errors into a status."""

import inspect
import json
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from itertools import pairwise
from typing import Any, NoReturn, TextIO, cast

import typer
from typer.core import TyperCommand

from adapterbench.commands import COMMANDS, DOORS, command_named, options, run
from adapterbench.errors import InputError, program


class _Output:
    """Standard output that a reader such as `head` may close, without changing the exit status."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
        return len(text)


class _Command(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """Names the arguments, for `--help` and the reference. typer would add its own brackets."""
        arguments = [each for each in self.params if each.param_type_name == "argument"]
        return [*(str(each.metavar) for each in arguments), "[OPTIONS]"]


def main(arguments: list[str] | None = None) -> NoReturn:
    with redirect_stdout(cast(TextIO, _Output(sys.stdout))):
        _main(arguments)


def _main(arguments: list[str] | None) -> NoReturn:
    words = list(sys.argv[1:] if arguments is None else arguments)
    given = list(words)
    typed = program()
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="backslashreplace")
    if name := _take_command(words):
        app = parser_of(command_named(name))
        typed = f"{typed} {name}"
    else:
        app = parser_of(run.command, no_args_is_help=True, help=_overview())
    try:
        app(args=words, prog_name=typed, obj=given)
    except InputError as error:
        from adapterbench.views.text import printable

        if {"-v", "--verbose"} & set(words):
            traceback.print_exc()
        print(printable(f"Error: {error}"), file=sys.stderr)
        if "--json" in words:
            print(json.dumps({"error": str(error)}))
        sys.exit(options.BAD_INPUT)
    except KeyboardInterrupt:
        sys.exit(options.INTERRUPTED)
    sys.exit(0)


def parser_of(function: Callable[..., None], **settings: Any) -> Any:
    """Returns a parser that reads the function's arguments from the command line and calls it."""
    app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
    help_flags = {"help_option_names": ["-h", "--help"]}
    app.command(cls=_Command, context_settings=help_flags, **settings)(function)
    return typer.main.get_command(app)


def _overview() -> str:
    """Returns the main help text, with a line for each command."""
    groups = []
    for door, names in DOORS.items():
        # The backspace keeps the lines of a paragraph from being filled again.
        lines = ["\b", f"{door}:"]
        for name in names:
            usage, summary = COMMANDS[name]
            call = f"{name} {usage}"
            lines.append(f"  {call:<21} {summary}")
        groups.append("\n".join(lines))
    return inspect.cleandoc(run.command.__doc__ or "").replace("{commands}", "\n\n".join(groups))


def _take_command(words: list[str]) -> str | None:
    """Removes the command's name from `words` and returns it, or returns None if there is none.

    Running experiments needs no command, so the first positional word may be a command or a path.
    """
    for position, word in enumerate(words):
        if word in COMMANDS:
            parsers = [parser_of(command_named(word)), parser_of(run.command)]
            options_with_value = {
                option
                for parser in parsers
                for parameter in parser.params
                for option in parameter.opts
                if _takes_a_value(parameter)
            }
            positional = [
                current
                for previous, current in pairwise(["", *words[: position + 1]])
                if not current.startswith("-") and previous not in options_with_value
            ]
            if positional == [word]:
                return words.pop(position)
    return None


def _takes_a_value(parameter: Any) -> bool:
    return parameter.param_type_name == "option" and not parameter.is_flag
