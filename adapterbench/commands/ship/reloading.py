"""A fresh process loads the written files with plain transformers and PEFT, and checks them."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from adapterbench.answers.marking import Question
from adapterbench.commands.ship.events import Reload
from adapterbench.engines.transformers.arms.methods import call_arguments
from adapterbench.engines.transformers.arms.weights import with_adapter
from adapterbench.engines.transformers.hub_kernels import (
    hub_kernels_in_transformers,
    refuse_hub_kernels_in_bitsandbytes,
)
from adapterbench.errors import InputError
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
    correct: Sequence[int]
    """For each question, whether the form answered it correctly when it was measured."""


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
        correct = [_is_right(model, tokenizer, question) for question in checks.questions]
        require_measured_answers(correct, checks.correct)


def require_measured_answers(correct: Sequence[int], measured: Sequence[int]) -> None:
    """Checks that at most one answer is marked differently than when it was measured.

    One may differ because another batch size rounds differently, which can tip a near tie.
    """
    differing = sum(now != before for now, before in zip(correct, measured, strict=True))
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


def _is_right(model: Any, tokenizer: Any, question: Question) -> bool:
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
        return [int(model(**inputs).logits.argmax())] == question.answer
    greedy = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0}
    generated = model.generate(**inputs, **greedy, max_new_tokens=question.new_tokens)[0]
    # The answer follows the decoder's start token, or else the prompt.
    start = 1 if model.config.is_encoder_decoder else len(question.asked)
    return question.is_right(tokenizer.decode(generated[start:]))
