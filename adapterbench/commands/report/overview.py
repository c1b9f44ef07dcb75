"""The words of a report: what it found, and what each result's own panel says."""

import json
import shlex
from collections.abc import Iterable, Iterator
from statistics import median

from adapterbench.commands.report.leaderboards import Group, Leaderboards
from adapterbench.errors import program
from adapterbench.experiment.adapter import NOT_OF_THE_ADAPTER
from adapterbench.experiment.experiment import LIMITS
from adapterbench.experiment.sweep import plain
from adapterbench.stats.change import Change
from adapterbench.storage.comparability import settings_of
from adapterbench.storage.result_sets import Entry
from adapterbench.views.findings import about_arm
from adapterbench.views.text import change_text, counted, percent

MEANS = (
    "An overall overhead is the mean of the categories' overheads. An overall time is the mean of "
    "their times, in which long prompts weigh more. So two such times need not differ by the "
    "overhead beside them."
)
TERMS = {
    "Overhead": "Extra time over the base model. The range beside it is its 95% interval. Where "
    "two ranges overlap, their order may be chance.",
    "Means": MEANS,
    "Lockstep": "The models take turns at every token, so the machine's noise hits them alike.",
    "Unmerged, merged": "With the adapter beside the base's weights, or folded into them.",
    "as the base": "The merged model was counted to run the base's very operators, and a timed "
    "check found no clear difference. Its panel has the figure of that check.",
    "Same work as": "These run the same operators on the same shapes, and their times do not "
    "clearly differ. So they show one figure, the mean of theirs.",
    "Prefill, decode": "Reading the prompt up to the first token, and making each later token.",
    "same, unsure": "The interval lies within 1 point of zero. Or it holds zero, and is wider.",
    "Over base": "Peak memory, less that of the base in the same run. It is none seen where the "
    "difference is smaller than RAM can be measured to, which a result's panel states.",
    "-": "Not measured. Some methods cannot be merged, and an untrained adapter has no quality.",
}


def finding(group: Group) -> str:
    """Returns a leaderboard's summary: its least, greatest and median overhead."""
    costs = [group.leading(entry).overhead for entry in group.entries]
    first, last = group.entries[0].name, group.entries[-1].name
    least, most = costs[0], costs[-1]
    if len(costs) == 1:
        return f"{first} has an overhead of {change_text(least)}."
    close = too_close_to_rank(least, costs[1:])
    cheapest = f"{first} has the least overhead, {change_text(least)}"
    if close:
        cheapest = (
            f"{first} and {counted(len(close), 'other')} have the least overhead, "
            f"{percent(least.value)} to {percent(close[-1].value)}, and are too close to rank"
        )
    text = f"Of {len(costs)} experiments, {cheapest}."
    if most not in close:
        text += f" {last} has the most, {change_text(most)}."
    if len(costs) > 2:
        text += f" The median is {percent(median(value for value, _ in costs))}."
    merged = [by_arm["merged"] for by_arm in group.shown.values() if "merged" in by_arm]
    if merged:
        free = sum(each.is_as_the_base for each in merged)
        text += f" Merging removes the cost for {free} of the {len(merged)} that can be merged."
    return text


def too_close_to_rank(least: Change, others: Iterable[Change]) -> list[Change]:
    """Returns the overheads whose intervals reach down to that of the least."""
    reach = least.interval[1] if least.interval else least.value
    return [other for other in others if other.interval and other.interval[0] <= reach]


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
    words = run.command_line or _words_from_the_settings(entry)
    if not words:
        return None
    # A quoted "~" would not be the home folder.
    quoted = (
        f"~/{shlex.quote(word[2:])}" if word.startswith("~/") else shlex.quote(word)
        for word in words
    )
    return " ".join([program(), *quoted])


def _words_from_the_settings(entry: Entry) -> list[str]:
    """Works out the arguments for a result that a suite or a script made."""
    run = entry.result.run_info
    settings = settings_of(entry.result)
    if run.command not in ("run", "explain", "serving", "training", "fit", "ship"):
        return []
    # The oldest results do not name their folder.
    folder = run.folder or f"experiments/{(run.unswept_name or entry.name).replace('--', '/')}"
    given = {key: settings[key] for key in run.overridden_settings or () if key in settings}
    for key in LIMITS:
        if given.get(key):
            given[key] = type(given[key])(given[key] / run.longer)
    fields = run.peft_config or {}
    given |= {f"adapter.{key}": fields.get(key) for key in run.overridden_adapter_fields}
    if run.sweep:
        given |= run.sweep.point
    options = [word for key, value in given.items() for word in ("--set", f"{key}={plain(value)}")]
    if run.longer > 1:
        options += ["--longer", str(run.longer)]
    study = [run.command] if entry.is_study else []
    return [*study, folder.removeprefix("./"), *options]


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
