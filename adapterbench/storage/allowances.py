"""Keeps an allowance for each kind of machine: the scatter between runs that `calibrate` found."""

import json
from pathlib import Path

from adapterbench.errors import InputError
from adapterbench.files import cache_folder, safe_name, write_atomically
from adapterbench.schema.sections import BetweenRuns, Hardware
from adapterbench.stats.estimate import ASSUMED, Allowance

_MACHINE_FIELDS = {"device", "accelerator_type", "cpu_model", "cpu_count", "num_threads"}


def allowance_file(hardware: Hardware) -> Path:
    machine = "-".join(map(str, hardware.model_dump(include=_MACHINE_FIELDS).values()))
    return cache_folder() / "between-runs" / f"{safe_name(machine)}.json"


def save_allowance(hardware: Hardware, allowance: Allowance) -> None:
    write_atomically(allowance_file(hardware), json.dumps(allowance._asdict()) + "\n")


def load_allowance(hardware: Hardware) -> Allowance:
    file = allowance_file(hardware)
    if not file.exists():
        return ASSUMED
    try:
        stored = BetweenRuns.model_validate_json(file.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{file}: cannot be read. Remove it, or calibrate again.") from error
    return Allowance(stored.points, stored.share, stored.processes)
