"""Loads the base and builds the arms, so that they are ready to be measured."""

import logging
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
import transformers

from adapterbench.engines.transformers import tensors
from adapterbench.engines.transformers.arms import Arm, ArmBuilder
from adapterbench.engines.transformers.arms.quantizer import admit_bitsandbytes
from adapterbench.engines.transformers.arms.sharing import checksum
from adapterbench.engines.transformers.passes.compilation import compile_arm
from adapterbench.engines.transformers.passes.highwater import Reading, read
from adapterbench.engines.transformers.passes.memory import log_memory, report_loading, staged
from adapterbench.engines.transformers.passes.meters import Meter, open_meter
from adapterbench.engines.transformers.passes.untimed import Rehearsals, admit, skipping
from adapterbench.engines.transformers.tasks import idle_settings, load_workload
from adapterbench.engines.transformers.tasks.interface import Workload
from adapterbench.engines.transformers.tasks.training_data import training_requests
from adapterbench.experiment.arms import ArmSpec
from adapterbench.experiment.experiment import Experiment
from adapterbench.files import MIB
from adapterbench.schema.events import Event, MemoryRead, Note, Progress, Report
from adapterbench.schema.result import EngineInfo, ModelFacts, ModelSize, Parameters
from adapterbench.stats.energy import Window
from adapterbench.stats.estimate import Allowance
from adapterbench.storage.allowances import load_allowance
from adapterbench.worker.devices import Device, open_device, unseen_card
from adapterbench.worker.process import is_worker
from adapterbench.worker.timing.in_process import InProcess
from adapterbench.worker.timing.lockstep import SHORTEST_TURN_S, Scheduler
from adapterbench.worker.timing.turns import Requests


class Scales(Protocol):
    def read(self, process_peak: Reading, report: Report) -> Sequence[Event]:
        """Returns each arm's peaks and memory logs. An arm that fails has none."""


@dataclass
class History:
    """What the passes so far have done and found, as far as a later one needs to know."""

    warm_up_runs: int = 0
    process_peak: Reading = field(default_factory=lambda: Reading(0))
    """The peak of this process during the warm-up, with all arms in it."""
    like_the_base: Collection[str] = ()
    """The arms whose counts of operators, FLOPs and allocated bytes equal the base's."""


@dataclass(frozen=True)
class Bench:
    """Everything that a pass needs: the arms, their inputs, and the instruments."""

    workload: Workload
    arms: list[Arm]
    requests: Requests
    scheduler: Scheduler
    timer: InProcess
    meter: Meter
    loading: Window
    """What the meter saw while the model loaded."""
    scales: Scales | None
    """What weighs each arm in a process of its own, where that can be done."""
    allowance: Allowance
    rehearsals: Rehearsals = field(default_factory=Rehearsals)
    history: History = field(default_factory=History)
    prompts_to_compare: int | None = None
    """On how many prompts of each category the outputs are compared. None means all."""
    base_answers: bool = True
    """Whether the base generates answers too. Its loss on the right ones is taken either way."""

    @property
    def experiment(self) -> Experiment:
        return self.workload.experiment

    @property
    def subject(self) -> Arm:
        """The arm of the experiment's own adapter, or else the base."""
        return next((arm for arm in self.arms if arm.name == self.experiment.subject), self.arms[0])

    @property
    def device(self) -> Device:
        return self.workload.device

    @property
    def prompt_counts(self) -> dict[str, int]:
        return {category: len(group) for category, group in self.requests.items()}

    def inputs_to_compare(self) -> Sequence[Any]:
        """Returns the inputs on which the arms' outputs are compared."""
        chosen = {name: group[: self.prompts_to_compare] for name, group in self.requests.items()}
        return self.workload.evaluation_inputs(chosen)


@dataclass(frozen=True)
class Loaded:
    """The loaded base, the energy meter, and what the meter saw during the loading."""

    workload: Workload
    meter: Meter
    window: Window
    scales: Scales | None = None


def load_base(experiment: Experiment, report: Report) -> Loaded:
    admit_bitsandbytes(experiment)
    device = _open_device(experiment, report)
    report(device.describe())
    meter = open_meter(experiment.settings.energy, device)
    log_memory("start", device, report)
    report_loading(experiment, report)

    report(Progress("load_model"))
    with staged("load_model", "parameters", device, report) as stage, meter.window() as loading:
        workload = load_workload(experiment, device)
        stage.volume = tensors.count_parameters(workload.model.parameters())
    for warning in idle_settings(workload):
        report(Note(warning))
    device.narrow_to({parameter.device for parameter in workload.model.parameters()})
    report(device.describe())
    report(describe_base(workload))
    log_memory("base_model_loaded", device, report)
    return Loaded(workload, meter, loading)


