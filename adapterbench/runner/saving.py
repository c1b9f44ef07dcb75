"""Saves a result in its folder or, failing that, elsewhere. An `Outcome` says how that went."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from adapterbench.errors import InputError
from adapterbench.experiment.experiment import Experiment
from adapterbench.experiment.paths import TRACKED, result_folder
from adapterbench.jsonfile import encode
from adapterbench.schema.result import Result
from adapterbench.storage.comparability import Conditions
from adapterbench.storage.privacy import for_saving
from adapterbench.storage.reading import read_result
from adapterbench.storage.routing import destination, file_stem, rescue, store
from adapterbench.storage.staleness import folder_change


@dataclass(frozen=True)
class Outcome:
    """A result, with where it was saved and how its run ended."""

    result: Result
    path: Path | None
    """Where the result was saved, or None if it was saved nowhere."""
    save_error: str | None = None
    """Why the result is not in the folder where it belongs."""
    bad_input: bool = False
    interrupted: bool = False
    cached: bool = False
    """Whether the result was there already, so that nothing ran."""
    replaced: str | None = None
    """If this result replaced one that measured other work, how that work differed."""


def save_result(result: Result, experiment: Experiment) -> Outcome:
    root = experiment.root
    text = encode(for_saving(result).to_dict())
    replaced = _other_work_replaced(result, experiment)
    try:
        return Outcome(result, store(result.run_info, text, root), replaced=replaced)
    except OSError as error:
        reason = f"{error.filename2 or error.filename or root}: {error.strerror}"
        path = rescue(file_stem(experiment.name, experiment.command), text, root)
        return Outcome(result, path, save_error=reason)


def _other_work_replaced(result: Result, experiment: Experiment) -> str | None:
    """Returns how the work differs from that of the tracked result to be replaced, if it does."""
    file = destination(result.run_info, experiment.root)
    if file.parent == result_folder(experiment.root, TRACKED):
        with suppress(InputError):
            old = read_result(file)
            unlike = Conditions.of(old).unlike(Conditions.of(result))
            change = folder_change(old, experiment, result.run_info.identity or {})
            if change:
                return change
            if unlike:
                return f"its {unlike[0].key} differed"
    return None
