"""`run.py new METHOD/NAME [KEY=VALUE...]`"""

import sys
from typing import Annotated

import typer

from adapterbench.cli import options


def command(
    name: Annotated[str, typer.Argument(metavar="METHOD/NAME", help="Such as lora/llama-r16.")],
    fields: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[KEY=VALUE...]", help="Adapter fields and settings: r=16 batch_size=4."
        ),
    ] = None,
    source: Annotated[
        str | None,
        typer.Option(
            "--from", metavar="PATH", help="Start from a checkpoint or another experiment."
        ),
    ] = None,
    as_json: options.AsJson = False,
    verbose: options.Verbose = False,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Write a minimal experiment folder, checked against its base. It never overwrites one."""
    from adapterbench.check import Checker
    from adapterbench.check.origin import Origin
    from adapterbench.check.scaffold import create
    from adapterbench.experiment.jsonfile import label
    from adapterbench.experiment.layers import parse_assignments
    from adapterbench.schema.encode import encode
    from adapterbench.views.progress import saying
    from adapterbench.views.text import console, say

    with saying(console(stderr=True), "checking", plain=verbose) as progress:
        checker = Checker(trust_remote_code=trust_remote_code, verbose=verbose, progress=progress)
        origin = None if source is None else Origin.at(source, trust_remote_code)
        created = create(name, parse_assignments(fields or [], "new"), checker, origin)
    folder = label(created.folder)
    files = [label(file) for file in created.files]
    if as_json:
        sys.stdout.write(encode({"folder": folder, "files": files, "warnings": created.warnings}))
        return
    lines = [f"Wrote {file}" for file in files] + [f"Warning: {w}" for w in created.warnings]
    lines.append(f"To measure it: {options.program()} {folder}")
    say("\n".join(lines))
