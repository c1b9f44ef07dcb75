"""What `versions` and `bisect` share in the parent process.

`VersionRun` measures one experiment under two copies of PEFT. The functions help either command to
load and check its experiments, and to name and describe its one result.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from adapterbench.commands.versions.events import SIDES, Order, Unimportable
from adapterbench.commands.versions.sources import Source
from adapterbench.experiment.arms import ADAPTER
from adapterbench.experiment.engine import engine_of
from adapterbench.experiment.experiment import Experiment
from adapterbench.experiment.methods import FURTHER_METHODS, methods_in
from adapterbench.experiment.training import TASKS
from adapterbench.runner import run_worker
from adapterbench.schema.events import Event, Failure, Measurements, Progress, Report
from adapterbench.schema.result import MetaInfo, ModelFacts, Result
from adapterbench.schema.sections import Hardware
from adapterbench.stats.samples import BASE

_JOB = "adapterbench.commands.versions.passes:versions"


@dataclass
class VersionRun:
    """Holds the measurements of one experiment under two copies of PEFT.

    It may take several workers, whose samples add up.
    """

    experiment: Experiment
    sources: Sequence[Source]
    measured: Measurements = field(default_factory=Measurements)
    failure: Failure | None = None
    finished: bool = False

    def __post_init__(self) -> None:
        self.experiment = self.experiment.with_long_budget()

    @property
    def for_the_worker(self) -> Experiment:
        """The experiment as the worker gets it, with one arm for each copy of PEFT."""
        adapter = replace(self.experiment.preset(ADAPTER), deferred=True)
        arms = [
            replace(adapter, name=side, peft=str(source.package.parent))
            for side, source in zip(SIDES, self.sources, strict=True)
        ]
        return replace(self.experiment.changed(energy="off"), adapter=None, study_arms=arms)

    @property
    def timed_s(self) -> float:
        return sum(g.total(side) for g in self.measured.generations for side in SIDES)

    def sample(self, order: Order, share: float, title: str, report: Report, verbose: bool) -> None:
        """Runs one worker for `share` of the experiment's time budget, and keeps its events."""

        def relay(event: Event) -> None:
            self.measured.add(event)
            if isinstance(event, Progress):
                report(replace(event, about=title))
            elif isinstance(event, Hardware | ModelFacts):
                report(event)

        relay(Progress("start"))
        budget = self.experiment.settings.time_budget_s
        timeout = self.experiment.settings.timeout_s
        experiment = self.for_the_worker.changed(
            time_budget_s=share * budget if budget else budget,
            timeout_s=max(share, 1) * timeout if timeout else timeout,
        )
        order = replace(
            order,
            outputs=order.outputs and experiment.settings.quality,
            earlier=list(self.measured.generations),
        )
        self.failure = run_worker(_JOB, replace(experiment, options=order), relay, verbose)
        self.finished = True


def import_error(event: Unimportable, sources: Sequence[Source]) -> str:
    """Returns the message for a copy of PEFT that does not import."""
    return f"{sources[SIDES.index(event.side)].given}: does not import: {event.reason}"


def why_not_comparable(experiment: Experiment, training: bool = False) -> str | None:
    """Returns why an experiment cannot run under two copies of PEFT, or None if it can."""
    if experiment.adapter is None:
        return "it has no adapter, so it runs none of PEFT"
    if not engine_of(experiment).supports("versions"):
        return "its engine is a server, which runs none of PEFT"
    if training and experiment.settings.task not in TASKS:
        return f"training does not take the task {experiment.settings.task}"
    if experiment.settings.torch_compile and not training:
        return "torch_compile is on, and both sides would share the compiler's caches"
    return None


def idle_here(experiment: Experiment, command: str) -> list[str]:
    """Returns a warning for each setting that the user chose and that `command` ignores."""
    keys = (key for key in ("arms", "energy") if experiment.chose(key))
    return [f"{key} has no effect on {command}." for key in keys]


def standing_for(experiments: Sequence[Experiment], command: str, name: str) -> Experiment:
    """Returns the experiment under whose name the whole command is locked, recorded and saved."""
    first = experiments[0]
    devices = {experiment.settings.device for experiment in experiments}
    return replace(
        first.changed(device=devices.pop() if len(devices) == 1 else "auto"),
        name=name,
        command=command,
        adapter=None,
        folder=None,
        warnings=[],
        study_arms=[first.preset(BASE)],
    )


def describe_as_whole(result: Result, models: Iterable[str | None]) -> None:
    """Removes from `meta_info` what holds only for the last worker, or for the installed PEFT."""
    meta = result.meta_info
    names = sorted({model for model in models if model})
    packages = {key: v for key, v in meta.package_info.items() if not key.startswith("peft-")}
    if len(names) > 1:
        meta = MetaInfo(model_id=f"{len(names)} models", system_info=meta.system_info)
    result.meta_info = meta.model_copy(update={"package_info": packages})


@contextmanager
def knowing_the_methods_of(sources: Iterable[Source]) -> Iterator[None]:
    """Accepts the methods of these copies of PEFT within the block.

    An experiment may use a method that the installed PEFT lacks.
    """
    methods = frozenset(method for source in sources for method in methods_in(source.package))
    token = FURTHER_METHODS.set(methods)
    try:
        yield
    finally:
        FURTHER_METHODS.reset(token)
