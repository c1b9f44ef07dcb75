"""A text encoder or an image model takes a batch in one pass."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from statistics import median_low
from typing import Any, ClassVar

import transformers
from torch import Tensor, nn
from transformers import AutoConfig, AutoImageProcessor

from adapterbench.experiment import Experiment
from adapterbench.experiment.adapter import AdapterSpec
from adapterbench.schema.generation import Prompt
from adapterbench.schema.messages import Load, Note, Report
from adapterbench.worker.arms import methods
from adapterbench.worker.arms.vocabulary import fit_vocabulary
from adapterbench.worker.devices import Device
from adapterbench.worker.engines.interface import Request, Requests, StepCallbacks
from adapterbench.worker.tensors import unwrapped
from adapterbench.worker.workloads.interface import Workload, in_turns
from adapterbench.worker.workloads.pictures import pictures_of
from adapterbench.worker.workloads.pretrained import Checkpoint
from adapterbench.worker.workloads.prompting import Batch, Prompter, batch_led_by
from adapterbench.worker.workloads.slices import Slicer, SplitPoints, may_split, plan_splits

FORWARD = "forward"
_MOST_SAMPLES = 256
# By how the name of the checkpoint's class ends, with PEFT's name for the task.
_HEADS = {
    "ForSequenceClassification": "SEQ_CLS",
    "ForTokenClassification": "TOKEN_CLS",
    "ForImageClassification": None,
}
_LAST_LAYERS = (".classifier.weight", ".score.weight", ".classifier.out_proj.weight")

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class _Call:
    inputs: Tensors
    splits: SplitPoints


class Forward(Workload):
    unit = "samples"
    stages: ClassVar = {FORWARD: (FORWARD,)}
    task_settings = (
        "batch_size",
        "batch_sizes",
        "images",
        "prompts_file",
        "dataset",
        "prompt_tokens",
    )

    def __init__(self, experiment: Experiment, device: Device) -> None:
        super().__init__(experiment, device)
        self._checkpoint = Checkpoint(experiment)
        self.revision = self._checkpoint.revision
        self._notes: list[str | None] = []
        self.model = model = self.load_model(experiment.settings.quantized)
        self._prompter = None
        if model.main_input_name == "input_ids":
            self._prompter = Prompter(self._checkpoint, len(model.get_input_embeddings().weight))
        else:
            self._processor = self._checkpoint.load(AutoImageProcessor)

    def settings_in_use(self) -> Sequence[str]:
        sizes = "batch_sizes" if self.experiment.settings.batch_sizes else "batch_size"
        of_text = ("prompts_file", "dataset", "chat_template", "prompt_tokens")
        return [sizes, *(of_text if self._prompter else ["images"])]

    def load_model(self, quantized: bool) -> Any:
        config, adapters = self._checkpoint.load(AutoConfig), self.experiment.adapters
        saved = list(self.saved.of_sound(adapters))
        built_in = next(
            (end for end in _HEADS if "".join(config.architectures or ()).endswith(end)), ""
        )
        wanted = next(filter(None, (spec.config.get("task_type") for spec in adapters)), None)
        head = next((end for end, kind in _HEADS.items() if wanted and kind == wanted), built_in)
        if wanted == "FEATURE_EXTRACTION":
            head = ""
        if fresh_head := bool(head) and head != built_in:
            labels = (s[0] for each in saved for k, s in each.items() if k.endswith(_LAST_LAYERS))
            config.num_labels = next(labels, config.num_labels)
            self._notes.append(
                "The base has no such head, so all arms got a random one. Their times stand, but "
                "agreement with the base says nothing."
            )
        model = self._checkpoint.load_model(
            getattr(transformers, f"AutoModel{head}"),
            *(self.device, quantized, config),
            may_lack=["pooler", *(("classifier", "score") if fresh_head else ())],
        )
        if model.main_input_name not in ("input_ids", "pixel_values") or config.is_encoder_decoder:
            raise self._checkpoint.error("is no text encoder or image model. Choose another task.")
        self.has_vocabulary = reads_text = model.main_input_name == "input_ids"
        self.output = "labels" if head else "embeddings"
        self.peft_task_types = (
            _HEADS[head] if head else "FEATURE_EXTRACTION" if reads_text else None,
        )
        if reads_text:
            self._notes.append(fit_vocabulary(model, saved, self.experiment.settings.seed))
        return model

    def encode(self, text: str) -> list[int]:
        return self._prompter.encode(text) if self._prompter else super().encode(text)

    def reads_alike(self, adapter: AdapterSpec) -> bool:
        return not self._prompter or self._prompter.reads_alike(adapter)

    def requests(self, models: Sequence[nn.Module], report: Report) -> Requests:
        for note in filter(None, [*self._notes, *map(methods.caveat, models)]):
            report(Note(note))
        settings, requests = self.experiment.settings, Requests()
        sizes = list(dict.fromkeys(settings.batch_sizes or [settings.batch_size]))
        for size in sizes:
            groups = self._texts(size, models, report) if self._prompter else self._images(size)
            for name, batches in groups.items():
                category = f"{name}, batch {size}" if settings.batch_sizes else name
                tokens = size * median_low(batch.length for batch in batches)
                splits = (
                    plan_splits(models, tokens)
                    if may_split(settings, self.device)
                    else SplitPoints()
                )
                load = Load(size, {FORWARD: size}, {"batch_size": size})
                requests[category] = [
                    Request(
                        category, index, size * b.length, _Call(b.inputs, splits), b.prompt, load
                    )
                    for index, b in enumerate(batches)
                ]
        return requests

    def run(self, model: nn.Module, request: Request, callbacks: StepCallbacks) -> Any:
        call: _Call = request.payload
        with closing(Slicer(model, callbacks.end_slice)) as slicer:
            slicer.begin_step(call.splits)
            output = self._call(model, {**call.inputs, **request.arguments})
        callbacks.end_step(FORWARD)
        return output

    def render(self, request: Request, output: Any) -> str:
        rows = self._rows(request.payload.inputs, output)
        if self.output == "embeddings":
            return f"{rows.shape[1]} numbers, of length {float(rows[0].float().norm()):.4g}"
        best = int(rows[0].argmax())
        return str(unwrapped(self.model).config.id2label.get(best, best))

    def evaluation_inputs(self, requests: Requests) -> list[Tensors]:
        """Each input once, from the smallest batches."""
        smallest = min(group[0].load.delivers for group in requests.values())
        chosen = [r for r in in_turns(requests) if r.load.delivers == smallest][:_MOST_SAMPLES]
        return [{key: rows[:1] for key, rows in r.payload.inputs.items()} for r in chosen]

    def predict(self, model: nn.Module, example: Tensors) -> Tensor:
        return self._rows(example, self._call(model, example))

    def by_sample(self, model: nn.Module, request: Request) -> Sequence[Tensor]:
        inputs, output = request.payload.inputs, self.run(model, request, StepCallbacks())
        rows = self._rows(inputs, output)
        one_each = len(rows) == request.load.delivers
        return list(rows.split(1 if one_each else inputs["attention_mask"].sum(1).tolist()))

    def _call(self, model: nn.Module, inputs: Tensors) -> Any:
        return model(**inputs, **methods.call_arguments(model, next(iter(inputs.values()))))

    def _rows(self, inputs: Tensors, output: Any) -> Tensor:
        """An embedding is the mean over a sample's tokens or patches."""
        values: Tensor = output.logits if self.output == "labels" else output.last_hidden_state
        if values.ndim == 2:
            return values
        if values.ndim == 4:
            return values.mean((2, 3))
        if (mask := inputs.get("attention_mask")) is None:
            return values.mean(1)
        # Virtual tokens come first.
        values = values[:, -mask.shape[1] :]
        if self.output == "labels":
            return values[mask.bool()]
        return (values * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    def _texts(
        self, size: int, models: Sequence[nn.Module], report: Report
    ) -> dict[str, list[Batch]]:
        prompter, base = self._prompter, unwrapped(self.model)
        assert prompter
        positions = getattr(base.config, "max_position_embeddings", None) or prompter.longest
        room = min(positions, prompter.longest, 2**31) - max(map(methods.virtual_tokens, models))
        return prompter.batches(size, lambda _: max(room, 1), True, base.device, report)

    def _images(self, size: int) -> dict[str, list[Batch]]:
        pictures, base, batches = pictures_of(self.experiment), unwrapped(self.model), []
        for index, picture in enumerate(pictures):
            images = [each.image for each in batch_led_by(pictures, index, size)]
            inputs = self._processor(images, return_tensors="pt").to(base.device, base.dtype)
            patches = max(inputs["pixel_values"][0].numel() // (3 * 16**2), 1)
            batches.append(
                Batch(dict(inputs), Prompt(image=picture.label), size * patches, patches)
            )
        return {"images": batches}
