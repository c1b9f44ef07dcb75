"""The tasks. Each is a `Workload`: it loads the base, prepares the inputs and runs a model on them.

Start at `interface.py`, and then read `text_generation.py`. `WORKLOADS` names the class of each
task, and the other files hold what those classes build on.

A run is made of steps, such as one for each token. Each step belongs to a phase (encoder, prefill,
decode), and one or more phases make a stage. On a CPU, a long step may be cut into slices.
"""

from collections.abc import Iterator

from adapterbench.engines.transformers.tasks.forward import Forward
from adapterbench.engines.transformers.tasks.image_text_to_text import ImageTextToText
from adapterbench.engines.transformers.tasks.interface import Workload
from adapterbench.engines.transformers.tasks.seq2seq import Seq2Seq
from adapterbench.engines.transformers.tasks.speech_to_text import SpeechToText
from adapterbench.engines.transformers.tasks.text_generation import TextGeneration
from adapterbench.engines.transformers.tasks.text_to_image import TextToImage
from adapterbench.experiment.experiment import Experiment
from adapterbench.settings.layers import origin
from adapterbench.worker.devices import Device

WORKLOADS: dict[str, type[Workload]] = {
    "text-generation": TextGeneration,
    "seq2seq": Seq2Seq,
    "image-text-to-text": ImageTextToText,
    "speech-to-text": SpeechToText,
    "forward": Forward,
    "text-to-image": TextToImage,
}


def load_workload(experiment: Experiment, device: Device) -> Workload:
    return WORKLOADS[experiment.settings.task](experiment, device)


def idle_settings(workload: Workload) -> Iterator[str]:
    """Yields a warning for each setting that was chosen, but has no effect in this task.

    A suite's defaults get no warning, since they may well hold another task's settings.
    """
    experiment = workload.experiment
    of_some_task = {key for each in WORKLOADS.values() for key in each.task_settings}
    for key in sorted(of_some_task - set(workload.settings_in_use())):
        layer = origin(experiment.layers, key)
        if experiment.chose(key) and layer.folder != experiment.root:
            yield f"{layer.source}: {key}: has no effect on this model and task. Remove it."
