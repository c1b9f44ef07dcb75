"""Streams the rows of a data set.

`datasets` reads the hub, Parquet and folders. Text formats are read here: its readers guess types,
so that a prompt "NA" or "2024-01-01" changes, and their errors name no line.
"""

import csv
import itertools
import json
import re
import tempfile
from collections.abc import Collection, Generator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from adapterbench.data.prompts import MAX_PROMPTS_BYTES
from adapterbench.errors import InputError, show, suggest
from adapterbench.files import label
from adapterbench.hub import explain_refusal
from adapterbench.jsonfile import MAX_LINE, parse_json, read_json, read_lines
from adapterbench.settings.values import DatasetSettings

Row = dict[str, Any]
Rows = Generator[tuple[str, Row], None, None]
"""Each row with its place, such as "line 3"."""

TEXT_FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt")
FORMATS = (*TEXT_FORMATS, ".parquet")
_SEPARATORS = ",;\t|"
# No text holds this character, so splitting by it reads a table as one column.
_NO_SEPARATOR = "\x1f"
# How many lines are searched for the header, since a title may stand above it.
_TITLE_LINES = 20


def column_key(name: object) -> str:
    """Returns a column's name in the form in which names are compared."""
    return str(name).strip().casefold()


def text_rows(path: Path, columns: Collection[str]) -> Rows:
    """Yields the rows of a file in one of `TEXT_FORMATS`.

    A table's header is the first line that holds one of `columns`.
    """
    kind = path.suffix.lower()
    if kind in (".csv", ".tsv"):
        yield from _table(path, columns)
    elif kind == ".txt":
        yield from ((f"line {n}", {"text": line}) for n, line in enumerate(read_lines(path), 1))
    elif _starts_with_a_list(path):
        for number, value in enumerate(read_json(path, MAX_PROMPTS_BYTES, _parse_rows), 1):
            yield f"row {number}", _row(value, f"{label(path)}: row {number}")
    else:
        yield from _json_lines(path)


def library_rows(source: str | Path, settings: DatasetSettings, place: str) -> Rows:
    """Yields the rows that `datasets` streams from the hub, a Parquet file or a folder."""
    import datasets

    with ExitStack() as stack:
        arguments: dict[str, Any] = {"path": str(source), "name": settings.config}
        if isinstance(source, Path):
            arguments["cache_dir"] = stack.enter_context(tempfile.TemporaryDirectory())
            if source.is_file():
                arguments |= {"path": "parquet", "name": None, "data_files": _escape_glob(source)}
        # The first switch would call a counter outside the hub, and the second would import torch.
        for switch in ("HF_UPDATE_DOWNLOAD_COUNTS", "TORCH_AVAILABLE"):
            stack.callback(setattr, datasets.config, switch, getattr(datasets.config, switch))
            setattr(datasets.config, switch, False)
        try:
            splits = datasets.load_dataset(streaming=True, **arguments)
            split = settings.split or ("train" if "train" in splits else next(iter(splits)))
            if split not in splits:
                hint = suggest(split, splits, f"It has {', '.join(splits)}.")
                raise InputError(f"{place} has no split {show(split)}. {hint}")
            # Images and sound are no prompts, and decoding them needs other packages.
            for number, row in enumerate(splits[split].with_format(None).decode(False), 1):
                yield f"row {number}", row
        except InputError:
            raise
        except Exception as error:
            absent = datasets.exceptions.DatasetNotFoundError
            problem = explain_refusal(error, "data set", settings.name, None, absent)
            raise InputError(f"{place} {problem}") from error


def _starts_with_a_list(path: Path) -> bool:
    first_line = next((line for line in read_lines(path) if line.strip()), "")
    return first_line.lstrip().startswith("[")


def _escape_glob(path: Path) -> str:
    """Escapes the wildcards in a path, since `datasets` takes a file's name for a pattern."""
    return re.sub(r"[\[*?]", r"[\g<0>]", str(path))


