"""A fresh process loads the written files with plain transformers and PEFT, and checks them."""

import math
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from adapterbench.answers.marking import Marking
from adapterbench.answers.picking import reply_in
from adapterbench.answers.questions import Output, Question
from adapterbench.commands.ship.events import Reload
from adapterbench.engines.transformers.arms.methods import call_arguments, virtual_tokens
from adapterbench.engines.transformers.arms.weights import with_adapter
from adapterbench.engines.transformers.hub_kernels import (
    hub_kernels_in_transformers,
    refuse_hub_kernels_in_bitsandbytes,
)
from adapterbench.engines.transformers.tasks.questions import end_tokens_of
from adapterbench.engines.transformers.tensors import text_config
from adapterbench.errors import InputError
from adapterbench.experiment.adapter import GENERATION_CONFIG
from adapterbench.schema.events import Progress, Report
from adapterbench.worker.process import is_worker

# A reloaded output may differ by the larger of these, relative to its norm: so many epsilons of
# its dtype, or the minimum.
_TOLERANCE_IN_EPSILONS = 8
_MIN_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Checks:
    """What the reloaded form must reproduce."""

    probes: Sequence[tuple[dict[str, Tensor], Tensor]]
    """Inputs, each with what the form gave for it before it was saved."""
    rounding: float
    """The epsilon of the coarsest dtype that the form computes in."""
    questions: Sequence[Question]
    correct: Mapping[int, bool]
    """By row, whether the form answered it correctly when it was measured."""
    marking: Marking
    answer_max_tokens: int | None


@torch.no_grad()
def check(order: Reload, report: Report) -> None:
    """Loads the written form, and raises `InputError` if it does not give what it gave before."""
    checks: Checks = pickle.loads(order.saved.checks)
    if is_worker() and not order.saved.use_kernels:
        refuse_hub_kernels_in_bitsandbytes()
    with hub_kernels_in_transformers(order.saved.use_kernels):
        model = _load(order)
    tolerance = max(_MIN_TOLERANCE, _TOLERANCE_IN_EPSILONS * checks.rounding)
    for inputs, before in checks.probes:
        gap = float((last_output(model, inputs) - before).norm() / before.norm())
        # The test is negated so that NaN fails it too.
        if not gap <= tolerance:
            raise InputError(f"loaded again, the files give an output that differs by {gap:.1%}.")
    if checks.questions:
        report(Progress("reloading"))
        tokenizer = transformers.AutoTokenizer.from_pretrained(order.folder)
        if (order.folder / GENERATION_CONFIG).is_file() and model.can_generate():
            # PEFT does not read the one beside an adapter.
            model.generation_config = transformers.GenerationConfig.from_pretrained(order.folder)
        correct = {}
        for question in checks.questions:
            output = _answer(model, tokenizer, question, checks)
            correct[question.row] = checks.marking.mark(question, output).is_right
        require_measured_answers(correct, checks.correct)


def require_measured_answers(correct: Mapping[int, bool], measured: Mapping[int, bool]) -> None:
    """Checks that at most one answer is marked differently than when it was measured.

    One may differ because another batch size rounds differently, which can tip a near tie.
    """
    differing = sum(correct[row] != before for row, before in measured.items())
    if differing > 1:
        raise InputError(f"loaded again, the files answer {differing} of {len(correct)} otherwise.")


def last_output(model: Any, inputs: dict[str, Tensor]) -> Tensor:
    """Returns the logits or the vector at the last position of the first row."""
    if model.config.is_encoder_decoder and model.can_generate():
        inputs = inputs | {"decoder_input_ids": inputs["input_ids"][:, :1]}
    output = model(**inputs)[0][0]
    last: Tensor = output[-1] if output.ndim > 1 else output
    return last.float().cpu()


def _load(order: Reload) -> Any:
    saved = order.saved
    auto_class = getattr(transformers, saved.auto_class)
    options = {"device_map": saved.device, "trust_remote_code": order.trust_remote_code}
    if saved.base is None:
        return auto_class.from_pretrained(order.folder, **options).eval()
    base = auto_class.from_pretrained(**saved.base, **options)
    if saved.vocabulary:
        base.resize_token_embeddings(saved.vocabulary)
    return with_adapter(base, order.folder).eval()


def _answer(model: Any, tokenizer: Any, question: Question, checks: Checks) -> Output:
    encodings = (tokenizer(question.text, add_special_tokens=add) for add in (True, False))
    if question.asked not in (encoding["input_ids"] for encoding in encodings):
        raise InputError("the written tokenizer gives other tokens than the measured one.")
    ids = torch.tensor([question.asked], device=model.device)
    inputs = {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        **call_arguments(model, ids),
    }
    if not model.can_generate():
        # The written files need not hold the names of the labels.
        is_right = [int(model(**inputs).logits.argmax())] == question.answer
        return Output(question.expected if is_right else "", tokens=None)
    # The answer follows the decoder's start token, or else the prompt.
    has_encoder = model.config.is_encoder_decoder
    start = 1 if has_encoder else len(question.asked)
    context = getattr(text_config(model), "max_position_embeddings", None) or math.inf

    def text_of(sequences: Tensor) -> str:
        return str(tokenizer.decode(sequences[0, start:], skip_special_tokens=has_encoder))

    def is_done(sequences: Tensor, *_: Any, **__: Any) -> Tensor:
        text = text_of(sequences)
        limit = question.limit(checks.answer_max_tokens, reply_in(text, question.layout).needs_room)
        done = sequences.shape[1] - start >= limit or checks.marking.is_complete(question, text)
        return sequences.new_full([1], done, dtype=torch.bool)

    longest = question.limit(checks.answer_max_tokens, is_thinking=True)
    sequences = model.generate(
        **inputs,
        do_sample=False,
        num_beams=1,
        max_new_tokens=int(min(longest, context - start - virtual_tokens(model))),
        stopping_criteria=transformers.StoppingCriteriaList([is_done]),
    )
    text = text_of(sequences)
    has_ended = int(sequences[0, -1]) in end_tokens_of(model.generation_config)
    if has_ended:
        text = text_of(sequences[:, :-1])
    cut_off = not (has_ended or checks.marking.is_complete(question, text))
    return Output(text, tokens=sequences.shape[1] - start, cut_off=cut_off)
