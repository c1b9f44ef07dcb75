"""The result format. Times are seconds, memory is MiB, and what was not measured is None.

Fields stand in the order of the file. `docs/results.md` says what each one means.
"""

import os
from pathlib import Path
from typing import Any

from pydantic import Field, PrivateAttr

from adapterbench.files import write_atomically
from adapterbench.schema.calibration import Calibration
from adapterbench.schema.comparison import Comparison
from adapterbench.schema.concurrency import UnderLoad
from adapterbench.schema.encode import encode
from adapterbench.schema.explanation import Explanation
from adapterbench.schema.generation import GenerationInfo
from adapterbench.schema.run import MetaInfo, RunInfo
from adapterbench.schema.sections import Overhead, Section
from adapterbench.schema.serving import Serving
from adapterbench.schema.training import Fit, Training
from adapterbench.schema.versions import Bisection, Versions

SCHEMA_VERSION = 1


class BenchmarkResult(Section):
    schema_version: int = SCHEMA_VERSION
    headline: dict[str, Overhead] = Field(default_factory=dict)
    run_info: RunInfo
    explanation: Explanation | None = None
    serving: Serving | None = None
    comparison: Comparison | None = None
    calibration: Calibration | None = None
    versions: Versions | None = None
    bisection: Bisection | None = None
    training: Training | None = None
    fit: Fit | None = None
    concurrency: list[UnderLoad] | None = None
    generation_info: GenerationInfo = GenerationInfo()
    meta_info: MetaInfo = MetaInfo()

    _root: Path | None = PrivateAttr(None)

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def __str__(self) -> str:
        from adapterbench.display import as_text

        return as_text(self)

    def __repr__(self) -> str:
        """Its fields hold the time of every step, which nobody can read."""
        return str(self)

    def _repr_html_(self) -> str:
        from adapterbench.display import as_html

        return as_html(self)

    def save(self, path: str | os.PathLike[str] | None = None) -> Path:
        """Writes to `path`, or else to the folder that the branch and the status choose."""
        from adapterbench.storage.routing import store

        text = encode(self.to_dict())
        if path is None:
            return store(self.run_info, text, self._root or Path.cwd())
        write_atomically(Path(path), text)
        return Path(path)
