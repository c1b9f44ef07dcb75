"""The peak of tensor memory and its parts. It counts real and fake tensors alike."""

from collections.abc import Sequence

from torch import Tensor, nn

from adapterbench.worker.arms.trainee import BACKWARD, OPTIMIZER, Trainee
from adapterbench.worker.operators import LiveTensors, Operation, Watching
from adapterbench.worker.tensors import size_in_bytes, tensors_of, text_config
from adapterbench.worker.timing.turns import AfterEachStep

Parts = dict[str, int]
"""The bytes of each part, which add up to the peak."""


class TensorPeak:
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
