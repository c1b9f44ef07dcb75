"""What the rest of the program asks of an engine, which is whatever runs the models.

Each engine is a folder in `engines/`, whose `__init__.py` holds an `ENGINE` and imports no torch.
"""

import pkgutil
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from adapterbench.errors import InputError, raise_all, show
from adapterbench.experiment.adapter import AdapterSpec
from adapterbench.experiment.experiment import Experiment
from adapterbench.experiment.implied import Implied
from adapterbench.experiment.sources import Sources
from adapterbench.settings.config import ENGINES
from adapterbench.settings.layers import Layer


class Engine:
    """The base class of engines. A subclass names its `job`, and overrides what differs."""

    job: str
    """What the worker runs: a "module:function" that takes the experiment and a `Report`."""
    label = ""
    """The engine's name in a heading, where the hardware does not imply it."""
    features: Collection[str] = ("run", "compare")
    """The commands that work with it, and "--cluster" if that option does."""
    idle: Sequence[str] = ()
    """The settings that it has no use for."""

    def supports(self, feature: str) -> bool:
        return feature in self.features

    def choose_adapter(
        self, folder: Path, sources: Sources
    ) -> tuple[AdapterSpec, list[str]] | None:
        """Returns an adapter that replaces the folder's, with warnings, or None to use that one."""
        return None

    def implied_task(
        self, adapter: AdapterSpec | None, given: Sequence[Layer], sources: Sources
    ) -> Implied:
        """Returns the task that the base and the adapter imply, if the engine has several."""
        return [], []

    def prepare(self, experiment: Experiment, sources: Sources) -> Experiment:
        """Returns a newly loaded experiment with whatever this engine adds to it."""
        return experiment

    def errors(self, experiment: Experiment) -> Iterator[InputError]:
        """Yields an error for each setting, or field of the adapter, that it cannot obey."""
        yield from ()

    def idle_settings(self, experiment: Experiment) -> Sequence[str]:
        """Returns the settings that have no effect on this experiment."""
        return self.idle

    def allows_a_dry_run(self, experiment: Experiment) -> bool:
        """Returns whether `check` can tell from the files that the adapter fits its base."""
        return True

    def can_reuse_results(self) -> bool:
        """Returns whether a stored result can be known to be current before anything is started."""
        return False

    def group_key(self, experiment: Experiment) -> str | None:
        """Returns a key that is equal for experiments that may share a worker, or else None."""
        return None


def engine_named(name: str) -> Engine:
    folder = name.replace(".", "_")
    engine: Engine = pkgutil.resolve_name(f"adapterbench.engines.{folder}:ENGINE")
    return engine


def engine_of(experiment: Experiment) -> Engine:
    return engine_named(experiment.settings.engine)


def engine_label(name: str) -> str:
    """Returns the engine's label for a heading.

    A stored result may come from an engine that is not installed here, whose name is then used.
    """
    return engine_named(name).label if name in ENGINES else name


def check_engine(experiment: Experiment) -> list[str]:
    """Returns warnings for settings that the engine ignores. Raises for those it cannot obey."""
    engine = engine_of(experiment)
    raise_all(engine.errors(experiment))
    problem = f"has no effect with the engine {show(experiment.settings.engine)}. Remove it."
    chosen = filter(experiment.chose, engine.idle_settings(experiment))
    return [str(experiment.error(key, problem)) for key in chosen]
