"""What PEFT's comparison of methods says of each experiment, joined with our result for it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import AliasPath, BaseModel, ConfigDict, Field, ValidationError

from adapterbench.analysis.headline import overheads
from adapterbench.errors import InputError, noting
from adapterbench.experiment.arms import ADAPTER
from adapterbench.experiment.method_comparison import twins
from adapterbench.experiment.paths import TRACKED
from adapterbench.experiment.suite import EXPERIMENTS, at_or_below, experiment_name
from adapterbench.files import label
from adapterbench.jsonfile import read_object
from adapterbench.stats.change import Change
from adapterbench.storage.result_sets import Entry, json_files


def _at(section: str, *path: str | int, default: Any = ...) -> Any:
    """Returns a field that is read from a nested path in PEFT's result file."""
    return Field(default, validation_alias=AliasPath(section, *path))


class Published(BaseModel):
    """The figures that a report uses from one of PEFT's result files."""

    model_config = ConfigDict(allow_inf_nan=False)

    experiment_name: str = _at("run_info", "experiment_name")
    model_id: str = _at("run_info", "train_config", "model_id")
    test_accuracy: float = _at("train_info", "metrics", -1, "test accuracy")
    forgetting: float | None = _at("train_info", "metrics", -1, "forgetting", default=None)
    accelerator_memory_max: int | None = _at("train_info", "accelerator_memory_max", default=None)

    @property
    def name(self) -> str:
        """The name that adapterbench gives to the same folder."""
        return self.experiment_name.replace("/", "--")


@dataclass(frozen=True)
class Joined:
    """One of PEFT's results, with our result for the same experiment if there is one."""

    theirs: Published
    ours: Entry | None
    is_best: bool = False
    """Whether no other row is at least as accurate and as fast, and better in one of the two."""

    @property
    def change(self) -> Change | None:
        """Our overhead, with its interval."""
        return overheads(self.ours.result)[ADAPTER] if self.ours else None

    @property
    def overhead(self) -> float | None:
        return self.change.value if self.change else None


def join(root: Path, alike: Sequence[Entry], skipped: list[str]) -> list[Joined]:
    """Returns PEFT's results joined with ours, the most accurate first.

    `alike` holds the results of one leaderboard.
    """
    ours = {
        entry.name: entry
        for entry in alike
        if ADAPTER in overheads(entry.result) and not entry.result.run_info.overrides_the_adapter
    }
    for group in twins(at_or_below(root / EXPERIMENTS)):
        names = list(map(experiment_name, group))
        # Twins differ only in how they are trained, so one result stands for those that have none.
        measured = next((ours[name] for name in names if name in ours), None)
        if measured:
            ours = dict.fromkeys(names, measured) | ours
    rows = []
    for file in json_files(root / TRACKED):
        with noting(skipped):
            theirs = _read(file)
            rows.append(Joined(theirs, ours.get(theirs.name)))
    points = [(row.theirs.test_accuracy, row.overhead) for row in rows if row.overhead is not None]
    marked = (replace(row, is_best=_is_unbeaten(row, points)) for row in rows)
    return sorted(marked, key=lambda row: -row.theirs.test_accuracy)


def _read(file: Path) -> Published:
    try:
        return Published.model_validate(read_object(file))
    except ValidationError as error:
        field = error.errors()[0]["loc"][-1]
        raise InputError(f"{label(file)}: has no {field}, so it is not joined.") from None


def _is_unbeaten(row: Joined, points: Sequence[tuple[float, float]]) -> bool:
    accuracy = row.theirs.test_accuracy
    overhead = row.overhead
    if overhead is None:
        return False
    rivals = set(points) - {(accuracy, overhead)}
    return not any(
        rival_accuracy >= accuracy and rival_overhead <= overhead
        for rival_accuracy, rival_overhead in rivals
    )
