"""Which result of each side stands for an experiment in a diff."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from adapterbench.errors import InputError
from adapterbench.experiment.paths import TRACKED
from adapterbench.storage.result_sets import Entry, ResultSet, newest
from adapterbench.storage.staleness import Folders


class Pair(NamedTuple):
    name: str
    old: Entry | None
    new: Entry | None
    stale: bool = False
    """Whether there are new results, but none that matches the folder as it is now."""


def pairs(
    old: ResultSet, new: ResultSet, folders: Folders | None, only_newer: bool
) -> Iterator[Pair]:
    """Yields the old and the new result of each experiment.

    With `folders`, a new result counts only if it matches its folder. With `only_newer`, a result
    that the old side has since replaced counts as unchanged.
    """
    before, after = _by_name(old), _by_name(new)
    if not before and not after:
        problem = f"Neither {old.title} nor {new.title} holds a finished result."
        raise InputError("\n".join([*old.damaged.values(), *new.damaged.values(), problem]))
    if old.is_one_file and new.is_one_file:
        [first] = before.values()
        [second] = after.values()
        yield Pair(" to ".join(before | after), first, second)
        return
    # One file against many asks about that experiment alone.
    if old.is_one_file:
        asked = before
    elif new.is_one_file:
        asked = after
    else:
        asked = before | after
    for name in sorted(asked):
        old_entry = before.get(name)
        new_entry = after.get(name)
        old_is_current = True
        stale = False
        if folders and new_entry and folders.matches(new_entry.result) is not None:
            current = (e for e in new.entries if e.name == name and folders.matches(e.result))
            new_entry = next(iter(newest(current, lambda entry: entry.name)), None)
            old_is_current = bool(old_entry and folders.matches(old_entry.result))
            stale = new_entry is None
        if (
            only_newer
            and old_entry
            and (stale or (new_entry and new_entry.started < old_entry.started))
        ):
            if old_is_current:
                new_entry = old_entry
                stale = False
            elif new_entry and Path(new_entry.place).parent.name == TRACKED:
                # This branch has only fallen behind main, and has changed nothing.
                old_entry = new_entry
        yield Pair(name=name, old=old_entry, new=new_entry, stale=stale)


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