@contextmanager
def set_up(
    experiment: Experiment,
    report: Report,
    only: ArmSpec | None = None,
    loaded: Loaded | None = None,
) -> Iterator[Bench]:
    """Builds the arms and their inputs, and checks afterwards that the base is unchanged.

    With `only`, nothing stays in memory but what that one arm needs, and there is no such check.
    """
    loaded = loaded or load_base(experiment, report)
    settings = experiment.settings
    workload = loaded.workload
    device = workload.device
    workload.is_shared = not only
    base_checksum = None if only else checksum(workload.model.parameters())

    report(Progress("build_arms"))
    arms = _build_arms(workload, only, report)
    with staged("preprocess_dataset", "samples", device, report) as stage:
        requests = prepare(workload, arms, report)
        stage.volume = sum(map(len, requests.values()))

    if only and arms:
        workload.keep_only(arms[0].model)
    allowance = load_allowance(device.describe())
    torch.manual_seed(settings.seed)
    scheduler = Scheduler(settings.pairing, shortest_turn=SHORTEST_TURN_S)
    # Grad mode belongs to the thread, which all greenlets share, so it is set outside them.
    with torch.no_grad(), _quiet_bitsandbytes():
        ready = []
        for arm in arms:
            with skipping(arm.spec, report):
                if arm.spec.compiled:
                    compile_arm(arm, requests, experiment, report)
                ready.append(arm)
        timer = InProcess(device)
        yield Bench(
            workload=workload,
            arms=ready,
            requests=requests,
            scheduler=scheduler,
            timer=timer,
            meter=loaded.meter,
            loading=loaded.window,
            scales=loaded.scales,
            allowance=allowance,
        )
    if base_checksum and checksum(workload.model.parameters()) != base_checksum:
        raise RuntimeError("a model wrote into the base's weights, so the comparison is void")


def prepare(workload: Workload, arms: Sequence[Arm], report: Report) -> Requests:
    """Returns the inputs by category, such that the base and every arm can take them."""
    models = [workload.model, *(arm.model for arm in arms)]
    if workload.experiment.trains:
        return training_requests(workload, models)
    return workload.prepare(models, report)


def _build_arms(workload: Workload, only: ArmSpec | None, report: Report) -> list[Arm]:
    """Returns the arms that could be built.

    An adapter that no arm keeps is freed on return, so that its memory is billed to none.
    """
    experiment = workload.experiment
    builder = ArmBuilder(workload, workload.run, report)
    arms = []
    with_the_base = read(workload.device)

    def attach_and_log(spec: ArmSpec) -> None:
        """Attaches an adapter, and logs memory as if no other member's adapter were there."""
        others = read(workload.device).less(with_the_base)
        builder.attach(spec)
        log = read(workload.device).less(others).as_log("peft_model_loaded")
        report(MemoryRead(log, spec.member))

    if experiment.subject and not only:
        attach_and_log(experiment.preset(experiment.subject))
    specs = [only] if only else experiment.arms
    for spec in specs:
        if spec.skipped or spec.deferred:
            continue
        with skipping(spec, report, is_alone=bool(only)):
            if spec.member and not only and not spec.form_of:
                attach_and_log(spec)
            arms.append(admit(builder.build(spec), workload, report))
    return arms


def describe_base(workload: Workload) -> ModelFacts:
    model = workload.model
    size = tensors.size_in_bytes(tensors.tensors_of(model))
    return ModelFacts(
        engine=EngineInfo(name="transformers", version=transformers.__version__),
        model_id=workload.name,
        model_revision=workload.revision,
        base_weights="random" if workload.experiment.settings.untrained else "pretrained",
        attn_implementation=getattr(tensors.text_config(model), "_attn_implementation", None),
        parameters=Parameters(base_params=tensors.count_parameters(model.parameters())),
        model_size=ModelSize(base_model_bytes=size, base_model_size_mb=round(size / MIB, 4)),
        base_dtypes=tensors.dtypes(model.parameters()),
    )


def _open_device(experiment: Experiment, report: Report) -> Device:
    settings = experiment.settings
    try:
        device = open_device(settings.device, settings.num_threads)
    except LookupError as error:
        raise experiment.error("device", str(error)) from None
    fell_back_to_cpu = settings.device == "auto" and device.kind == "cpu"
    card = unseen_card() if fell_back_to_cpu else None
    if card:
        report(
            Note(
                f"This run uses the CPU: the machine has a {card}, but torch {torch.__version__} "
                "sees no GPU. Install a CUDA build of torch that the driver supports, or set "
                'device to "cpu".'
            )
        )
    if is_worker():
        device.make_current()
    return device


@contextmanager
def _quiet_bitsandbytes() -> Iterator[None]:
    """Silences the warning about casting that each 8-bit layer gives outside float16.

    It would otherwise be logged in every step.
    """
    logger = logging.getLogger("bitsandbytes.autograd._functions")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "MatMul8bitLt: inputs will be cast")
            yield
    finally:
        logger.setLevel(level)
