"""Samples a data set's prompts and examples."""

import heapq
import random
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Generic, TypeVar

from adapterbench.errors import InputError
from adapterbench.experiment.columns import USUAL_COLUMNS, ColumnReader
from adapterbench.experiment.prompts import (
    MAX_CATEGORIES,
    Conversation,
    Example,
    Inputs,
)
from adapterbench.experiment.rows import (
    TEXT_FORMATS,
    library_rows,
    text_rows,
)
from adapterbench.experiment.settings import BenchmarkConfig

HUB_ROWS = 100_000
_MANY_ROWS = 20_000
_Item = TypeVar("_Item")
_READ: ContextVar[dict[str, Inputs] | None] = ContextVar("read", default=None)


@contextmanager
def reading_data_once() -> Iterator[None]:
    """For experiments that are loaded together, and may all name one data set."""
    token = _READ.set({})
    try:
        yield
    finally:
        _READ.reset(token)


def sample_prompts(settings: BenchmarkConfig, source: str | Path, place: str) -> Inputs:
    """Without a category column, all prompts are in one category."""
    if (read := _READ.get()) is None:
        return _sample(settings, source, place)
    key = str(source) + settings.model_dump_json(
        include={"dataset", "chat_template", "seed", "answer_samples", "task"}
    )
    if key not in read:
        read[key] = _sample(settings, source, place)
    return read[key]


def _sample(settings: BenchmarkConfig, source: str | Path, place: str) -> Inputs:
    dataset = settings.dataset
    assert dataset
    reader = ColumnReader(dataset, settings.chat_template, source, settings.task == "forward")
    if isinstance(source, Path) and source.suffix.lower() in TEXT_FORMATS:
        rows = text_rows(source, reader.wanted or USUAL_COLUMNS)
    else:
        rows = library_rows(source, dataset, place)
    limit = dataset.max_rows or (None if isinstance(source, Path) else HUB_ROWS)
    rng = random.Random(settings.seed)
    answered = _Reservoir[Example](settings.answer_samples)
    timed = _Reservoir[tuple[str, str | Conversation]](dataset.num_samples)
    with closing(rows):
        for category, prompt, example in reader.prompts(rows, limit):
            # Only prompts draw a number, so blank rows do not change the sample.
            timed.offer(draw := rng.random(), (category, prompt))
            if example:
                answered.offer(draw, example)
            if timed.offered == _MANY_ROWS:
                print(f"Reading the data set: {_MANY_ROWS:,} rows so far.", file=sys.stderr)
        cut_short = next(rows, None) is not None
    chosen = timed.sample()
    reader.check_columns(found_any=bool(chosen))
    prompts: dict[str, list[str | Conversation]] = {}
    for category, prompt in chosen:
        prompts.setdefault(category, []).append(prompt)
    if len(prompts) > MAX_CATEGORIES:
        raise InputError(
            f"{place}: category_column gives {len(prompts)} categories, and the limit is "
            f"{MAX_CATEGORIES}. Choose another column."
        )
    notes = list(reader.notes())
    if cut_short and not dataset.max_rows:
        notes.append(f"Only the first {limit:,} rows were read. Raise dataset.max_rows for more.")
    if len(chosen) < dataset.num_samples and "num_samples" in dataset.model_fields_set:
        notes.append(f"The data set has only {len(chosen)} of {dataset.num_samples} prompts.")
    if reader.has_answers and (lacking := timed.offered - answered.offered):
        notes.append(
            f"{lacking:,} of {timed.offered:,} rows have no answer as text, so the answer loss "
            "leaves them out."
        )
    return Inputs(prompts, notes, answered.sample())


class _Reservoir(Generic[_Item]):
    """Keeps the items that drew the smallest numbers."""

    def __init__(self, size: int) -> None:
        self._size, self.offered = size, 0
        self._heap: list[tuple[float, int, _Item]] = []

    def offer(self, draw: float, item: _Item) -> None:
        self.offered += 1
        add = heapq.heappush if len(self._heap) < self._size else heapq.heappushpop
        add(self._heap, (-draw, self.offered, item))

    def sample(self) -> list[_Item]:
        """In the order in which they came."""
        return [item for _, _, item in sorted(self._heap, key=lambda entry: entry[1])]
