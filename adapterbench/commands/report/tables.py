"""The tables of a report, and the titles that say what a table was measured on."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

from adapterbench.analysis.headline import figures_of, leading_arm, overheads
from adapterbench.analysis.memory import memory_over_base
from adapterbench.commands.report.leaderboards import Curve, Group, point_of
from adapterbench.commands.report.overview import MEANS
from adapterbench.errors import show
from adapterbench.experiment.arms import ADAPTER, NEED_AN_ADAPTER
from adapterbench.experiment.engine import engine_label
from adapterbench.experiment.methods import method_name
from adapterbench.experiment.sweep import plain
from adapterbench.files import digest
from adapterbench.schema.generation import ArmResult
from adapterbench.schema.result import Result
from adapterbench.settings.layers import default_settings
from adapterbench.stats.samples import BASE
from adapterbench.storage.comparability import Conditions, settings_of
from adapterbench.storage.fingerprint import code_of
from adapterbench.storage.result_sets import Entry
from adapterbench.views import grids
from adapterbench.views.document import Cell, Grid
from adapterbench.views.grids import arm_label
from adapterbench.views.models import model_table, rows_of
from adapterbench.views.text import counted, interval, number, percent, share

_SCORES: dict[str, tuple[str, Callable[[float | None], str]]] = {
    "exact_match": ("Exact match", share),
    "score": ("Score", share),
    "answer_loss": ("Answer loss", partial(number, decimals=3)),
    "forgetting": ("Forgetting", partial(number, decimals=3)),
}


def title(conditions: Conditions, owner: str | None = None) -> str:
    """Names the model, the engine and the machine. A local model is named after its `owner`."""
    model = str(conditions.model["model_id"])
    if owner and "/" not in model.removeprefix("./") and not conditions.model["model_revision"]:
        model = f"The model of {owner}"
    label = engine_label(conditions.work["engine"])
    engine = f" in {label}" if label else ""
    changed = "".join(f", {setting}" for setting in _changed_settings(conditions))
    return f"{model}{engine} on {machine(conditions)}{changed}"


def _changed_settings(conditions: Conditions) -> list[str]:
    defaults = default_settings()
    return [
        f"{key}={show(value, limit=60)}"
        for key, value in conditions.work.items()
        if key not in ("task", "engine") and value != defaults.get(key)
    ]


def machine(conditions: Conditions) -> str:
    hardware = conditions.hardware
    if hardware["device"] != "cpu":
        count = hardware["num_accelerators"] or 1
        prefix = f"{count} of " if count > 1 else ""
        return f"{prefix}{hardware['accelerator_type']}"
    if not hardware["num_threads"]:
        return str(hardware["cpu_model"])
    return f"{hardware['cpu_model']}, {counted(hardware['num_threads'], 'thread')}"


def subtitle(conditions: Conditions) -> str:
    model, work = conditions.model, conditions.work
    revision = model["model_revision"]
    inputs = [f"{name} ({n} tokens)" if n else name for name, n in conditions.lengths.items()]
    facts = [
        str(conditions.work["task"]),
        " and ".join(model["base_dtypes"] or []),
        f"revision {revision[:7]}" if revision else "",
    ]
    if inputs:
        facts.append(f"inputs {', '.join(inputs)}")
        if work["task"] not in ("forward", "text-to-image"):
            facts.append(f"{work['max_new_tokens']} new tokens")
    return "; ".join(filter(None, facts))


def mixed_code(group: Group) -> str | None:
    """Returns a warning if the group's results, though comparable, come from different code."""
    codes = [code_of(entry.result.meta_info.package_info) for entry in group.entries]
    keys = {key for code in codes for key in code if code[key] != codes[0].get(key)}
    names = ", ".join(sorted({key.partition("-")[0] for key in keys}))
    return f"These were not all measured with the same code of {names}." if names else None


def study_subtitle(entry: Entry) -> str:
    """Returns the title and the subtitle in one line. A plain run's panel uses it too."""
    conditions = Conditions.of(entry.result)
    return f"{title(conditions)}; {subtitle(conditions)}"


def method(result: Result) -> str:
    return method_name(result.run_info.peft_config or {})


