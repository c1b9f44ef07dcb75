"""The tables of a report, which the page and the Markdown share."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from adapterbench.comparison.comparability import Conditions, default_settings
from adapterbench.comparison.diff import figures_of, overheads
from adapterbench.comparison.leaderboards import Curve, Group, point_of
from adapterbench.comparison.result_sets import Entry
from adapterbench.errors import show
from adapterbench.experiment.sweep import plain
from adapterbench.schema.result import ArmResult, BenchmarkResult
from adapterbench.views import grids
from adapterbench.views.document import Grid
from adapterbench.views.text import MISSING, counted, interval, number, percent, share


@dataclass(frozen=True)
class Cell:
    text: str
    value: float | None = None
    """What it sorts by, if not by its text."""
    aside: str = ""
    verdict: str | None = None


@dataclass(frozen=True)
class Table:
    headings: list[str]
    rows: list[list[Cell]]
    left: int

    @classmethod
    def of(cls, rows: Iterable[dict[str, Cell]], left: int) -> "Table":
        """Leaves out the columns that hold nothing."""
        rows = list(rows)
        filled = {key for row in rows for key, cell in row.items() if cell.text != MISSING}
        headings = [key for key in dict.fromkeys(k for row in rows for k in row) if key in filled]
        return cls(headings, [[row.get(k, Cell(MISSING)) for k in headings] for row in rows], left)

    @classmethod
    def from_grid(cls, grid: Grid) -> "Table":
        return cls(list(grid.headings), [list(map(Cell, row)) for row in grid.rows], grid.left)

    def as_grid(self) -> Grid:
        rows = [[f"{c.text} ({c.aside})" if c.aside else c.text for c in row] for row in self.rows]
        return Grid(self.headings, rows, self.left)


def title(conditions: Conditions) -> str:
    return f"{conditions.model['model_id']} on {machine(conditions)}"


def machine(conditions: Conditions) -> str:
    hardware = conditions.hardware
    if hardware["device"] != "cpu":
        count = hardware["num_accelerators"] or 1
        return f"{f'{count} of ' if count > 1 else ''}{hardware['accelerator_type']}"
    return f"{hardware['cpu_model']}, {counted(hardware['num_threads'] or 0, 'thread')}"


def subtitle(conditions: Conditions) -> str:
    model, defaults = conditions.model, default_settings()
    revision = model["model_revision"]
    facts = [
        str(conditions.work["task"]),
        " and ".join(model["base_dtypes"] or []),
        f"revision {revision[:7]}" if revision else "",
        f"categories {', '.join(conditions.prompts)}",
        *(
            f"{key}={show(value, 120)}"
            for key, value in conditions.work.items()
            if key != "task" and value != defaults.get(key)
        ),
    ]
    return "; ".join(filter(None, facts))


def study_title(entry: Entry) -> str:
    run = entry.result.run_info
    question = "Why {} costs what it does" if run.command == "explain" else "Serving many of {}"
    return question.format(run.experiment_name)


def study_subtitle(entry: Entry) -> str:
    conditions = Conditions.of(entry.result)
    return f"{title(conditions)}; {subtitle(conditions)}"


def method(result: BenchmarkResult) -> str:
    config = result.run_info.peft_config or {}
    return "DORA" if config.get("use_dora") else str(config.get("peft_type") or "none")


def subject(result: BenchmarkResult) -> tuple[str, ArmResult]:
    """The arm that a row is about: the adapter, or else the first that was compared."""
    own = overheads(result)
    name = "adapter" if "adapter" in own else next(iter(own), "adapter")
    return name, result.generation_info.arms.get(name, ArmResult())


def leaderboard(group: Group) -> Table:
    arms = _arms(group.entries)
    return Table.of(
        (
            {"Experiment": Cell(entry.name), "Method": Cell(method(entry.result).lower())}
            | _overheads(entry.result, arms)
            | _phases(entry.result)
            | _costs(entry.result)
            for entry in group.entries
        ),
        left=2,
    )


def sweep_table(curve: Curve) -> Table:
    arms, rows = _arms(curve.entries), []
    for entry in curve.entries:
        arm = subject(entry.result)[1]
        rows.append(
            {key: Cell(plain(point_of(entry)[key])) for key in curve.keys}
            | _overheads(entry.result, arms)
            | _phases(entry.result)
            | {heading: Cell(text) for heading, text in grids.speeds(arm).items()}
            | _costs(entry.result)
        )
    return Table.of(rows, left=len(curve.keys))


def history_table(histories: dict[str, list[Group]]) -> Table:
    groups = [(name, group) for name, own in histories.items() for group in own]
    arms = _arms([entry for _, group in groups for entry in group.entries])
    return Table.of(
        (
            {
                "Experiment": Cell(name),
                "Measured": Cell(f"{entry.started:%Y-%m-%d %H:%M}"),
                "Commit": Cell((entry.commit or "")[:7] or "none"),
                "On": Cell(title(group.conditions)),
            }
            | _overheads(entry.result, arms)
            for name, group in groups
            for entry in group.entries
        ),
        left=4,
    )


def unranked_table(entries: Sequence[Entry]) -> Table:
    arms = _arms(entries)
    return Table.of(
        (
            {"Experiment": Cell(entry.name), "Model": Cell(str(entry.result.meta_info.model_id))}
            | _overheads(entry.result, arms)
            for entry in entries
        ),
        left=2,
    )


def details(result: BenchmarkResult) -> list[Table]:
    info = result.generation_info
    parts = (grids.by_category, grids.by_arm, grids.by_quality, grids.by_stage, grids.by_energy)
    tables = [Table.from_grid(part(info)) for part in parts]
    return [table for table in (*tables, _memory(result)) if len(table.headings) > 1]


def _memory(result: BenchmarkResult) -> Table:
    return Table.of(
        (
            {
                "Reading": Cell(log.stage),
                "RAM MiB": _cell(log.ram_mb, number),
                "Accelerator MiB": _cell(log.accelerator_allocated_mb, number),
            }
            for log in result.generation_info.memory.memory_logs
        ),
        left=1,
    )


def _arms(entries: Iterable[Entry]) -> list[str]:
    found = dict.fromkeys(arm for entry in entries for arm in overheads(entry.result))
    return sorted(found, key=lambda arm: (arm != "adapter", arm != "merged"))


def _overheads(result: BenchmarkResult, arms: Sequence[str]) -> dict[str, Cell]:
    own, cells = overheads(result), {}
    for arm in arms:
        value, bounds = own.get(arm, (None, None))
        verdict = result.generation_info.arms.get(arm, ArmResult()).verdict
        heading = "Unmerged" if arm == "adapter" else arm.title()
        cells[heading] = Cell(percent(value), value, interval(bounds) if bounds else "", verdict)
    return cells


def _phases(result: BenchmarkResult) -> dict[str, Cell]:
    phases = grids.phases(subject(result)[1])
    return {
        grids.spoken(name): _cell(own.overhead_pct, percent)
        for name, own in phases.items()
        if len(phases) > 1
    }


def _costs(result: BenchmarkResult) -> dict[str, Cell]:
    own, hundredths = figures_of(result, subject(result)[0]), partial(number, decimals=2)
    return {
        "Parameters": _cell(own["trainable_params"], number),
        "Adapter MiB": _cell(own["adapter_size_mb"], hundredths),
        "Peak RAM MiB": _cell(own["peak_ram_memory_mb"], number),
        "Peak GPU MiB": _cell(own["peak_accelerator_memory_mb"], number),
        "Same top": _cell(own["top1_agreement"], share),
        "Cosine to base": _cell(own["cosine_similarity"], partial(number, decimals=4)),
        "Energy": _cell(own["measured_energy_overhead_pct"], percent),
        "Energy, estimated": _cell(own["estimated_energy_overhead_pct"], percent),
    }


def _cell(value: float | None, write: Callable[[float | None], str]) -> Cell:
    return Cell(write(value), value)
