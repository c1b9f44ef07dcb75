"""The words of a report: what it found, and what each result's own panel says."""

import json
import shlex
from collections.abc import Iterator
from statistics import median

from adapterbench.analysis.headline import leading_overhead
from adapterbench.commands.report.leaderboards import Group, Leaderboards
from adapterbench.experiment.adapter import NOT_OF_THE_ADAPTER
from adapterbench.experiment.sweep import plain
from adapterbench.storage.comparability import settings_of
from adapterbench.storage.result_sets import Entry
from adapterbench.views.findings import about_arm
from adapterbench.views.text import change_text, counted, percent

TERMS = {
    "Overhead": "Extra time over the base model. The range beside it is its 95% interval. Where "
    "two ranges overlap, their order may be chance.",
    "Lockstep": "The models take turns at every token, so the machine's noise hits them alike.",
    "Unmerged, merged": "With the adapter beside the base's weights, or folded into them.",
    "Prefill, decode": "Reading the prompt up to the first token, and making each later token.",
    "same, unsure": "The interval lies within 1 point of zero. Or it holds zero, and is wider.",
    "Over base": "Peak memory, less that of the base in the same run. It is none seen where the "
    "difference is smaller than RAM can be measured to, which a result's panel states.",
    "-": "Not measured. Some methods cannot be merged, and an untrained adapter has no quality.",
}


def finding(group: Group) -> str:
    """Returns a leaderboard's summary: its least, greatest and median overhead."""
    costs = [leading_overhead(entry.result) for entry in group.entries]
    first, last = group.entries[0].name, group.entries[-1].name
    least, most = costs[0], costs[-1]
    if len(costs) == 1:
        return f"{first} has an overhead of {change_text(least)}."
    least_value, least_bounds = least
    reach = least_bounds[1] if least_bounds else least_value
    # An experiment is too close to rank if its interval reaches down to that of the cheapest.
    close = [(value, bounds) for value, bounds in costs[1:] if bounds and bounds[0] <= reach]
    cheapest = f"{first} has the least overhead, {change_text(least)}"
    if close:
        cheapest = (
            f"{first} and {counted(len(close), 'other')} have the least overhead, "
            f"{percent(least_value)} to {percent(close[-1][0])}, and are too close to rank"
        )
    text = f"Of {len(costs)} experiments, {cheapest}."
    if most not in close:
        text += f" {last} has the most, {change_text(most)}."
    if len(costs) > 2:
        text += f" The median is {percent(median(value for value, _ in costs))}."
    arms = (arm for entry in group.entries for arm in entry.result.generation_info.arms.values())
    merged = [arm.overhead_pct for arm in arms if arm.variant_of and arm.overhead_pct is not None]
    if merged:
        text += f" {len(merged)} can be merged, and then the median is {percent(median(merged))}."
    return text


def untrained(group: Group) -> str | None:
    """Returns a note on how many of the group's adapters are untrained, if any are."""
    count = sum(entry.result.meta_info.adapter_weights == "fresh" for entry in group.entries)
    subject = f"{counted(count, 'adapter')} here {'is' if count == 1 else 'are'} untrained"
    return f"{subject}. Time and memory hold, but no quality is shown." if count else None


def sentences(entry: Entry) -> Iterator[str]:
    """Yields a paragraph about each arm of a plain run, and none for a study."""
    if entry.is_study:
        return
    for name in entry.result.generation_info.arms:
        if text := " ".join(about_arm(name, entry.result)):
            yield text


def command(entry: Entry) -> str | None:
    """Returns a shell command that measures the result again, if one can be given."""
    run = entry.result.run_info
    settings = settings_of(entry.result)
    if run.command not in ("run", "explain", "serving", "training", "fit"):
        return None
    # The oldest results do not name their folder.
    folder = run.folder or f"experiments/{(run.unswept_name or entry.name).replace('--', '/')}"
    given = {key: settings[key] for key in run.overridden_settings or () if key in settings}
    fields = run.peft_config or {}
    given |= {f"adapter.{key}": fields.get(key) for key in run.overridden_adapter_fields}
    if run.sweep:
        given |= run.sweep.point
    options = [word for key, value in given.items() for word in ("--set", f"{key}={plain(value)}")]
    study = [run.command] if entry.is_study else []
    return shlex.join(["python", "run.py", *study, folder.removeprefix("./"), *options])


def config(entry: Entry) -> str | None:
    """Returns the adapter's config as text, without the fields that are not set."""
    fields = (entry.result.run_info.peft_config or {}).items()
    shown = {k: v for k, v in fields if v not in (None, {}, []) and k not in NOT_OF_THE_ADAPTER}
    return "\n".join(f"{key}: {json.dumps(value)}" for key, value in shown.items()) or None


def studies_of(entry: Entry, leaderboards: Leaderboards) -> list[tuple[int, Entry]]:
    """Returns the other studies of the same experiment, each with the number of its section."""
    name = entry.result.run_info.experiment_name
    return [
        (number, study)
        for number, study in enumerate(leaderboards.studies, 1)
        if study.result.run_info.experiment_name == name and study is not entry
    ]
