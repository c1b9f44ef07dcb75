"""Sorts results into what may stand side by side: leaderboards, sweeps and histories."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from adapterbench.analysis.headline import leading_arm, overheads
from adapterbench.commands.report.published import Joined, join
from adapterbench.commands.report.ranking import Ranking, Shown, ranking
from adapterbench.errors import InputError
from adapterbench.experiment.paths import INFERENCE_RESULTS, is_method_comparison
from adapterbench.experiment.suite import absolute, current_suite
from adapterbench.schema.result import BenchmarkStatus
from adapterbench.storage.comparability import NOT_THE_WORK, Conditions, settings_of
from adapterbench.storage.privacy import for_a_report
from adapterbench.storage.result_sets import Entry, from_path, history, newest, results_in


@dataclass
class Group:
    """Results of one model doing the same work on the same hardware."""

    conditions: Conditions
    entries: list[Entry] = field(default_factory=list)

    @cached_property
    def shown(self) -> Ranking:
        return ranking(self.entries)

    def leading(self, entry: Entry) -> Shown:
        """Returns the figure by which an entry is ranked."""
        name, _ = leading_arm(entry.result)
        return self.shown[entry.name][name]


@dataclass(frozen=True)
class Curve:
    """The results of one sweep, with the settings that it varied as `keys`."""

    experiment: str
    keys: list[str]
    entries: list[Entry]


@dataclass(frozen=True)
class Leaderboards:
    """All that a report shows. Each of `groups` is one leaderboard."""

    groups: list[Group]
    """The largest group comes first, and in each group the cheapest adapter."""
    sweeps: list[Curve]
    histories: dict[str, list[Group]]
    """For each experiment that was measured more than once, its runs in comparable groups."""
    studies: list[Entry]
    unranked: list[Entry]
    """The results that have no interval."""
    failed: list[Entry]
    skipped: list[str]
    """The files that cannot be read, each with the reason."""
    published: list[Joined] = field(default_factory=list)
    """PEFT's results joined with the largest group, for a report inside its method_comparison."""

    @property
    def entries(self) -> list[Entry]:
        ranked = (entry for group in self.groups for entry in group.entries)
        swept = (entry for sweep in self.sweeps for entry in sweep.entries)
        return [*ranked, *swept, *self.studies, *self.unranked, *self.failed]


def gather(paths: Sequence[str], keep_text: bool = False) -> Leaderboards:
    result_sets = [from_path(path) for path in dict.fromkeys(paths)]
    entries = [entry for result_set in result_sets for entry in result_set.entries]
    if not keep_text:
        root = current_suite()
        entries = [replace(entry, result=for_a_report(entry.result, root)) for entry in entries]
    skipped = [message for result_set in result_sets for message in result_set.damaged.values()]
    done = [entry for entry in entries if entry.status is BenchmarkStatus.SUCCESS]
    studies: list[Entry] = []
    with_interval: list[Entry] = []
    unranked: list[Entry] = []
    for entry in done:
        if entry.is_study:
            studies.append(entry)
        elif any(interval for _, interval in overheads(entry.result).values()):
            with_interval.append(entry)
        else:
            unranked.append(entry)
    plain = [entry for entry in with_interval if not entry.result.run_info.sweep]
    groups = _by_conditions(plain)
    for group in groups:
        group.entries = newest(group.entries, _name)
        costs = {entry.name: group.leading(entry).overhead.value for entry in group.entries}
        group.entries.sort(key=lambda entry: (costs[entry.name], entry.name))
    groups.sort(key=lambda group: -len(group.entries))
    leaderboards = Leaderboards(
        published=_published(paths, groups, skipped),
        groups=groups,
        sweeps=_sweeps(entry for entry in with_interval if entry.result.run_info.sweep),
        histories=_histories([*(e for path in paths for e in history(path)), *plain], plain),
        studies=[e for alike in _by_conditions(studies) for e in newest(alike.entries, _name)],
        unranked=newest(unranked, _name),
        failed=[e for e in newest(entries, _name) if e.status is BenchmarkStatus.FAILED],
        skipped=skipped,
    )
    if not leaderboards.entries:
        places = ", ".join(result_set.title for result_set in result_sets)
        raise InputError("\n".join([*skipped, f"{places}: no finished result. Run an experiment."]))
    return leaderboards


