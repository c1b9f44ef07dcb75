"""`new METHOD/NAME [KEY=VALUE...]` writes an experiment folder, and keeps it if it is valid."""

import json
import os
import re
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from adapterbench.commands import options
from adapterbench.commands.check.checker import Checker
from adapterbench.commands.new.origin import Origin
from adapterbench.errors import InputError, program, raise_all, show, suggest
from adapterbench.experiment import suite
from adapterbench.experiment.loading import inspect_folder
from adapterbench.experiment.methods import LORA_VARIANTS, known_methods, quirks_of
from adapterbench.files import label, write_atomically
from adapterbench.jsonfile import encode
from adapterbench.settings.config import BenchmarkConfig
from adapterbench.settings.layers import Layer, merge, merge_layers, parse_assignments
from adapterbench.views.progress import ProgressView
from adapterbench.views.text import console, say

SCHEMA = "schemas/benchmark_params.schema.json"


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
    """Write a minimal experiment folder, checked against its base. It never overwrites one.

    METHOD is a method of PEFT, or dora, rslora, pissa, olora or qlora. For another name, add
    peft_type=... A key that is a setting goes to benchmark_params.json, and any other to
    adapter_config.json. With --from, trained weights stay behind if you change the adapter.

    --json prints folder, files and warnings.
    """

    with ProgressView(console(stderr=True), "new", plain=verbose) as progress:
        checker = Checker(trust_remote_code=trust_remote_code, verbose=verbose, progress=progress)
        origin = None if source is None else Origin.at(source, trust_remote_code)
        created = create(name, parse_assignments(fields or [], "new"), checker, origin)
    folder = label(created.folder)
    files = [label(file) for file in created.files]
    if as_json:
        sys.stdout.write(encode({"folder": folder, "files": files, "warnings": created.warnings}))
        return
    lines = [f"Wrote {file}" for file in files] + [f"Warning: {w}" for w in created.warnings]
    lines.append(f"To measure it: {program()} {folder}")
    say("\n".join(lines))


@dataclass(frozen=True)
class Created:
    folder: Path
    files: list[Path]
    warnings: list[str]


def create(
    name: str, assignments: Sequence[Layer], checker: Checker, origin: Origin | None = None
) -> Created:
    """Writes the experiment folder `name`, and removes it again if it is not valid.

    An assignment goes to the settings if there is a setting of its name, and else to the adapter.
    """
    root = suite.current_suite()
    folder = _folder(root, name)
    method = folder.relative_to(root).parts[1]
    notes = []
    inherited = origin.adapter() if origin else {}
    fields, settings = _split(method, assignments)
    if inherited:
        adapter = _changed_config(inherited, method, fields)
    elif origin or settings.get("adapter_id"):
        # The origin has no config, or `adapter_id` brings one, so none is written unless asked for.
        adapter = _new_config(method, fields) if fields else {}
    else:
        adapter = _new_config(method, fields)
    # Trained weights fit only the config that they were trained with.
    with_weights = adapter == inherited
    if origin:
        settings = merge_layers(
            [Layer("", origin.settings(folder, with_weights)), Layer("", settings)]
        )
        if origin.has_weights and not with_weights:
            notes.append(
                "The trained weights were left behind, since the adapter's config changed."
            )
    contents = {suite.ADAPTER_FILE: adapter} if adapter else {}
    if settings:
        schema = Path(os.path.relpath(root / SCHEMA, folder)).as_posix()
        if (root / SCHEMA).exists():
            settings = {"$schema": schema} | settings
        contents[suite.PARAMS_FILE] = settings
    new_parents = [parent for parent in folder.parents if not parent.exists()]
    try:
        folder.mkdir(parents=True)
    except FileExistsError:
        raise InputError(f"{label(folder)} exists already. Choose another name.") from None
    except OSError as error:
        raise InputError(f"{label(folder)}: cannot be made: {error.strerror}.") from None
    try:
        if origin:
            origin.copy_files(folder, with_weights)
        for file, content in contents.items():
            write_atomically(folder / file, json.dumps(content, indent=2) + "\n")
        typed = [
            key for key, value in adapter.items() if key not in inherited or inherited[key] != value
        ]
        notes += _verify(folder, checker, typed)
        return Created(folder, sorted(file for file in folder.rglob("*") if file.is_file()), notes)
    except BaseException as error:
        shutil.rmtree(folder)
        with suppress(OSError):
            for parent in new_parents:
                parent.rmdir()
        if isinstance(error, InputError):
            raise InputError(f"{error}\nNothing was written. Give fields as KEY=VALUE.") from error
        raise