def _json_lines(path: Path) -> Rows:
    for number, line in enumerate(read_lines(path), 1):
        line = line.strip().removesuffix(",")
        if not line:
            continue
        place = f"{label(path)}: line {number}"
        try:
            value = _parse_rows(line, place)
        except InputError:
            raise InputError(
                f"{place}: {show(line, 40)} is not valid JSON. Write one object on each line, or "
                "one list of objects."
            ) from None
        yield f"line {number}", _row(value, place)


def _parse_rows(text: str, place: str) -> Any:
    """Parses JSON rows. Unlike a setting, a cell may be NaN, as pandas writes an empty one."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return parse_json(text, place)


def _row(value: Any, place: str) -> Row:
    if isinstance(value, str):
        return {"text": value}
    if not isinstance(value, dict):
        raise InputError(f'{place}: {show(value)} is not a row. Write {{"prompt": "..."}}.')
    return value


def _table(path: Path, columns: Collection[str]) -> Rows:
    skipped, separator = _find_header(path, columns)
    # The second copy gives the text of each record as it was before the reader parsed it.
    lines, raw_lines = itertools.tee(itertools.islice(read_lines(path), skipped, None))
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=True)
    previous_limit = csv.field_size_limit(MAX_LINE)
    start = skipped + 1
    try:
        header = [column_key(name) for name in next(reader, [])]
        if twice := next((name for name in columns if header.count(name) > 1), None):
            raise csv.Error(f"two columns are named {show(twice)}")
        start = skipped + reader.line_num + 1
        is_spaced = f"{separator} " in "".join(itertools.islice(raw_lines, reader.line_num))
        for cells in reader:
            record = list(itertools.islice(raw_lines, skipped + reader.line_num + 1 - start))
            cells = _with_leading_spaces(cells, record, separator, is_spaced)
            if any(cell.strip() for cell in cells[len(header) :]):
                raise csv.Error(f"{len(cells)} cells, where the header has {len(header)}")
            if record and record[0].strip() == "```":
                raise InputError(f"{label(path)}: line {start}: remove Markdown's fence, ```.")
            # Files that were joined repeat their header.
            if [column_key(cell) for cell in cells] != header:
                yield f"line {start}", dict(itertools.zip_longest(header, cells[: len(header)]))
            start = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{label(path)}: line {start}: {error}. Put text in double quotes, and write a quote "
            'inside it as "".'
        ) from None
    finally:
        csv.field_size_limit(previous_limit)


def _with_leading_spaces(
    cells: list[str], record: list[str], separator: str, is_spaced: bool
) -> list[str]:
    """Returns the cells with their leading spaces put back.

    The reader skips spaces before a cell so that a quote may follow, but an answer may start with
    one. Where the header has a space after its separators, one space belongs to each separator.
    """
    exact = next(csv.reader(record, delimiter=separator), [])
    if [cell.lstrip(" ") for cell in exact] != [cell.lstrip(" ") for cell in cells]:
        return cells
    if not is_spaced:
        return exact
    # A cell that has its space in both readings had it inside quotes.
    later = zip(exact[1:], cells[1:], strict=True)
    return [*exact[:1], *(one if one == other else one.removeprefix(" ") for one, other in later)]


def _find_header(path: Path, columns: Collection[str]) -> tuple[int, str]:
    """Returns the number of lines above the header, and the header's separator."""
    guesses = []
    for index, line in enumerate(itertools.islice(read_lines(path), _TITLE_LINES)):
        for separator in _NO_SEPARATOR + _SEPARATORS:
            cells = {column_key(cell.strip().strip('"')) for cell in line.split(separator)} - {""}
            if cells:
                named = not cells.isdisjoint(columns)
                # A line that names a column wins, then the earliest, then the most cells.
                score = (named, -index, len(cells))
                guesses.append((score, (index, separator)))
    if not guesses:
        return 0, ","
    _, best = max(guesses, key=lambda guess: guess[0])
    return best