def leaderboard(group: Group) -> Grid:
    arms = _arms(group.entries)
    rows = (
        {"Experiment": name_cell(entry)}
        | ranked_cells(entry, group, arms)
        | _whose(entry.result)
        | _phases(entry.result)
        | _costs(entry.result)
        | {"Same work as": _equals_cell(group.leading(entry).equal_to)}
        for entry in group.entries
    )
    return Grid.of(rows)


def _equals_cell(names: Sequence[str]) -> Cell:
    """Names the one experiment that does the same work, or else counts them."""
    if len(names) > 1:
        return Cell(counted(len(names), "other"))
    return Cell(names[0] if names else "")


def ranked_cells(entry: Entry, group: Group, arms: Sequence[str]) -> dict[str, Cell]:
    """Returns an entry's overheads as its leaderboard shows them."""
    cells = overhead_cells(entry.result, arms)
    for arm, shown in group.shown[entry.name].items():
        heading = arm_label(arm).title()
        value, bounds = shown.overhead
        if shown.is_as_the_base:
            cells[heading] = Cell("as the base", value=0)
        elif shown.equal_to:
            cells[heading] = replace(
                cells[heading], text=percent(value), value=value, aside=interval(bounds)
            )
    return cells


def name_cell(entry: Entry, text: str | None = None) -> Cell:
    """Returns a cell that links to the entry's panel, and that the page's filter searches."""
    run = entry.result.run_info
    words = [entry.name, method(entry.result), run.folder, entry.result.meta_info.model_id]
    settings = settings_of(entry.result)
    words += [settings["engine"], settings["task"], run.command if entry.is_study else None]
    flag = counted(len(run.warnings), "warning") if run.warnings else ""
    return Cell(
        text or entry.name, aside=flag, link=anchor(entry), search=" ".join(filter(None, words))
    )


def anchor(entry: Entry) -> str:
    """Returns the id of the entry's panel on the page."""
    return f"result-{digest([entry.place, entry.commit])[:8]}"


def sweep_table(curve: Curve) -> Grid:
    arms = _arms(curve.entries)
    rows = []
    for entry in curve.entries:
        arm = leading_arm(entry.result)[1]
        rows.append(
            {key: Cell(plain(point_of(entry)[key])) for key in curve.keys}
            | {curve.keys[0]: name_cell(entry, plain(point_of(entry)[curve.keys[0]]))}
            | overhead_cells(entry.result, arms)
            | _whose(entry.result)
            | _phases(entry.result)
            | {heading: Cell(text) for heading, text in grids.speeds(arm).items()}
            | _costs(entry.result)
        )
    return Grid.of(rows, left=len(curve.keys))


def history_table(histories: dict[str, list[Group]]) -> Grid:
    groups = [(name, group) for name, alike in histories.items() for group in alike]
    arms = _arms([entry for _, group in groups for entry in group.entries])
    return Grid.of(
        (
            {
                "Experiment": Cell(name, search=name),
                "Measured": Cell(f"{entry.started:%Y-%m-%d %H:%M}"),
                "Commit": Cell((entry.commit or "")[:7] or "none"),
                "On": Cell(title(group.conditions)),
            }
            | overhead_cells(entry.result, arms)
            for name, group in groups
            for entry in group.entries
        ),
        left=4,
    )


def unranked_table(entries: Sequence[Entry]) -> Grid:
    arms = _arms(entries)
    return Grid.of(
        (
            {"Experiment": name_cell(entry), "Model": Cell(str(entry.result.meta_info.model_id))}
            | overhead_cells(entry.result, arms)
            for entry in entries
        ),
        left=2,
    )


def details(result: Result) -> list[tuple[str, str, Grid]]:
    """Returns the heading, the caption and the table for each detail that the result has."""
    info = result.generation_info
    is_fresh = result.meta_info.adapter_weights == "fresh"
    other_process = "All models are loaded here, so a figure can lie above a model's own peak."
    parts = [
        ("By category", "", grids.by_category(info)),
        ("By model", f"A peak is what that model needs alone. {MEANS}", model_table(rows_of(info))),
        ("Output against the base's", "", Grid([], []) if is_fresh else grids.by_output(info)),
        ("Energy", "", grids.by_energy(info)),
        (
            "By stage",
            "Loading can need more than the peak, which is that of running.",
            grids.by_stage(info),
        ),
        ("Memory of the whole process", other_process, _memory(result)),
    ]
    return [(heading, caption, grid) for heading, caption, grid in parts if len(grid.headings) > 1]


