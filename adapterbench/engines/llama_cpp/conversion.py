"""Finds or makes the GGUF files of an experiment's base and adapters."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from adapterbench.engines.llama_cpp import beyond_llama_cpp, gguf_files
from adapterbench.engines.servers.prompts import longest_request
from adapterbench.engines.transformers.arms.lora_pairs import lora_pairs
from adapterbench.engines.transformers.arms.refusals import why_not
from adapterbench.engines.transformers.tasks.pretrained import Checkpoint
from adapterbench.engines.transformers.tasks.prompting import Prompter
from adapterbench.engines.transformers.tasks.text_generation import TextGeneration
from adapterbench.errors import InputError, NothingToCompare
from adapterbench.experiment.arms import ArmSpec
from adapterbench.experiment.experiment import Experiment
from adapterbench.files import MIB
from adapterbench.schema.events import AdapterBuilt, Report, SizeMeasured, Skipped
from adapterbench.schema.result import ModelFacts, ModelSize, Parameters
from adapterbench.storage.fingerprint import base_digest
from adapterbench.worker.devices import Device, Meta

_CONVERT_IT_YOURSELF = (
    "Convert it with llama.cpp's scripts, and name the files in gguf_model and gguf_adapter."
)


class Conversion:
    def __init__(self, experiment: Experiment, report: Report) -> None:
        self._experiment = experiment
        self._report = report
        self._files: dict[str, Path | None] = {}

    @cached_property
    def _skeleton(self) -> TextGeneration:
        """The base's shape and tokenizer, without its weights."""
        workload = TextGeneration(self._experiment, Meta())
        config: Any = workload.model.config
        problem = gguf_files.why_not_converted(config)
        if self._experiment.gguf_model and config.model_type in gguf_files.ARCHITECTURES:
            return workload
        if not problem and getattr(config, "quantization_config", None):
            raise workload.checkpoint.error(
                "has quantized weights, which are not converted. Name the unquantized original "
                "with --set model_id=..., and llama.cpp quantizes that in its own way."
            )
        # A sliding window matters only if some request is longer than it.
        window = getattr(config, "sliding_window", None) or 0
        if not problem and 0 < window < longest_request(self._experiment, workload.prompter):
            problem = f"has a sliding window of {window} tokens, which is not converted"
        if problem:
            raise workload.checkpoint.error(f"{problem}. {_CONVERT_IT_YOURSELF}")
        return workload

    @property
    def prompter(self) -> Prompter | None:
        """The base's prompter, or None for a user's GGUF, whose tokenizer only the server has."""
        return None if self._experiment.gguf_model else self._skeleton.prompter

    def adapter_files(self) -> dict[str, Path | None]:
        """Returns each arm's GGUF adapter file, or None for an arm without an adapter."""
        for arm in self._experiment.arms:
            if arm.skipped:
                continue
            try:
                self._files[arm.name] = self._adapter_file(arm) if arm.adapter else None
            except InputError as error:
                if not arm.optional:
                    raise
                self._report(Skipped(arm.name, why_not(error)))
        if len(self._files) == 1:
            raise NothingToCompare("No model but the base can run in llama.cpp.")
        return self._files

    def base_file(self) -> Path:
        experiment = self._experiment
        settings = experiment.settings
        if experiment.gguf_model:
            gguf_files.require_readable(experiment.gguf_model)
            return experiment.gguf_model
        workload = self._skeleton
        config: Any = workload.model.config

        def load() -> Any:
            # In the checkpoint's own dtype, the weights stay in their file until they are read.
            dtype = str(workload.checkpoint.load(AutoConfig).dtype or torch.float32)
            checkpoint = Checkpoint(experiment.changed(dtype=dtype.removeprefix("torch.")))
            return checkpoint.load_model(workload.auto_class, Device(), quantized=False)

        source = base_digest(experiment) or [experiment.model, workload.revision]
        random_seed = [settings.seed] if settings.random_weights else False
        tokenizer = workload.prompter.tokenizer
        # An adapter may bring added tokens or a template of its own, which the file holds too.
        reading = [tokenizer.get_added_vocab(), tokenizer.chat_template] if tokenizer else None
        identity = [source, random_seed, config.vocab_size, reading]
        return gguf_files.base_file(identity, settings.gguf_type, load, tokenizer)

    def describe(self, base: Path, parameters: int | None) -> ModelFacts:
        """Reports the size of each arm's files, and returns the facts about the base."""
        experiment = self._experiment
        size = base.stat().st_size
        for name, file in self._files.items():
            self._report(SizeMeasured(name, size + (file.stat().st_size if file else 0)))
        own = experiment.gguf_model
        is_random = experiment.settings.random_weights and not own
        return ModelFacts(
            model_id=own.name if own else experiment.settings.model_id,
            model_revision=base_digest(experiment)[:40] if own else self._skeleton.revision,
            base_weights="random" if is_random else "pretrained",
            parameters=Parameters(base_params=parameters),
            model_size=ModelSize(base_model_bytes=size, base_model_size_mb=round(size / MIB, 4)),
            base_dtypes=None if own else [experiment.settings.gguf_type],
        )

    def _adapter_file(self, arm: ArmSpec) -> Path:
        assert arm.adapter
        file = arm.adapter.weights
        if file and file.suffix == ".gguf":
            gguf_files.require_readable(file)
            return file
        pairs, info = lora_pairs(self._skeleton, arm, beyond_llama_cpp, self._report)
        prompter = self.prompter
        if prompter and arm.optional and not prompter.reads_alike(arm.adapter):
            raise InputError(f"{arm.name}: its tokenizer gives other tokens than another's.")
        file = gguf_files.lora_file(pairs, self._skeleton.model.config)
        size = file.stat().st_size
        stored = {"size_bytes": size, "size_mb": round(size / MIB, 4)}
        self._report(AdapterBuilt(arm.name, info.model_copy(update=stored)))
        return file
