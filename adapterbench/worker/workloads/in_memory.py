"""A base that is in memory already, in place of its files."""

import copy
from collections.abc import Sequence
from typing import Any

from transformers import AutoConfig, AutoTokenizer

from adapterbench.errors import InputError
from adapterbench.experiment import Experiment
from adapterbench.worker.arms.sharing import shared_copy
from adapterbench.worker.devices import Device
from adapterbench.worker.workloads.pretrained import Checkpoint


class InMemory(Checkpoint):
    def __init__(self, experiment: Experiment, base: Any, processor: Any) -> None:
        self.experiment = experiment
        self.revision = getattr(base.config, "_commit_hash", None)
        self._base = base
        # A tokenizer keeps the padding and truncation of its last call, so this uses a copy.
        self._processor = copy.deepcopy(processor)

    def load(self, auto_class: Any, **arguments: Any) -> Any:
        if auto_class is AutoConfig:
            config = copy.deepcopy(self._base.config)
            config.architectures = [type(self._base).__name__]
            return config
        part = _PARTS.get(auto_class.__name__, "")
        found = getattr(self._processor, part, self._processor)
        is_tokenizer = hasattr(found, "encode")
        wants_tokenizer = auto_class is AutoTokenizer
        if found is None or is_tokenizer != wants_tokenizer:
            raise InputError(
                f"tokenizer: {self.experiment.settings.task} needs the model's "
                f"{part.replace('_', ' ') or 'processor'}. Pass that, or a processor that holds it."
            )
        return found

    def load_model(
        self,
        auto_class: Any,
        device: Device,
        quantized: bool,
        config: Any = None,
        may_lack: Sequence[str] = (),
    ) -> Any:
        return shared_copy(self._base)


_PARTS = {
    "AutoTokenizer": "tokenizer",
    "AutoImageProcessor": "image_processor",
    "AutoFeatureExtractor": "feature_extractor",
}
