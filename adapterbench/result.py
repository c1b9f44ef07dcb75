"""The public result: the data of the schema, which can also save and show itself."""

import os
from pathlib import Path
from typing import Self

from pydantic import PrivateAttr

from adapterbench.commands import view_of
from adapterbench.experiment.paths import INFERENCE_RESULTS, RESULT_FOLDERS
from adapterbench.files import write_atomically
from adapterbench.jsonfile import encode
from adapterbench.schema.result import Result
from adapterbench.storage.privacy import for_saving
from adapterbench.storage.reading import read_result
from adapterbench.storage.routing import store
from adapterbench.views.html import as_html
from adapterbench.views.summary import summary, summary_text


class BenchmarkResult(Result):
    """A result. Its sections read both as attributes and by key.

    It prints as its summary, and shows as a table in Jupyter.
    """

    _root: Path | None = PrivateAttr(None)
    """The root of the suite in whose folders `save` stores the result."""

    @classmethod
    def of(cls, data: Result, root: Path | None) -> Self:
        result = cls.model_construct(**dict(data))
        result._root = root
        return result

    def save(self, path: str | os.PathLike[str] | None = None) -> Path:
        """Writes to `path`, or else to the folder that the branch and the status choose."""
        text = encode(for_saving(self).to_dict())
        if path is None:
            return store(self.run_info, text, self._root or Path.cwd())
        write_atomically(Path(path), text)
        return Path(path)

    def __str__(self) -> str:
        return summary_text(self._name(), self, view_of(self)).rstrip()

    def __repr__(self) -> str:
        """Returns the summary, since the fields hold the time of every step and are unreadable."""
        return str(self)

    def _repr_html_(self) -> str:
        return as_html(summary(self._name(), self, view_of(self), detailed=True))

    def _name(self) -> str:
        return self.run_info.experiment_name or "A result"


def load(path: str | os.PathLike[str]) -> BenchmarkResult:
    """Reads a result file of any version."""
    folder = Path(path).absolute().parent
    root = folder.parent if folder.name in (*RESULT_FOLDERS, INFERENCE_RESULTS) else None
    return BenchmarkResult.of(read_result(path), root)