def _folder(root: Path, name: str) -> Path:
    """Returns the folder for METHOD/NAME, after checking that an experiment may lie there."""
    parts = name.replace("\\", "/").removeprefix("./").strip("/").split("/")
    if parts[0] == suite.EXPERIMENTS:
        parts = parts[1:]
    plain = all(
        re.fullmatch(r"\w([\w.-]*\w)?", part) and part != suite.EXPERIMENTS for part in parts
    )
    if len(parts) < 2 or not plain or os.path.isabs(name):
        raise InputError(
            f"{show(name)}: expected METHOD/NAME in letters, digits, dots and dashes, such as "
            "lora/llama-r16."
        )
    folder = root.joinpath(suite.EXPERIMENTS, *parts)
    for parent in folder.parents[: len(parts) - 1]:
        if (parent / suite.ADAPTER_FILE).exists() or (parent / suite.PARAMS_FILE).exists():
            raise InputError(f"{label(parent)} is an experiment, so none can lie inside it.")
    return folder


def _split(method: str, assignments: Sequence[Layer]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Splits the assignments into the adapter's fields and the settings."""
    given = dict(LORA_VARIANTS.get(_peft_spelling(method), {}))
    for layer in assignments:
        given = merge(given, layer.values)
    settings = {key: given.pop(key) for key in list(given) if key in BenchmarkConfig.model_fields}
    if isinstance(given.get("adapter"), dict):
        given |= given.pop("adapter")
    return given, settings


def _peft_spelling(method: str) -> str:
    return method.upper().replace("-", "_")


def _peft_type(method: str) -> str:
    return "LORA" if _peft_spelling(method) in LORA_VARIANTS else _peft_spelling(method)


def _changed_config(
    inherited: dict[str, Any], method: str, fields: dict[str, Any]
) -> dict[str, Any]:
    """Returns the origin's config with the fields set. Refuses an origin of another method."""
    kind = _peft_spelling(inherited["peft_type"])
    if _peft_type(method) in known_methods() - {kind}:
        raise InputError(
            f"--from: that is a {kind} adapter, not {method}. Use {kind.lower()}/NAME."
        )
    return inherited | fields


def _new_config(method: str, given: dict[str, Any]) -> dict[str, Any]:
    """Returns a minimal config of a method, with the given fields set."""
    kind = _peft_type(method)
    if "peft_type" not in given and kind not in known_methods():
        names = [name.lower() for name in (*known_methods(), *LORA_VARIANTS)]
        hint = suggest(method, names, "Name one, or add peft_type=LORA.")
        raise InputError(f"{show(method)} is no PEFT method. {hint}")
    kind = str(given.pop("peft_type", kind)).upper()
    return {"peft_type": kind, **quirks_of(kind).required, **quirks_of(kind).start, **given}


def _verify(folder: Path, checker: Checker, fields: Sequence[str]) -> list[str]:
    """Checks the new folder against its base. Raises its errors, and returns its warnings."""
    raise_all(suite.name_clashes([folder]))
    experiment, problems = inspect_folder(folder, (), checker.trust_remote_code, fetch=False)
    raise_all(map(InputError, problems))
    assert experiment
    if spec := experiment.adapter:
        # The user typed these fields just now, so an unknown one is a mistake. Errors about
        # them start with "new: adapter.", which is removed below.
        typed = dict.fromkeys(fields, "new")
        experiment = replace(experiment, adapter=replace(spec, overridden=typed))
    [validation] = checker.validate([experiment])
    if not validation.base_loaded:
        return [f"It was not checked against its base. {error}" for error in validation.errors]
    raise_all(InputError(error.removeprefix("new: adapter.")) for error in validation.errors)
    return validation.warnings
