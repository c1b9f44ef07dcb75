"""Times real optimizer steps in lockstep, after weighing each arm alone."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from adapterbench.engines.transformers.arms import Arm
from adapterbench.engines.transformers.arms.sharing import checksum
from adapterbench.engines.transformers.arms.trainee import (
    BACKWARD,
    OPTIMIZER,
    Trainee,
    owning_what_it_trains,
    trainable_copy,
)
from adapterbench.engines.transformers.operators import LiveTensors, Operation, Watching
from adapterbench.engines.transformers.passes.bench import Bench, set_up
from adapterbench.engines.transformers.tasks.training_data import STEP
from adapterbench.engines.transformers.tensors import (
    count_parameters,
    size_in_bytes,
    storage_of,
    tensors_of,
    text_config,
)
from adapterbench.errors import InputError, first_line, is_out_of_memory
from adapterbench.experiment.experiment import Experiment
from adapterbench.files import MIB
from adapterbench.schema.events import (
    MemorySuspect,
    OutOfMemory,
    Progress,
    Report,
    Skipped,
    TrainingWeighed,
)
from adapterbench.schema.training import TrainingMemory
from adapterbench.worker.timing.loop import Lineup, time_arms
from adapterbench.worker.timing.rule import ROUNDS_FOR_AN_INTERVAL, StoppingRule
from adapterbench.worker.timing.turns import AfterEachStep, Request, StepCallbacks, Turns

_GIB = 2**30

Parts = dict[str, int]
"""The bytes of each part of a step's memory, such as gradients. They add up to the peak."""


class Learner:
    """An arm, its trainee, and what its weights were before training."""

    def __init__(self, arm: Arm, bench: Bench) -> None:
        self.arm = arm
        self._bench = bench
        settings = bench.experiment.settings
        arm.activate()
        self.trainee = Trainee(owning_what_it_trains(trainable_copy(arm, settings)), settings)
        self._trainable_before, self._frozen_before = self._checksums()

    def step(self, request: Request, callbacks: StepCallbacks) -> float:
        self.arm.activate()
        loss = float(self.trainee.step(request.payload, callbacks))
        if not math.isfinite(loss):
            raise self._bench.experiment.error(
                "dtype", f"the loss of {self.arm.name} is not finite. Use bfloat16 or float32."
            )
        return loss

    def weigh(self) -> TrainingMemory:
        """Takes two steps, and returns their peak memory and the size of a checkpoint."""
        device = self._bench.device
        trainee = self.trainee
        self.arm.activate()
        parts = weigh_first_step(trainee, self._bench.requests[STEP][0].payload)
        # A GPU's allocator also sees the scratch space inside kernels. What libraries keep from a
        # first step, as cuBLAS does, must not be billed to the arm that happened to come first.
        device.reset_peak()
        at_rest, _ = device.usage() or (0, 0)
        self.step(self._bench.requests[STEP][1], StepCallbacks())
        counted = parts["gradients"] + parts["logits"] + parts["activations"]
        peak, _ = device.peak() or (0, 0)
        unseen = peak - at_rest - counted
        parts["activations"] += parts.pop("logits") + max(unseen, 0)
        saved = trainee.checkpoint_bytes()
        return TrainingMemory(
            peak_memory_mb=round(sum(parts.values()) / MIB, 3),
            memory={name: round(size / MIB, 3) for name, size in parts.items()},
            trainable_params=count_parameters(trainee.trainable.values()),
            checkpoint_mb=round(saved / MIB, 4),
            checkpoint_with_optimizer_mb=round((saved + parts["optimizer_state"]) / MIB, 4),
        )

    def require_training(self) -> None:
        trainable, _ = self._checksums()
        if trainable == self._trainable_before:
            raise InputError(
                f"No trainable weight of {self.arm.name} moved, so its steps train nothing. Check "
                "that the loss depends on the modules that it adapts."
            )

    def require_frozen_weights(self) -> None:
        _, frozen = self._checksums()
        if frozen != self._frozen_before:
            raise RuntimeError(f"frozen weights of {self.arm.name} changed, so the run is void")

    def _checksums(self) -> tuple[list[int], list[int]]:
        """Returns the checksums of the trainable weights, and those of the frozen ones."""
        frozen = (p for p in self.trainee.model.parameters() if not p.requires_grad)
        # A method that parametrizes a weight while it runs leaves them in another order.
        return checksum(self.trainee.trainable.values()), sorted(checksum(frozen))


def measure_training(experiment: Experiment, report: Report) -> None:
    """Weighs each arm but the base, and then times those that could take a training step."""
    with set_up(experiment, report) as bench, torch.enable_grad():
        learners: list[Learner] = []
        peaks: dict[str, float] = {}
        for arm in bench.arms[1:]:
            report(Progress("memory"))
            report(MemorySuspect(arm.name))
            refusal = None if arm.adapted else _why_no_full_fine_tuning(arm, bench)
            if refusal:
                report(refusal)
            elif admitted := _admit(arm, bench, report):
                learner, memory = admitted
                learners.append(learner)
                peaks[arm.name] = memory.peak_memory_mb or 0
                report(TrainingWeighed(arm.name, memory))
        if not learners:
            raise InputError("No model could take a training step.")
        report(MemorySuspect(max(peaks, key=peaks.__getitem__)))
        time_steps(bench, learners, StoppingRule.of(experiment, len(learners)), report)


