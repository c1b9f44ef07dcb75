"""The batches of training steps. Text is packed end to end, so every row is full."""

from collections.abc import Sequence
from itertools import starmap
from typing import Any

import torch
from torch import Tensor, nn

from adapterbench.engines.transformers.arms import methods
from adapterbench.engines.transformers.tasks.answering import AnsweringInText
from adapterbench.engines.transformers.tasks.interface import Workload
from adapterbench.engines.transformers.tensors import text_config, unwrapped
from adapterbench.errors import InputError
from adapterbench.worker.timing.turns import Request, Requests, in_turns

# The only category of a training run's requests.
STEP = "step"
_DIFFERENT_STEPS = 4

Batch = dict[str, Tensor]


class Untrainable(InputError):
    """The model has no loss for which labels can be made."""


def training_requests(workload: Workload, models: Sequence[nn.Module]) -> Requests:
    """Returns a request for each of a few different optimizer steps.

    A request's payload is the step's batches, and its size is their tokens.
    """
    settings = workload.experiment.settings
    per_step = settings.gradient_accumulation_steps
    make_batches = _texts if workload.prompter else _media
    inputs = make_batches(workload, models, per_step * _DIFFERENT_STEPS)
    batches = [batch | _labels(workload, batch) for batch in inputs]
    tokens = per_step * batches[0]["input_ids"].numel() if workload.prompter else 0
    steps = (batches[start : start + per_step] for start in range(0, len(batches), per_step))
    requests = [
        Request(category=STEP, index=index, size=tokens, payload=step)
        for index, step in enumerate(steps)
    ]
    return {STEP: requests}


def _texts(workload: Workload, models: Sequence[nn.Module], count: int) -> list[Batch]:
    """Returns `count` batches of the data's tokens, end to end and repeated as needed."""
    experiment = workload.experiment
    prompter = workload.prompter
    rows = experiment.settings.batch_size
    length = experiment.settings.sequence_length
    context = getattr(text_config(workload.model), "max_position_embeddings", None) or 0
    if context > 0:
        room = context - max(map(methods.virtual_tokens, models))
        if length > room:
            raise experiment.error("sequence_length", f"the model's context has room for {room}.")
    if experiment.examples and isinstance(workload, AnsweringInText) and not prompter.stands_in:
        questions = starmap(workload.question, enumerate(experiment.examples))
        texts = [question.prompt + question.answer for question in questions]
    else:
        texts = [prompt.ids for group in prompter.by_category().values() for prompt in group]
    stream = torch.tensor([token for text in texts for token in text])
    packed = stream[torch.arange(count * rows * length) % len(stream)].view(count, rows, length)
    ids = packed.to(next(workload.model.parameters()).device)
    return [{"input_ids": batch, "attention_mask": torch.ones_like(batch)} for batch in ids]


def _media(workload: Workload, models: Sequence[nn.Module], count: int) -> list[Batch]:
    """Returns `count` batches of the task's images or audio, repeated as needed."""
    requests = in_turns(workload.requests(models, lambda event: None))
    return [requests[number % len(requests)].payload.inputs for number in range(count)]


def _labels(workload: Workload, batch: Batch) -> Batch:
    """Returns the labels for a batch.

    A classifier's are made up, since a step costs the same whatever they are.
    """
    first = next(iter(batch.values()))
    base = unwrapped(workload.model)
    kind = type(base).__name__
    config = base.config
    if workload.output == "tokens" or kind.endswith("MaskedLM"):
        return {"labels": first}
    if not kind.endswith("Classification"):
        raise Untrainable(f"A {kind} has no loss to train on here. Set the adapter's task_type.")
    shape: Any = first.shape if kind.endswith("TokenClassification") else first.shape[:1]
    labels = torch.arange(shape.numel(), device=first.device).view(shape) % config.num_labels
    if config.num_labels == 1 or config.problem_type not in (None, "single_label_classification"):
        return {"labels": torch.ones(len(first), config.num_labels, device=first.device)}
    return {"labels": labels}
