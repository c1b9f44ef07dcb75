"""The options for scoring that name code or a file to write. A folder can name neither."""

import importlib.util
import inspect
import json
import os
import secrets
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from adapterbench.errors import InputError, first_line, suggest
from adapterbench.files import digest, label, require_writable_place, write_atomically

ScorerFunction = Callable[[str, dict[str, Any]], Any]


@dataclass(frozen=True)
class Scorer:
    """The user's own function, which gives an output a score from 0 to 1."""

    name: str
    version: str
    """A hash of its code, by which two results are known to be scored alike."""
    function: ScorerFunction | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # Only the parent calls the function, and a worker could not unpickle it.
        return Scorer, (self.name, self.version)

    @classmethod
    def of(cls, given: str | ScorerFunction) -> "Scorer":
        """Returns the scorer that is given as a function, or as "FILE.py:FUNCTION"."""
        if isinstance(given, str):
            return _from_file(given)
        if not callable(given):
            raise InputError("scorer: give a function that takes an output and its row.")
        name = getattr(given, "__name__", type(given).__name__)
        try:
            code = inspect.getsource(given)
        except (OSError, TypeError):
            # Without its source, nothing shows that another run had the same function.
            code = secrets.token_hex()
        return cls(name, digest(code), given)


def _from_file(given: str) -> Scorer:
    file, _, name = given.rpartition(":")
    path = Path(file).expanduser().absolute()
    if path.suffix != ".py" or not name.isidentifier():
        raise InputError(
            f"--scorer {given}: name a file and its function, as in score.py:is_right."
        )
    if not path.is_file():
        raise InputError(f"--scorer {given}: there is no file {label(path)}. Check the path.")
    spec = importlib.util.spec_from_file_location("adapterbench_scorer", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # Like a script, it may import the files beside it. What it prints must not spoil --json.
    sys.path.insert(0, str(path.parent))
    try:
        with redirect_stdout(sys.stderr):
            spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise InputError(f"--scorer {given}: importing it fails with {cause}") from error
    finally:
        sys.path.remove(str(path.parent))
    function = getattr(module, name, None)
    if not callable(function):
        functions = (key for key, value in vars(module).items() if inspect.isfunction(value))
        hint = suggest(name, functions, "Define it as a function of (output, row).")
        raise InputError(f"--scorer {given}: the file has no such function. {hint}")
    return Scorer(f"{path.name}:{name}", digest([name, path.read_bytes().hex()]), function)


class OutputsFile:
    """The file of `--save-outputs`, which holds the rows of all experiments of one command."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self._rows: dict[str, Sequence[Mapping[str, Any]]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        # Only the parent writes it, so a worker need not get the rows.
        return OutputsFile, (self.path,)

    def check(self) -> None:
        """Raises `InputError` now if the file could not be written after the run."""
        if self.path.suffix != ".jsonl" or self.path.is_dir():
            raise InputError(f"--save-outputs {label(self.path)}: name a file that ends in .jsonl.")
        require_writable_place(self.path, f"--save-outputs {label(self.path)}")

    def write(self, experiment: str, rows: Sequence[Mapping[str, Any]]) -> None:
        """Writes the file again, with these as the rows of one experiment."""
        self._rows[experiment] = rows
        every_row = (row for each in self._rows.values() for row in each)
        lines = (json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in every_row)
        write_atomically(self.path, "".join(lines))


@dataclass(frozen=True)
class ScoringOptions:
    scorer: Scorer | None = None
    outputs_file: OutputsFile | None = None
    answers_only: bool = False
    """Whether to leave out the timing and the memory."""

    @classmethod
    def of(
        cls,
        scorer: str | ScorerFunction | None = None,
        save_outputs: str | os.PathLike[str] | None = None,
        answers_only: bool = False,
    ) -> "ScoringOptions":
        outputs_file = None if save_outputs is None else OutputsFile(save_outputs)
        if outputs_file:
            outputs_file.check()
        return cls(
            scorer=None if scorer is None else Scorer.of(scorer),
            outputs_file=outputs_file,
            answers_only=answers_only,
        )

    @property
    def flags(self) -> list[str]:
        """The options that were given, as the command line names them."""
        given = {
            "--scorer": self.scorer,
            "--save-outputs": self.outputs_file,
            "--answers-only": self.answers_only,
        }
        return [flag for flag, value in given.items() if value]
