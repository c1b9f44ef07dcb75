"""The options that several commands share, and the exit statuses."""

from typing import Annotated

import typer

from adapterbench.errors import InputError

SUCCESS = 0
FAILED = 1
BAD_INPUT = 2
INTERRUPTED = 130

MOST_LONGER = 100
"""The highest number that `--longer` takes."""

Assignments = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Change a setting, or adapter.KEY of the adapter. A value is JSON or text.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document on stdout.")]
AsMarkdown = Annotated[bool, typer.Option("--markdown", help="Print Markdown, for a pull request.")]
Verbose = Annotated[
    bool, typer.Option("--verbose", "-v", help="Show all figures, library logs and tracebacks.")
]
TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="Let the base model run code of its own.")
]
Changed = Annotated[
    str | None,
    typer.Option("--changed", metavar="REF", help="Only the folders that differ from a git ref."),
]

MinExactMatch = Annotated[
    float | None, typer.Option(metavar="SHARE", help="Exit 1 below this exact match, from 0 to 1.")
]
MinScore = Annotated[
    float | None, typer.Option(metavar="SHARE", help="Exit 1 below this score, from 0 to 1.")
]
ScorerFlag = Annotated[
    str | None,
    typer.Option(
        "--scorer",
        metavar="FILE.py:FUNCTION",
        help="Score each output by your own function of (output, row), from 0 to 1.",
    ),
]
SaveOutputsFlag = Annotated[
    str | None,
    typer.Option(
        "--save-outputs", metavar="FILE.jsonl", help="Write every row's outputs and marks."
    ),
]
KeepText = Annotated[
    bool,
    typer.Option("--keep-text", help="Keep the text of a data file that git does not track."),
]
MaxForgetting = Annotated[
    float | None,
    typer.Option(metavar="NATS", help="Exit 1 if the loss on general text rose by more."),
]

LlamaServerFlag = Annotated[
    str | None,
    typer.Option("--llama-server", metavar="PROGRAM", help="The llama-server to start."),
]
VllmFlag = Annotated[
    str | None, typer.Option("--vllm", metavar="PROGRAM", help="The vllm to start.")
]
VllmArgs = Annotated[
    str | None,
    typer.Option("--vllm-args", metavar="TEXT", help="Your own flags for `vllm serve`, in quotes."),
]
ApiKeyEnv = Annotated[
    str | None,
    typer.Option("--api-key-env", metavar="NAME", help="The variable that holds the server's key."),
]


def require_one_format(as_json: bool, as_markdown: bool) -> None:
    if as_json and as_markdown:
        raise InputError("--json and --markdown are both set. Keep one.")
