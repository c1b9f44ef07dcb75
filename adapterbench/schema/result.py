"""The result format. Times are seconds, memory is MiB, and what was not measured is None.

Fields stand in the order of the file. Their docstrings become `docs/reference/results.md`.
"""

from enum import StrEnum
from typing import Any, Literal

from pydantic import Field

from adapterbench.schema.causes import Explanation, Serving
from adapterbench.schema.commands import Calibration, Comparison, Shipping
from adapterbench.schema.concurrency import Enabling, HighestRate, UnderLoad
from adapterbench.schema.generation import GenerationInfo
from adapterbench.schema.sections import Hardware, Overhead, Section
from adapterbench.schema.training import Fit, Training
from adapterbench.schema.verification import Verification
from adapterbench.schema.versions import Bisection, Versions

SCHEMA_VERSION = 1


class BenchmarkStatus(StrEnum):
    """How a run ended: `SUCCESS`, `FAILED`, `CANCELLED` or `RUNNING`, with lower-case values."""

    SUCCESS = "success"
    FAILED = "failed"
    CANCELLED = "cancelled"
    RUNNING = "running"


class Git(Section):
    """The suite's repository when the run began."""

    branch: str | None = None
    commit: str | None = None
    dirty: bool | None = None
    """Whether it had uncommitted changes outside the result folders."""


class Sweep(Section):
    """The place of a result in a sweep."""

    experiment: str
    """The experiment that was swept."""
    point: dict[str, Any]
    """The values that this result got."""


class RunInfo(Section):
    """What was run, where, and how it ended."""

    experiment_name: str | None = None
    """`experiments/lora/llama-r8` is named `lora--llama-r8`. Another folder takes its own name."""
    command: str = Field("run", pattern="^[a-z]+$")
    """`run`, or the command that made the result, such as `compare`."""
    folder: str | None = None
    """The experiment's folder. The suite's path is written as `.`, and the home folder as `~`."""
    status: BenchmarkStatus
    error: str | None = None
    """Why it did not succeed."""
    stage: str | None = None
    """The stage in which it ended, if it did not succeed."""
    warnings: list[str] = []
    timestamp: str | None = None
    duration: float | None = None
    """The seconds that it took. In a group, they are those of the whole group."""
    git: Git = Git()
    overridden: bool | None = None
    """Whether `--set` or a script changed anything."""
    overridden_settings: list[str] | None = None
    """The settings that were changed so."""
    overridden_adapter_fields: list[str] = []
    """The fields of the adapter that were changed so."""
    command_line: list[str] = []
    """The arguments that measure it again, without any key. It is empty for a suite or a script."""
    longer: int = 1
    """The N of --longer. `benchmark_config` holds the limits with this factor in them."""
    private_text: bool | None = None
    """Whether the prompts come from a file that git does not track."""
    keeps_text: bool = False
    """Whether --keep-text lets that text into the saved result."""
    sweep: Sweep | None = None
    fingerprint: str | None = None
    """One hash of the identity, the settings, the code and the hardware."""
    identity: dict[str, str | None] | None = None
    """Hashes of the `adapter`, its `weights`, its `tokenizer`, the `inputs` and a local `base`."""
    hardware: Hardware = Hardware()
    peft_config: dict[str, Any] | None = None
    """The adapter's config, as it was used."""
    benchmark_config: dict[str, Any] | None = None
    """The settings, as they were used."""

    @property
    def overrides_the_adapter(self) -> bool:
        """Whether the command line changed or replaced the folder's adapter."""
        replaced = {"adapter_id", "gguf_adapter"}.intersection(self.overridden_settings or ())
        return bool(replaced or self.overridden_adapter_fields)

    @property
    def unswept_name(self) -> str | None:
        return self.sweep.experiment if self.sweep else self.experiment_name


class Parameters(Section):
    """Counts of parameters. Tied weights count once, and a 4-bit weight counts as one."""

    base_params: int | None = None
    """Those of the base, without the adapter."""
    trainable_params: int | None = None
    total_params: int | None = None
    param_ratio: float | None = None
    """`trainable_params` over `total_params`."""


class ModelSize(Section):
    """The size of the base's tensors and of the adapter's, as they are stored."""

    base_model_size_mb: float | None = None
    adapter_size_mb: float | None = None
    base_model_bytes: int | None = None
    adapter_bytes: int | None = None


class EngineInfo(Section):
    """What ran the models."""

    name: str
    version: str | None = None
    flags: list[str] | None = None
    """The flags with which the run started vLLM. The value of any key is hidden."""


class ModelFacts(Section):
    """What was loaded."""

    engine: EngineInfo | None = None
    model_id: str | None = None
    model_revision: str | None = None
    """The base's commit on the hub."""
    base_weights: Literal["pretrained", "random"] | None = None
    adapter_weights: Literal["trained", "fresh"] | None = None
    """A `fresh` adapter is untrained. It takes the time of a trained one."""
    adapter_revision: str | None = None
    attn_implementation: str | None = None
    parameters: Parameters = Parameters()
    model_size: ModelSize = ModelSize()
    base_dtypes: list[str] | None = None
    adapter_dtypes: list[str] | None = None
    adapted_modules: list[str] | None = None
    """The names of the modules that the adapter changes."""


class MetaInfo(ModelFacts):
    """The models and the software."""

    package_info: dict[str, str | None] = {}
    """Each package's version, with hashes for a checkout.

    `adapterbench-method` is the version of the method that measured.
    """
    system_info: dict[str, str | None] = {}


class Result(Section):
    """A result file. It is a superset of the format of PEFT's text generation benchmark.

    Times are in seconds, and memory is in MiB. What was not measured is `null`. Keys are added
    within a version, and read as `null` or empty in a file that lacks them. In the keys, an "arm"
    is a model under comparison, such as `base`, `adapter` or `merged`.

    A success on the branch `main` goes to `results/`, and a failure there to `cancelled_results/`.
    A cancelled run always goes there too. All else goes to `temporary_results/`, as does any run
    with `--set` or `--sweep`. An earlier file of the same name is kept there with its timestamp.
    The file is `NAME.json`, or `NAME.COMMAND.json` for a command such as `ship`. While a run lasts,
    `NAME.running.json` holds what is known so far.
    """

    schema_version: int = SCHEMA_VERSION
    headline: dict[str, Overhead] = Field(default_factory=dict)
    """Each model's overall overhead."""
    run_info: RunInfo
    explanation: Explanation | None = None
    """The figures of `explain`."""
    serving: Serving | None = None
    """The figures of `serving`."""
    comparison: Comparison | None = None
    """The figures of `compare`."""
    shipping: Shipping | None = None
    """The figures of `ship`."""
    calibration: Calibration | None = None
    """The figures of `calibrate`, which saves no file."""
    versions: Versions | None = None
    """The figures of `versions`."""
    bisection: Bisection | None = None
    """The figures of `bisect`."""
    training: Training | None = None
    """The figures of `training`, or of a command with `--training`."""
    fit: Fit | None = None
    """The predictions of `fit`."""
    verification: Verification | None = None
    """The verdict of `verify`."""
    concurrency: list[UnderLoad] | None = None
    """A server's figures under load."""
    highest_rates: list[HighestRate] | None = None
    """The highest rate at which each model holds `latency_target`."""
    enabling_lora: Enabling | None = None
    """What it costs a server to have LoRA on."""
    generation_info: GenerationInfo = GenerationInfo()
    meta_info: MetaInfo = MetaInfo()

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")
