"""Options that `compare` shares with `diff`. They import little, so that `--help` is quick."""

from typing import Annotated

import typer

MinExactMatch = Annotated[
    float | None, typer.Option(metavar="SHARE", help="Exit 1 below this exact match, from 0 to 1.")
]
MaxForgetting = Annotated[
    float | None,
    typer.Option(metavar="NATS", help="Exit 1 if the loss on general text rose by more."),
]
