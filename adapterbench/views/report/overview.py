"""The words of a report: what it found, and what each result's own panel says."""

import json
import shlex
from collections.abc import Iterator
from statistics import median

from adapterbench.comparison.comparability import settings_of
from adapterbench.comparison.figures import leading_arm, overheads
from adapterbench.comparison.leaderboards import Group, Leaderboards
from adapterbench.comparison.result_sets import Entry
from adapterbench.experiment.adapter import NOT_OF_THE_ADAPTER
from adapterbench.experiment.sweep import plain
from adapterbench.views.findings import about_arm
from adapterbench.views.text import counted, percent, with_interval

TERMS = {
    "Overhead": "Extra time over the base model. The range beside it is its 95% interval. Where "
    "two ranges overlap, their order may be chance.",
    "Arm": "One of the models that a run compares: the base, the adapter, or the adapter merged.",
    "Lockstep": "The arms take turns at every token, so that the machine's noise hits them alike.",
    "Unmerged, merged": "With the adapter beside the base's weights, or folded into them.",
    "Prefill, decode": "Reading the prompt up to the first token, and making each later token.",
    "same, unsure": "The interval lies within 1 point of zero. Or it holds zero, and is wider.",
    "Over base": "Peak memory, less that of the base in the same run. It is none seen where the "
    "difference is smaller than RAM can be measured to, which a result's panel states.",
    "-": "Not measured. Some methods cannot be merged, and an untrained adapter has no quality.",
}


def finding(group: Group) -> str:
    costs, first, last = (
        list(map(_cost, group.entries)),
        group.entries[0].name,
        group.entries[-1].name,
    )
    least, most = costs[0], costs[-1]
    if len(costs) == 1:
        return f"{first} has an overhead of {with_interval(*least)}."
    reach = least[1][1] if least[1] else least[0]
    close = [cost for cost in costs[1:] if cost[1] and cost[1][0] <= reach]
    cheapest = f"{first} has the least overhead, {with_interval(*least)}"
    if close:
        cheapest = (
            f"{first} and {counted(len(close), 'other')} have the least overhead, "
            f"{percent(least[0])} to {percent(close[-1][0])}, and are too close to rank"
        )
    text = f"Of {len(costs)} experiments, {cheapest}."
    if most not in close:
        text += f" {last} has the most, {with_interval(*most)}."
    if len(costs) > 2:
        text += f" The median is {percent(median(value for value, _ in costs))}."
    arms = (arm for entry in group.entries for arm in entry.result.generation_info.arms.values())
    if merged := [
        arm.overhead_pct for arm in arms if arm.variant_of and arm.overhead_pct is not None
    ]:
        text += f" {len(merged)} can be merged, and then the median is {percent(median(merged))}."
    return text


def untrained(group: Group) -> str | None:
    count = sum(entry.result.meta_info.adapter_weights == "fresh" for entry in group.entries)
    subject = f"{counted(count, 'adapter')} here {'is' if count == 1 else 'are'} untrained"
    return f"{subject}. Time and memory hold, but no quality is shown." if count else None


def sentences(entry: Entry) -> Iterator[str]:
    for name in entry.result.generation_info.arms if not entry.is_study else ():
        if text := " ".join(about_arm(name, entry.result)):
            yield text


def command(entry: Entry) -> str | None:
    """One that measures it again. The oldest results do not name their folder."""
    run, settings = entry.result.run_info, settings_of(entry.result)
    if run.command not in ("run", "explain", "serving", "training", "fit"):
        return None
    folder = run.folder or f"experiments/{(run.unswept_name or entry.name).replace('--', '/')}"
    given = {key: settings[key] for key in run.overridden_settings or () if key in settings}
    given |= run.sweep.point if run.sweep else {}
    options = [word for key, value in given.items() for word in ("--set", f"{key}={plain(value)}")]
    study = [run.command] * entry.is_study
    return shlex.join(["python", "run.py", *study, folder.removeprefix("./"), *options])


def config(entry: Entry) -> str | None:
    """Without the fields that are not set."""
    fields = (entry.result.run_info.peft_config or {}).items()
    shown = {k: v for k, v in fields if v not in (None, {}, []) and k not in NOT_OF_THE_ADAPTER}
    return "\n".join(f"{key}: {json.dumps(value)}" for key, value in shown.items()) or None


def studies_of(entry: Entry, leaderboards: Leaderboards) -> list[tuple[int, Entry]]:
    """Each with the number of its section."""
    name = entry.result.run_info.experiment_name
    numbered = enumerate(leaderboards.studies, 1)
    return [
        (n, s) for n, s in numbered if s.result.run_info.experiment_name == name and s is not entry
    ]


def _cost(entry: Entry) -> tuple[float, tuple[float, float] | None]:
    return overheads(entry.result)[leading_arm(entry.result)[0]]