def _published(paths: Sequence[str], groups: Sequence[Group], skipped: list[str]) -> list[Joined]:
    for folder in (results_in(absolute(path)) for path in paths):
        if groups and folder.name == INFERENCE_RESULTS and is_method_comparison(folder.parent):
            return join(folder.parent, groups[0].entries, skipped)
    return []


def point_of(entry: Entry) -> dict[str, Any]:
    """Returns the values that a sweep gave this result, by setting. It is empty without a sweep."""
    sweep = entry.result.run_info.sweep
    return sweep.point if sweep else {}


def _name(entry: Entry) -> str:
    return entry.name


def _by_conditions(entries: Iterable[Entry]) -> list[Group]:
    """Sorts entries into groups of results that are comparable."""
    buckets: dict[str, list[Group]] = {}
    for entry in entries:
        conditions = Conditions.of(entry.result)
        bucket = buckets.setdefault(conditions.key, [])
        group = next((group for group in bucket if not group.conditions.unlike(conditions)), None)
        if group is None:
            group = Group(conditions)
            bucket.append(group)
        group.entries.append(entry)
        # The run that timed the most prompts says most about who else belongs.
        if _prompt_coverage(conditions) > _prompt_coverage(group.conditions):
            group.conditions = conditions
    return [group for bucket in buckets.values() for group in bucket]


def _prompt_coverage(conditions: Conditions) -> int:
    """Counts the prompts that were timed, plus one for each category known to be complete."""
    return sum(
        len(texts) + 1 if complete else len(texts)
        for texts, complete in conditions.prompts.values()
    )


def _sweeps(entries: Iterable[Entry]) -> list[Curve]:
    curves: dict[str, Curve] = {}
    for entry in entries:
        run = entry.result.run_info
        assert run.sweep
        keys = sorted(run.sweep.point)
        varied = {*NOT_THE_WORK, *(key.partition(".")[0] for key in keys)}
        rest = {k: v for k, v in settings_of(entry.result).items() if k not in varied}
        machine = [run.hardware.cpu_model, run.hardware.cpu_count]
        if "device" not in keys:
            machine.append(run.hardware.accelerator_type)
        key = json.dumps([run.sweep.experiment, keys, rest, machine], sort_keys=True)
        curves.setdefault(key, Curve(run.sweep.experiment, keys, [])).entries.append(entry)
    return [
        Curve(curve.experiment, curve.keys, sorted(newest(curve.entries, _name), key=_sweep_order))
        for _, curve in sorted(curves.items())
    ]


def _sweep_order(entry: Entry) -> list[tuple[float, str]]:
    values = (value for _, value in sorted(point_of(entry).items()))
    return [(value, "") if isinstance(value, int | float) else (0, str(value)) for value in values]


def _histories(entries: Iterable[Entry], current: Sequence[Entry]) -> dict[str, list[Group]]:
    """Returns the runs of each current experiment that was measured more than once.

    A run that is stored several times is represented by its first commit.
    """
    runs: dict[str, dict[Any, Entry]] = {entry.name: {} for entry in current}
    for entry in entries:
        if entry.name in runs and entry.status is BenchmarkStatus.SUCCESS and entry.result.headline:
            run = entry.started, entry.result.run_info.fingerprint
            if entry.commit or run not in runs[entry.name]:
                runs[entry.name][run] = entry
    return {
        name: _by_conditions(sorted(by_run.values(), key=lambda entry: entry.started))
        for name, by_run in sorted(runs.items())
        if len(by_run) > 1
    }
