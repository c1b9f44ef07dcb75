"""The result format. Times are seconds, memory is MiB, and what was not measured is None.

Fields stand in the order of the file. `docs/results.md` says what each one means.
"""

from typing import Any

from pydantic import Field

from adapterbench.schema.calibration import Calibration
from adapterbench.schema.comparison import Comparison
from adapterbench.schema.concurrency import Enabling, HighestRate, UnderLoad
from adapterbench.schema.explanation import Explanation
from adapterbench.schema.generation import GenerationInfo
from adapterbench.schema.run import MetaInfo, RunInfo
from adapterbench.schema.sections import Overhead, Section
from adapterbench.schema.serving import Serving
from adapterbench.schema.shipping import Shipping
from adapterbench.schema.training import Fit, Training
from adapterbench.schema.versions import Bisection, Versions

SCHEMA_VERSION = 1


class Result(Section):
    schema_version: int = SCHEMA_VERSION
    headline: dict[str, Overhead] = Field(default_factory=dict)
    run_info: RunInfo
    explanation: Explanation | None = None
    serving: Serving | None = None
    comparison: Comparison | None = None
    shipping: Shipping | None = None
    calibration: Calibration | None = None
    versions: Versions | None = None
    bisection: Bisection | None = None
    training: Training | None = None
    fit: Fit | None = None
    concurrency: list[UnderLoad] | None = None
    highest_rates: list[HighestRate] | None = None
    enabling_lora: Enabling | None = None
    generation_info: GenerationInfo = GenerationInfo()
    meta_info: MetaInfo = MetaInfo()

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")
