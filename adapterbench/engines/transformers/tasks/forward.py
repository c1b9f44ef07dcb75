"""A classifier or an embedding model takes a batch of text, images or audio in one pass."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from statistics import median_low
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoFeatureExtractor, AutoImageProcessor

from adapterbench.answers.marking import Marking
from adapterbench.answers.questions import Output, Question, RowProgress
from adapterbench.data.conversations import as_plain_text
from adapterbench.data.prompts import Example
from adapterbench.engines.transformers.arms import Arm, methods
from adapterbench.engines.transformers.arms.vocabulary import fit_vocabulary
from adapterbench.engines.transformers.tasks.answering import rounds_by_batch
from adapterbench.engines.transformers.tasks.heads import choose_head, name_the_labels, never_saved
from adapterbench.engines.transformers.tasks.interface import Answering, Workload
from adapterbench.engines.transformers.tasks.media import audio_batches, pictures_of
from adapterbench.engines.transformers.tasks.pretrained import open_checkpoint
from adapterbench.engines.transformers.tasks.prompting import Batch, Prompter, batch_led_by
from adapterbench.engines.transformers.tasks.steps import (
    Slicer,
    SplitPoints,
    may_split,
    plan_splits,
)
from adapterbench.engines.transformers.tensors import text_config, unwrapped
from adapterbench.errors import QUOTING, InputError, show
from adapterbench.experiment.adapter import AdapterSpec
from adapterbench.experiment.experiment import Experiment
from adapterbench.schema.events import Load, Note, Report
from adapterbench.schema.generation import Prompt
from adapterbench.worker.devices import Device
from adapterbench.worker.timing.turns import Request, Requests, StepCallbacks, in_turns

FORWARD = "forward"
# The arms' outputs are compared on at most this many inputs.
_MOST_SAMPLES = 256
# A tokenizer without a limit names a huge number, which is cut to this.
_LONGEST_CONTEXT = 2**31
# These turn the size of a clip or an image into a rough count of tokens.
_VALUES_PER_FRAME = 320
_VALUES_PER_PATCH = 3 * 16**2
_AUDIO = ("input_values", "input_features")

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class _Call:
    inputs: Tensors
    splits: SplitPoints


class Forward(Workload, Answering):
    unit = "samples"
    prompter: Prompter | None
    stages: ClassVar = {FORWARD: (FORWARD,)}
    task_settings = (
        "batch_size",
        "batch_sizes",
        "images",
        "audio",
        "prompts_file",
        "dataset",
        "prompt_tokens",
    )

    def __init__(self, experiment: Experiment, device: Device) -> None:
        super().__init__(experiment, device)
        self._checkpoint = open_checkpoint(experiment)
        self.revision = self._checkpoint.revision
        self._notes: list[str | None] = []
        self.model = model = self.load_model(experiment.settings.quantized)
        self._media = "audio" if model.main_input_name in _AUDIO else "images"
        if not self.prompter:
            is_audio = self._media == "audio"
            self.processor_class = AutoFeatureExtractor if is_audio else AutoImageProcessor
            self._processor = self._checkpoint.load(self.processor_class)

    def settings_in_use(self) -> Sequence[str]:
        sizes = "batch_sizes" if self.experiment.settings.batch_sizes else "batch_size"
        of_text = ("prompts_file", "dataset", "chat_template", "prompt_tokens")
        return [sizes, *(of_text if self.prompter else [self._media])]

    def load_model(self, quantized: bool) -> Any:
        checkpoint = self._checkpoint
        adapters = self.experiment.adapters
        config = checkpoint.load(AutoConfig)
        saved = list(self.saved.of_sound(adapters))
        head = choose_head(checkpoint, config, adapters, saved)
        self.auto_class = head.auto_class
        if head.fresh:
            self._notes.append(
                f"The base has no such head with {config.num_labels} labels, so it got a random "
                "one. The times stand, but agreement with the base says nothing."
            )
        if head.predicts:
            name_the_labels(config, adapters)
        may_lack = ["pooler", *head.fresh]
        model = checkpoint.load_model(head.auto_class, self.device, quantized, config, may_lack)
        if head.predicts and (module := never_saved(checkpoint.lacking, saved)):
            self.why_not_as_trained = (
                f"{module} has random weights, since neither the base nor the adapter holds any "
                "for it, and so its answers are not those of the trained model. Train it again, "
                f'with "{module}" in modules_to_save.'
            )
            self._notes.append(self.why_not_as_trained)
        self.has_vocabulary = reads_text = model.main_input_name == "input_ids"
        known = reads_text or model.main_input_name in ("pixel_values", *_AUDIO)
        if not known or (hasattr(model, "decoder") and config.is_encoder_decoder):
            raise checkpoint.wrong_task("is no classifier or embedding model")
        self.output = "labels" if head.predicts else "embeddings"
        task_type = head.peft_task_type if reads_text or head.predicts else None
        self.peft_task_types = (task_type,)
        if reads_text:
            self._notes.append(fit_vocabulary(model, saved, self.experiment.settings.seed))
            self.prompter = Prompter(checkpoint, len(model.get_input_embeddings().weight))
            # A decoder's classifier finds each row's last token by the config's padding token.
            text = text_config(model)
            if getattr(text, "pad_token_id", None) in (None, -1):
                text.pad_token_id = self.prompter.pad_id
            self.prompter.pad_id = text.pad_token_id
        return model

    def peft_task_type(self, given: str | None) -> str | None:
        """Returns the task type for PEFT, with no default if an adapter was trained without one.

        With a type that the adapter was not trained with, PEFT would expect a head in its weights.
        """
        adapters = self.experiment.adapters
        if any(spec.weights and not spec.config.get("task_type") for spec in adapters):
            return given
        return super().peft_task_type(given)

    def encode(self, text: str) -> list[int]:
        return self.prompter.encode(text) if self.prompter else super().encode(text)

    def reads_alike(self, adapter: AdapterSpec) -> bool:
        return not self.prompter or self.prompter.reads_alike(adapter)

    def requests(self, models: Sequence[nn.Module], report: Report) -> Requests:
        for note in filter(None, self._notes):
            report(Note(note))
        settings = self.experiment.settings
        requests = Requests()
        sizes = list(dict.fromkeys(settings.batch_sizes or [settings.batch_size]))
        for size in sizes:
            if self.prompter:
                groups = self._texts(size, models, report)
            elif self._media == "audio":
                groups = self._clips(size, report)
            else:
                groups = self._images(size)
            for name, batches in groups.items():
                category = f"{name}, batch {size}" if settings.batch_sizes else name
                tokens = size * median_low(batch.length for batch in batches)
                if may_split(settings, self.device):
                    splits = plan_splits(models, tokens)
                else:
                    splits = SplitPoints()
                load = Load(delivers=size, volumes={FORWARD: size}, params={"batch_size": size})
                requests[category] = [
                    Request(
                        category=category,
                        index=index,
                        size=size * batch.length,
                        payload=_Call(batch.inputs, splits),
                        prompt=batch.prompt,
                        load=load,
                    )
                    for index, batch in enumerate(batches)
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
        """Returns each input once, as the first row of one of the smallest batches."""
        smallest = min(group[0].load.delivers for group in requests.values())
        chosen = [r for r in in_turns(requests) if r.load.delivers == smallest][:_MOST_SAMPLES]
        return [{key: rows[:1] for key, rows in r.payload.inputs.items()} for r in chosen]

    def predict(self, model: nn.Module, example: Tensors) -> Tensor:
        return self._rows(example, self._call(model, example))

    def by_sample(self, model: nn.Module, request: Request) -> Sequence[Tensor]:
        inputs = request.payload.inputs
        output = self.run(model, request, StepCallbacks())
        rows = self._rows(inputs, output)
        if len(rows) == request.load.delivers:
            return list(rows.split(1))
        # A classifier of tokens has a row for each token that is not padding.
        return list(rows.split(inputs["attention_mask"].sum(1).tolist()))

    def save_reader(self, folder: Path) -> None:
        reader = self.prompter.tokenizer if self.prompter else self._processor
        reader.save_pretrained(folder)

    def question(self, row: int, example: Example) -> Question:
        """Returns an example as a question. Its answer must be a label's name or number."""
        base = unwrapped(self.model)
        if not (self.prompter and type(base).__name__.endswith("ForSequenceClassification")):
            raise InputError("only a classifier of whole texts has one label for each.")
        names = base.config.id2label
        known = {str(number): number for number in names}
        known |= {name: number for number, name in names.items()}
        answer = as_plain_text(example.answer).strip()
        if answer and (answer not in known or len(names) < 2):
            raise InputError(
                f"its label is none of the model's, {show(list(known), 200)}. Give it by its "
                f"number.{QUOTING}{show(answer)}"
            )
        asked = self.prompter.encode_prompt(example.prompt)
        return Question(
            row=row,
            text=asked.text,
            asked=asked.ids,
            prompt=asked.ids,
            answer=[known[answer]] if answer else [],
            expected=str(names[known[answer]]) if answer else "",
            others=tuple(str(names[known[other]]) for other in example.others if other in known),
        )

    def has_room(self, question: Question, virtual: int) -> bool:
        return len(question.prompt) + virtual <= self.context

    def answer_logits(self, model: nn.Module, questions: Sequence[Question]) -> list[Tensor]:
        assert self.prompter
        inputs = self.prompter.padded([q.prompt for q in questions], "right", self.model.device)
        return list(self.predict(model, inputs).split(1))

    def generate_answers(
        self,
        arm: Arm,
        questions: Sequence[Question],
        marking: Marking,
        starts: Mapping[int, Sequence[int]],
        progress: RowProgress,
    ) -> list[Output]:
        names = unwrapped(self.model).config.id2label
        outputs = []
        for question in questions:
            if question.row in starts and not rounds_by_batch(arm):
                [label] = starts[question.row]
            else:
                [logits] = self.answer_logits(arm.model, [question])
                label = int(logits.argmax())
            outputs.append(Output(str(names[label]), tokens=None))
            progress.advance()
        return outputs

    @property
    def context(self) -> int:
        assert self.prompter
        longest = self.prompter.longest
        positions = getattr(unwrapped(self.model).config, "max_position_embeddings", None)
        return int(min(positions or longest, longest, _LONGEST_CONTEXT))

    def _call(self, model: nn.Module, inputs: Tensors) -> Any:
        return model(**inputs, **methods.call_arguments(model, next(iter(inputs.values()))))

    def _rows(self, inputs: Tensors, output: Any) -> Tensor:
        """Returns a row of logits for each sample or token, or an embedding for each sample.

        An embedding is the mean over a sample's tokens or patches.
        """
        values: Tensor
        if "start_logits" in output:
            values = torch.stack([output.start_logits, output.end_logits], dim=-1)
        elif self.output == "labels":
            values = output.logits
        else:
            values = output.last_hidden_state
        if values.ndim == 2:
            return values
        if values.ndim == 4:
            return values.mean((2, 3))
        mask = inputs.get("attention_mask")
        if not self.prompter or mask is None:
            return values.mean(1)
        # Virtual tokens come first.
        values = values[:, -mask.shape[1] :]
        if self.output == "labels":
            return values[mask.bool()]
        return (values * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    def _texts(
        self, size: int, models: Sequence[nn.Module], report: Report
    ) -> dict[str, list[Batch]]:
        prompter = self.prompter
        base = unwrapped(self.model)
        assert prompter
        room = self.context - max(map(methods.virtual_tokens, models))
        return prompter.batches(
            size, room=lambda _: max(room, 1), has_encoder=True, device=base.device, report=report
        )

    def _clips(self, size: int, report: Report) -> dict[str, list[Batch]]:
        clips = audio_batches(self.experiment, self._processor, size, unwrapped(self.model), report)
        batches = []
        for inputs, prompt in clips:
            frames = max(next(iter(inputs.values()))[0].numel() // _VALUES_PER_FRAME, 1)
            batches.append(Batch(inputs, prompt, tokens=size * frames, length=frames))
        return {"audio": batches}

    def _images(self, size: int) -> dict[str, list[Batch]]:
        pictures = pictures_of(self.experiment)
        base = unwrapped(self.model)
        batches = []
        for index, picture in enumerate(pictures):
            images = [each.image for each in batch_led_by(pictures, index, size)]
            inputs = self._processor(images, return_tensors="pt").to(base.device, base.dtype)
            patches = max(inputs["pixel_values"][0].numel() // _VALUES_PER_PATCH, 1)
            prompt = Prompt(image=picture.label)
            batches.append(Batch(dict(inputs), prompt, tokens=size * patches, length=patches))
        return {"images": batches}
