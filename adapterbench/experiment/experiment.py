"""An experiment with its files read, as it is handed to the worker process that measures it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from adapterbench.data.attachments import Attachment
from adapterbench.data.prompts import Example, PromptSet
from adapterbench.errors import InputError
from adapterbench.experiment.adapter import AdapterSpec
from adapterbench.experiment.arms import ADAPTER, ArmSpec, preset
from adapterbench.schema.result import Git
from adapterbench.settings.config import BenchmarkConfig
from adapterbench.settings.layers import Layer, origin
from adapterbench.settings.scoring import ScoringOptions
from adapterbench.settings.servers import ServerOptions
from adapterbench.stats.samples import BASE

_ANSWERING_TASKS = ("text-generation", "seq2seq", "forward")
_Options = TypeVar("_Options")
# A plain run times the base, the adapter and the merged adapter.
_ARMS_OF_A_RUN = 3
_LONG_BUDGET_S = 95.0
LIMITS = ("num_inference_runs", "time_budget_s", "timeout_s")
"""The settings that --longer multiplies."""


@dataclass(frozen=True)
class Experiment:
    name: str
    root: Path
    """The suite's folder."""
    settings: BenchmarkConfig
    layers: Sequence[Layer]
    """The sources of the settings. The packaged defaults come first."""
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
    """The sample of the data set on which the answers are scored."""
    unanswered: Sequence[Example] = ()
    answered_share: float | None = None
    """A sample of a data set that has no answers. With a scorer, these become the examples."""
    data_file: Path | None = None
    """The user's local file that the prompts and examples come from."""
    scoring: ScoringOptions = field(default_factory=ScoringOptions)
    keeps_text: bool = False
    """Whether the user lets the text of an untracked data file into the saved result."""
    general_text: str | None = None
    """The user's own text, on which forgetting is measured."""
    command: str = "run"
    study_arms: Sequence[ArmSpec] = ()
    """A study's arms, which replace those that the settings name."""
    options: object = None
    """What a study's command line gave, in a class of that study. Read it with `options_as`."""
    checkpoint: Any = field(default=None, compare=False)
    """Stands in for the base's files, where the model is in memory."""
    gguf_model: Path | None = None
    why_no_forms: str | None = None
    """Why the engine cannot run the adapter in another form, such as merged, if it cannot."""
    server: ServerOptions = field(default_factory=ServerOptions)
    longer_by: int = 1
    """The N of --longer, by which the settings have been multiplied."""
    is_in_a_suite: bool = False
    command_line: Sequence[str] = ()
    """The arguments that measure it again, if it was the only experiment of a command line."""
    trains: bool = False
    """Whether the arms take training steps. One with no adapter then trains all its weights."""

    @property
    def arms(self) -> Sequence[ArmSpec]:
        """The models under comparison. The base comes first."""
        return self.study_arms or [self.preset(name) for name in (BASE, *self.settings.arms)]

    @property
    def members(self) -> list[str]:
        """The names of the experiments that this one joins, if several are timed together."""
        return list(dict.fromkeys(arm.member for arm in self.study_arms if arm.member))

    @property
    def subject(self) -> str | None:
        """The name of the arm that has the experiment's own adapter, if there is one."""
        return ADAPTER if self.adapter else None

    @property
    def adapters(self) -> list[AdapterSpec]:
        if self.adapter:
            return [self.adapter]
        return [arm.adapter for arm in self.study_arms if arm.adapter]

    @property
    def overridden(self) -> bool:
        """Whether the user gave any settings directly, as with `--set`, rather than in a file."""
        return any(layer.folder is None for layer in self.layers)

    @property
    def overridden_keys(self) -> set[str]:
        return {key for layer in self.layers if layer.folder is None for key in layer.values}

    @property
    def input_count(self) -> int:
        return sum(map(len, [*self.prompts.values(), *self.attachments.values()]))

    def options_as(self, kind: type[_Options]) -> _Options:
        assert isinstance(self.options, kind), f"{self.command} has no {kind.__name__}"
        return self.options

    @property
    def scores_answers(self) -> bool:
        """Whether the arms are to be scored on answers, so that a gate may insist on marks."""
        settings = self.settings
        applies = settings.task in _ANSWERING_TASKS and not (settings.untrained or self.trains)
        return bool(self.examples) and settings.quality and applies

    def scored_with(self, scoring: ScoringOptions) -> "Experiment":
        """Returns the experiment with these options, or raises if there is nothing to score."""
        scored = replace(self, scoring=scoring, unanswered=())
        if scoring.scorer and not self.examples:
            scored = replace(scored, examples=self.unanswered, answered_share=None)
        if scoring.flags and not scored.scores_answers:
            raise InputError(
                f"{scoring.flags[0]}: {self.name} scores no answers. That needs a data set with "
                "answers (--set dataset=FILE), quality on, a pretrained base that reads text, and "
                "no --training."
            )
        target = scoring.outputs_file
        if target and self.data_file and target.path.resolve() == self.data_file.resolve():
            raise InputError("--save-outputs: that is the data set itself. Name another file.")
        return scored

    def preset(self, name: str) -> ArmSpec:
        """Returns the arm that a name in the setting `arms` stands for."""
        return preset(name, self.settings, self.adapter, self.why_no_forms)

    def changed(self, **settings: Any) -> "Experiment":
        """Returns a copy with other settings. They are not validated, and count as no override."""
        return replace(self, settings=self.settings.model_copy(update=settings))

    def with_long_budget(self) -> "Experiment":
        """Returns the experiment with the long time budget, unless the user chose a budget.

        The default budget is for a plain run. A study needs longer, and so do arms that take turns
        by whole generations.
        """
        if self.was_given("time_budget_s"):
            return self
        return self.changed(time_budget_s=_LONG_BUDGET_S)

    def longer(self, factor: int) -> "Experiment":
        """Returns the same work with `factor` times the samples. That is no override."""
        settings = self.settings
        limits = {key: factor * value for key in LIMITS if (value := getattr(settings, key))}
        return replace(self.changed(**limits), longer_by=factor)

    @property
    def is_timed_in_steps(self) -> bool:
        """Whether each step is a sample. Otherwise a whole generation is one."""
        return self.settings.engine == "transformers" and self.settings.pairing == "step"

    @property
    def is_timed_by_need(self) -> bool:
        """Whether it is timed until it can be ranked, as in a suite that sets no length itself."""
        lengths = ("time_budget_s", "num_inference_runs", "precision_pct")
        has_own_length = any(map(self.was_given, lengths))
        return self.is_in_a_suite and self.is_timed_in_steps and not has_own_length

    def budget_factor(self, arms: int) -> float:
        """Returns the factor by which a study's budget and timeout grow with its number of arms.

        Each arm is then timed as often as in a plain run.
        """
        if self.study_arms and self.command != "run":
            return max(arms / _ARMS_OF_A_RUN, 1)
        return 1

    def chose(self, key: str) -> bool:
        """Checks whether a setting differs from the packaged default."""
        return bool(getattr(self.settings, key) != self.layers[0].values[key])

    def was_given(self, key: str) -> bool:
        """Checks whether the user gave a setting, even if its value is the default one."""
        is_from_defaults = origin(self.layers, key).folder in (self.layers[0].folder, self.root)
        return self.chose(key) or not is_from_defaults

    def error(self, key: str, problem: str) -> InputError:
        """Returns an error about a setting, which names the file or the option that gave it."""
        return InputError(f"{origin(self.layers, *key.split('.')).source}: {key}: {problem}")
