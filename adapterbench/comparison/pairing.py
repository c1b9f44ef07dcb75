"""Which result of each side stands for an experiment in a diff."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from adapterbench.comparison.result_sets import Entry, ResultSet, newest
from adapterbench.comparison.staleness import Folders
from adapterbench.errors import InputError
from adapterbench.experiment.paths import TRACKED


class Pair(NamedTuple):
    name: str
    old: Entry | None
    new: Entry | None
    stale: bool = False
    """There are new results, but none of the folder as it now is."""


def pairs(
    old: ResultSet, new: ResultSet, folders: Folders | None, only_newer: bool
) -> Iterator[Pair]:
    """With `folders`, a new result counts only if it matches its folder.

    With `only_newer`, a result that the old side has since replaced counts as unchanged.
    """
    before, after = _by_name(old), _by_name(new)
    if not before and not after:
        problem = f"Neither {old.title} nor {new.title} holds a finished result."
        raise InputError("\n".join([*old.damaged.values(), *new.damaged.values(), problem]))
    if old.is_one_file and new.is_one_file:
        [first], [second] = before.values(), after.values()
        yield Pair(" to ".join(before | after), first, second)
        return
    # One file against many asks about that experiment alone.
    asked = before if old.is_one_file else after if new.is_one_file else before | after
    for name in sorted(asked):
        one, other = before.get(name), after.get(name)
        one_is_current, stale = True, False
        if folders and other and folders.matches(other.result) is not None:
            current = (e for e in new.entries if e.name == name and folders.matches(e.result))
            other = next(iter(newest(current, lambda entry: entry.name)), None)
            one_is_current, stale = bool(one and folders.matches(one.result)), other is None
        if only_newer and one and (stale or (other and other.started < one.started)):
            if one_is_current:
                other, stale = one, False
            elif other and Path(other.place).parent.name == TRACKED:
                # This branch has only fallen behind main, and has changed nothing.
                one = other
        yield Pair(name, one, other, stale)


def _by_name(result_set: ResultSet) -> dict[str, Entry]:
    runs = [entry for entry in result_set.entries if not entry.is_study]
    if result_set.is_one_file and result_set.entries and not runs:
        command = result_set.entries[0].result.run_info.command
        raise InputError(
            f"{result_set.title}: is from {command}, and diff compares runs. Use report."
        )
    found = {entry.name: entry for entry in newest(runs, lambda entry: entry.name)}
    if result_set.is_one_file and not found:
        raise InputError(
            "\n".join(result_set.damaged.values()) or f"{result_set.title}: the run did not finish."
        )
    return found
