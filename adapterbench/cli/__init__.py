"""The command line: one file per command. It parses and prints, and decides nothing."""

import json
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any, NoReturn, TextIO, cast

import typer

from adapterbench.cli import check, diff, new, options, report, run
from adapterbench.errors import InputError
from adapterbench.studies import STUDIES, study_named

COMMANDS: dict[str, Callable[..., None]] = {
    "new": new.command,
    "check": check.command,
    "diff": diff.command,
    "report": report.command,
}
_TAKE_A_VALUE = {
    *("--set", "--sweep", "--changed", "--cluster"),
    *("--threshold", "--output", "-o", "--adapters", "--from", "--processes", "--memory"),
    *("--old", "--new", "--repo", "--good", "--bad", "--by"),
    *("--endpoint", "--base-name", "--adapter-name", "--llama-server"),
}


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


def main(arguments: list[str] | None = None) -> NoReturn:
    with redirect_stdout(cast(TextIO, _Output(sys.stdout))):
        _main(arguments)


def _main(arguments: list[str] | None) -> NoReturn:
    words = list(sys.argv[1:] if arguments is None else arguments)
    program = options.program()
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="backslashreplace")
    app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
    settings = {"help_option_names": ["-h", "--help"]}
    if name := _take_command(words):
        app.command(context_settings=settings)(_command(name))
        program += f" {name}"
    else:
        app.command(context_settings=settings, no_args_is_help=True, help=_overview())(run.command)
    try:
        app(args=words, prog_name=program)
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


def _command(name: str) -> Callable[..., None]:
    if study := study_named(name):
        from adapterbench.cli.studies import command_for

        return command_for(study)
    return COMMANDS[name]


def _overview() -> str:
    lines = [f"{f'{name} {usage}':<22} {summary}" for name, (usage, summary) in STUDIES.items()]
    return str(run.command.__doc__).replace("{studies}", "\n      ".join(lines))


def _take_command(words: list[str]) -> str | None:
    """Running experiments needs no command, so the first plain word may be one or a path."""
    for position, word in enumerate(words):
        if not word.startswith("-") and not (position and words[position - 1] in _TAKE_A_VALUE):
            return words.pop(position) if word in {*COMMANDS, *STUDIES} else None
    return None