def _memory(result: Result) -> Grid:
    return Grid.of(
        (
            {
                "Reading": Cell(log.stage),
                "RAM MiB": cell(log.ram_mb, number),
                "Accelerator MiB": cell(log.accelerator_allocated_mb, number),
            }
            for log in result.generation_info.memory.memory_logs
        ),
        left=1,
    )


def _arms(entries: Iterable[Entry]) -> list[str]:
    """Returns the names of the arms that have an overhead, with those of the adapter first."""
    found = dict.fromkeys(arm for entry in entries for arm in overheads(entry.result))
    return sorted(found, key=lambda arm: (arm not in NEED_AN_ADAPTER, arm))


def overhead_cells(result: Result | None, arms: Sequence[str]) -> dict[str, Cell]:
    by_arm = overheads(result) if result else {}
    cells = {}
    for arm in arms:
        value, bounds = by_arm.get(arm, (None, None))
        verdict = result.generation_info.arms.get(arm, ArmResult()).verdict if result else None
        heading = arm_label(arm).title()
        # A gain that may be chance must not lead a sorted table.
        rank = max(value, 0) if value is not None and verdict in ("same", "unsure") else value
        cells[heading] = Cell(
            percent(value), value=rank, aside=interval(bounds) if bounds else "", verdict=verdict
        )
    return cells


def _phases(result: Result) -> dict[str, Cell]:
    phases = leading_arm(result)[1].phases
    return {
        grids.spoken(name): cell(phase.overhead_pct, percent)
        for name, phase in phases.items()
        if len(phases) > 1
    }


def _costs(result: Result) -> dict[str, Cell]:
    """Returns the leading arm's size, memory, quality and energy, and every arm's scores."""
    figures = figures_of(result, leading_arm(result)[0])
    if result.meta_info.adapter_weights == "fresh":
        figures |= dict.fromkeys(["top1_agreement", "cosine_similarity"])
    return {
        "Parameters": cell(figures["trainable_params"], number),
        "Adapter MiB": cell(figures["adapter_size_mb"], partial(number, decimals=2)),
        **_extra_memory(result),
        **_score_cells(result),
        "Top-1 agreement": cell(figures["top1_agreement"], share),
        "Cosine to base": cell(figures["cosine_similarity"], partial(number, decimals=4)),
        "Energy": cell(figures["measured_energy_overhead_pct"], percent),
        "Energy, estimated": cell(figures["estimated_energy_overhead_pct"], percent),
    }


def _score_cells(result: Result) -> dict[str, Cell]:
    """Returns the scores, with a column for each arm, since a merge may lose what was learned."""
    cells = {}
    for arm, quality in (result.generation_info.quality or {}).items():
        for key, (heading, write) in _SCORES.items():
            if quality[key] is not None and result.meta_info.adapter_weights != "fresh":
                cells[f"{heading}, {arm_label(arm)}"] = cell(quality[key], write)
    cells.pop(f"Forgetting, {BASE}", None)
    return cells


def _whose(result: Result) -> dict[str, Cell]:
    """Returns a cell that names the later columns' arm, unless that is the unmerged adapter."""
    name = leading_arm(result)[0]
    return {} if name == ADAPTER else {"Further figures of": Cell(name)}


def _extra_memory(result: Result) -> dict[str, Cell]:
    if not (found := memory_over_base(result, leading_arm(result)[0])):
        return {}
    shown = Cell(f"{found.extra:+z,.0f}", found.extra)
    if abs(found.extra) < found.resolution:
        shown = Cell("none seen", value=0)
    return {f"{found.kind} over base, MiB": shown}


def cell(value: float | None, write: Callable[[float | None], str]) -> Cell:
    """Returns a cell that shows the value as `write` formats it, and sorts by the value."""
    return Cell(write(value), value)
