"""An experiment, as the worker gets it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from adapterbench.errors import InputError
from adapterbench.experiment.adapter import AdapterSpec
from adapterbench.experiment.arms import ADAPTER, ArmSpec, preset
from adapterbench.experiment.attachments import Attachment
from adapterbench.experiment.engines import Engine, engine_named
from adapterbench.experiment.layers import Layer, origin
from adapterbench.experiment.prompts import Example, PromptSet
from adapterbench.experiment.servers import ServerOptions
from adapterbench.experiment.settings import BenchmarkConfig
from adapterbench.schema.run import Git
from adapterbench.stats.samples import BASE

_ARMS_OF_A_RUN = 3
_LONG_BUDGET_S = 95.0


@dataclass(frozen=True)
class Experiment:
    name: str
    root: Path
    settings: BenchmarkConfig
    layers: Sequence[Layer]
    model: str
    """What to load: a hub id, or the absolute path of a folder."""
    prompts: PromptSet
    adapter: AdapterSpec | None
    warnings: Sequence[str] = ()
    trust_remote_code: bool = False
    sweep: tuple[str, Mapping[str, Any]] | None = None
    """The name of the experiment that this is a point of, and the point's values."""
    attachments: Mapping[str, Sequence[Attachment]] = field(default_factory=dict)
    loading: tuple[float, float] | None = field(default=None, compare=False)
    """The seconds that reading the inputs took, and this process's peak MiB by then."""
    folder: Path | None = None
    git: Git | None = None
    """The suite's branch and commit when the folder was read, if the run starts only later."""
    examples: Sequence[Example] = ()
    """The sample of the data set on which the answer loss is taken."""
    general_text: str | None = None
    """The user's own, on which forgetting is taken."""
    command: str = "run"
    study_arms: Sequence[ArmSpec] = ()
    """In place of those that the settings name."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """What a study's analysis needs of its command line."""
    checkpoint: Any = field(default=None, compare=False)
    """Stands in for the base's files, where the model is in memory."""
    gguf_model: Path | None = None
    server: ServerOptions = field(default_factory=ServerOptions)
    trains: bool = False
    """Whether the arms take training steps. One with no adapter then trains all its weights."""

    @property
    def arms(self) -> Sequence[ArmSpec]:
        """The base comes first."""
        return self.study_arms or [self.preset(name) for name in (BASE, *self.settings.arms)]

    @property
    def engine(self) -> Engine:
        return engine_named(self.settings.engine)

    @property
    def members(self) -> list[str]:
        """The names of the experiments that this one joins, if it stands for a group."""
        return list(dict.fromkeys(arm.member for arm in self.study_arms if arm.member))

    @property
    def subject(self) -> str | None:
        """The arm of the experiment's own adapter."""
        return ADAPTER if self.adapter else None

    @property
    def adapters(self) -> list[AdapterSpec]:
        if self.adapter:
            return [self.adapter]
        return [arm.adapter for arm in self.study_arms if arm.adapter]

    @property
    def overridden(self) -> bool:
        return any(layer.folder is None for layer in self.layers)

    @property
    def overridden_keys(self) -> set[str]:
        return {key for layer in self.layers if layer.folder is None for key in layer.values}

    @property
    def input_count(self) -> int:
        return sum(map(len, [*self.prompts.values(), *self.attachments.values()]))

    def preset(self, name: str) -> ArmSpec:
        return preset(name, self.settings, self.adapter)

    def changed(self, **settings: Any) -> "Experiment":
        return replace(self, settings=self.settings.model_copy(update=settings))

    def with_long_budget(self) -> "Experiment":
        """The default budget is for a plain run. A study needs longer, and so do whole runs."""
        key = "time_budget_s"
        by_default = origin(self.layers, key).folder in (self.layers[0].folder, self.root)
        if by_default and not self.chose(key):
            return self.changed(time_budget_s=_LONG_BUDGET_S)
        return self

    def longer(self, factor: int) -> "Experiment":
        """The same work, sampled for longer. That is no override."""
        budget, timeout = self.settings.time_budget_s, self.settings.timeout_s
        return self.changed(
            time_budget_s=budget and factor * budget, timeout_s=timeout and factor * timeout
        )

    def budget_factor(self, arms: int) -> float:
        """A study's budget and timeout grow with its arms, to time each as often as in a run."""
        return max(arms / _ARMS_OF_A_RUN, 1) if self.study_arms and self.command != "run" else 1

    def chose(self, key: str) -> bool:
        """Whether a setting differs from the packaged default."""
        return bool(getattr(self.settings, key) != self.layers[0].values[key])

    def error(self, key: str, problem: str) -> InputError:
        """Blames a setting, in the file that gave it."""
        return InputError(f"{origin(self.layers, *key.split('.')).source}: {key}: {problem}")