def time_steps(
    bench: Bench, learners: Sequence[Learner], rule: StoppingRule, report: Report
) -> None:
    """Times the learners' optimizer steps in lockstep. The output of a step is its loss."""

    def start(names: Sequence[str], request: Request) -> dict[str, Turns]:
        timer = bench.timer.watching_threads()
        return {
            each.arm.name: timer.start(partial(each.step, request), each.arm.activate)
            for each in learners
        }

    _require_own_weights(learners)
    arms = [learner.arm.spec for learner in learners]
    lineup = Lineup(
        experiment=bench.experiment,
        arms=arms,
        start=start,
        scheduler=bench.scheduler,
        device=bench.device,
        allowance=bench.allowance,
    )
    for _ in range(bench.experiment.settings.warmup_runs):
        report(Progress("warm_up"))
        lineup.run(bench.requests[STEP][-1])
    time_arms(lineup, bench.requests, replace(rule, least_rounds=ROUNDS_FOR_AN_INTERVAL), report)
    for learner in learners:
        learner.require_frozen_weights()


def _admit(arm: Arm, bench: Bench, report: Report) -> tuple[Learner, TrainingMemory] | None:
    """Returns an arm's learner and its memory, or None for an optional arm that cannot train."""
    try:
        learner = Learner(arm, bench)
        memory = learner.weigh()
        learner.require_training()
    except Exception as error:
        if is_out_of_memory(error) or not (arm.spec.optional or arm.adapted):
            raise
        problem = f"{arm.name} cannot take a training step: {first_line(error)}"
        if bench.experiment.settings.gradient_checkpointing:
            problem += " Try it without gradient_checkpointing."
        if not arm.spec.optional:
            if isinstance(error, InputError):
                raise
            raise InputError(problem) from error
        report(Skipped(arm.name, problem))
        return None
    return learner, memory


def _why_no_full_fine_tuning(arm: Arm, bench: Bench) -> Skipped | None:
    """Returns the event that says why all the arm's weights cannot be trained, or else None."""
    weights = list(arm.model.parameters())
    if any(not weight.is_floating_point() or hasattr(weight, "quant_state") for weight in weights):
        return Skipped(arm.name, "a quantized base cannot be trained")
    if any(weight.dtype == torch.float16 for weight in weights):
        return Skipped(arm.name, "float16 weights overflow in training. Use bfloat16 or float32")
    # It needs its own weights and their gradients, and AdamW adds two moments.
    copies = 4 if bench.experiment.settings.optimizer.startswith("adamw") else 2
    needed = copies * size_in_bytes(weights) / _GIB
    free = bench.device.free_bytes() / _GIB
    if needed > free:
        why = f"it needs over {needed:.1f} GiB beside the other models, and {free:.1f} are free"
        return OutOfMemory(arm.name, why)
    return None


def _require_own_weights(learners: Sequence[Learner]) -> None:
    """Checks that no learner trains a weight which it shares with another."""
    for one in learners:
        trained = set(map(storage_of, one.trainee.trainable.values()))
        for other in learners:
            if other is one:
                continue
            if trained.intersection(map(storage_of, tensors_of(other.trainee.model))):
                raise RuntimeError(f"{one.arm.name} would train weights of {other.arm.name}")


def weigh_first_step(trainee: Trainee, batches: Sequence[dict[str, Tensor]]) -> Parts:
    """Takes the first training step, and returns the parts of the peak of every later one.

    A later step begins with the state that the first one leaves.
    """
    watch = TensorPeak(trainee.model)
    peaks: dict[str, int] = {}
    gradients = 0

    def after(phase: str) -> None:
        nonlocal gradients
        peaks[phase] = watch.live.peak
        if phase == BACKWARD:
            gradients = size_in_bytes(trainee.gradients().values())

    with Watching(watch.note):
        trainee.step(batches, AfterEachStep(after))
    peak = max(peaks[BACKWARD] + watch.live.now, peaks[OPTIMIZER])
    return watch.parts(peak, gradients=gradients, optimizer_state=trainee.optimizer_bytes())


class TensorPeak:
    """Follows the bytes in live tensors during a step, and those in logits among them."""

    def __init__(self, model: nn.Module) -> None:
        self.live = LiveTensors()
        self._logits = LiveTensors()
        self._weights = size_in_bytes(tensors_of(model))
        self._vocabulary = (getattr(text_config(model), "vocab_size", None),)

    def note(self, operation: Operation) -> None:
        self.live.note(operation)
        # A tensor counts as logits if its last dimension is the size of the vocabulary.
        logits = [tensor for tensor in operation.written if tensor.shape[-1:] == self._vocabulary]
        if logits:
            self._logits.note(operation._replace(written=logits))

    def parts(self, peak: int, **known: int) -> Parts:
        """Returns the weights, and `peak` split into the known parts, logits and activations.

        The parts do not all peak at once, so the activations are what the others leave.
        """
        parts = {"weights": self._weights}
        for name, size in {**known, "logits": self._logits.peak, "activations": peak}.items():
            parts[name] = min(size, peak)
            peak -= parts[name]
        return parts
