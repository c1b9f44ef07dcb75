"""Samples a data set's prompts and examples."""

import heapq
import random
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Generic, TypeVar

from adapterbench.data.columns import USUAL_COLUMNS, ColumnReader
from adapterbench.data.prompts import MAX_CATEGORIES, Conversation, Example, Inputs
from adapterbench.data.rows import TEXT_FORMATS, library_rows, text_rows
from adapterbench.errors import InputError
from adapterbench.settings.config import BenchmarkConfig

HUB_ROWS = 100_000
"""How many rows of a data set on the hub are read, unless `max_rows` says otherwise."""
_ROWS_BEFORE_NOTICE = 20_000
_Item = TypeVar("_Item")
_SAMPLE_CACHE: ContextVar[dict[str, Inputs] | None] = ContextVar("read", default=None)


@contextmanager
def reading_data_once() -> Iterator[None]:
    """Caches samples within the block, since experiments loaded together may share a data set."""
    token = _SAMPLE_CACHE.set({})
    try:
        yield
    finally:
        _SAMPLE_CACHE.reset(token)


def sample_prompts(settings: BenchmarkConfig, source: str | Path, place: str) -> Inputs:
    """Returns a seeded sample of a data set's prompts and examples.

    Without a category column, all prompts are in one category.
    """
    cache = _SAMPLE_CACHE.get()
    if cache is None:
        return _sample(settings, source, place)
    key = str(source) + settings.model_dump_json(
        include={"dataset", "chat_template", "seed", "answer_samples", "task", "match"}
    )
    if key not in cache:
        cache[key] = _sample(settings, source, place)
    return cache[key]


def _sample(settings: BenchmarkConfig, source: str | Path, place: str) -> Inputs:
    dataset = settings.dataset
    assert dataset
    reader = ColumnReader(settings, source)
    if isinstance(source, Path) and source.suffix.lower() in TEXT_FORMATS:
        rows = text_rows(source, reader.wanted or USUAL_COLUMNS)
    else:
        rows = library_rows(source, dataset, place)
    limit = dataset.max_rows or (None if isinstance(source, Path) else HUB_ROWS)
    rng = random.Random(settings.seed)
    answered = _Reservoir[Example](settings.answer_samples)
    unanswered = _Reservoir[Example](settings.answer_samples)
    timed = _Reservoir[tuple[str, str | Conversation]](dataset.num_samples)
    with closing(rows):
        for category, prompt, example in reader.prompts(rows, limit):
            # Only prompts draw a number, so blank rows do not change the sample.
            draw = rng.random()
            timed.offer(draw, (category, prompt))
            if example.answer:
                answered.offer(draw, example)
            else:
                unanswered.offer(draw, example)
            if timed.offered == _ROWS_BEFORE_NOTICE:
                print(
                    f"Reading the data set: {_ROWS_BEFORE_NOTICE:,} rows so far.", file=sys.stderr
                )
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
    lacking = timed.offered - answered.offered
    if reader.has_answers and lacking:
        notes.append(f"{lacking:,} of {timed.offered:,} rows have no answer, and are not scored.")
    return Inputs(
        prompts,
        warnings=notes,
        examples=answered.sample(),
        unanswered=[] if answered.offered else unanswered.sample(),
        answered_share=answered.offered / timed.offered if reader.has_answers else None,
        file=source if isinstance(source, Path) else None,
    )


class _Reservoir(Generic[_Item]):
    """Keeps the items that drew the smallest numbers."""

    def __init__(self, size: int) -> None:
        self._size = size
        self.offered = 0
        self._heap: list[tuple[float, int, _Item]] = []

    def offer(self, draw: float, item: _Item) -> None:
        self.offered += 1
        # The heap drops its smallest entry, so the draw is negated to drop the largest.
        entry = (-draw, self.offered, item)
        if len(self._heap) < self._size:
            heapq.heappush(self._heap, entry)
        else:
            heapq.heappushpop(self._heap, entry)

    def sample(self) -> list[_Item]:
        """Returns the kept items in the order in which they were offered."""
        return [item for _, _, item in sorted(self._heap, key=lambda entry: entry[1])]
