"""Asks a model that is loaded in this process, with one plain call for each probe."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from adapterbench.engines.transformers.arms.methods import call_arguments
from adapterbench.engines.verifying.responses import TOP_TOKENS, Probe, Response

Encode = Callable[[Probe], Mapping[str, Tensor]]
"""Turns a probe into the model's inputs."""


def by_its_ids(probe: Probe) -> Mapping[str, Tensor]:
    """Encodes a probe as the trained model reads it."""
    ids = torch.tensor([probe.ids])
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


@torch.no_grad()
def ask_in_torch(
    model: Any,
    tokenizer: Any,
    encode: Encode,
    probes: Sequence[Probe],
    top_tokens: int = TOP_TOKENS,
    **options: Any,
) -> list[Response]:
    """Returns a response to each probe. `options` go to `generate`."""
    responses = []
    for probe in probes:
        inputs = {key: t.to(model.device) for key, t in (probe.inputs or encode(probe)).items()}
        inputs |= call_arguments(model, next(iter(inputs.values())))
        if model.can_generate():
            response = _generated(model, tokenizer, probe, inputs | options, top_tokens)
        else:
            response = _in_one_pass(model, probe, inputs)
        if not probe.inputs:
            ids = inputs["input_ids"][0].tolist()
            text = tokenizer.decode(ids)
            response = replace(response, prompt_ids=ids, prompt_length=len(ids), prompt_text=text)
        responses.append(response)
    return responses


def _generated(
    model: Any, tokenizer: Any, probe: Probe, arguments: dict[str, Any], top_tokens: int
) -> Response:
    if probe.forced_end is not None:
        arguments = arguments | {"sequence_bias": [[[probe.forced_end], 1e4]]}
    if getattr(model.generation_config, "stop_strings", None):
        arguments = arguments | {"tokenizer": tokenizer}
    # One token past the limit shows whether it would have stopped at the limit by itself.
    made = model.generate(
        **arguments,
        do_sample=False,
        num_beams=1,
        num_return_sequences=1,
        max_new_tokens=probe.limit + 1,
        output_logits=True,
        return_dict_in_generate=True,
    )
    count = len(made.logits)
    tokens = made.sequences[0, -count:].tolist()[: probe.limit]
    return Response(
        probe,
        text=tokenizer.decode(tokens, skip_special_tokens=True),
        ended=count <= probe.limit,
        tokens=tokens,
        predictions=[_likeliest(logits[0], top_tokens) for logits in made.logits[: probe.limit]],
    )


def _likeliest(logits: Tensor, count: int) -> dict[int, float]:
    top = logits.float().log_softmax(-1).topk(min(count, len(logits)))
    return dict(zip(top.indices.tolist(), top.values.tolist(), strict=True))


def _in_one_pass(model: Any, probe: Probe, inputs: dict[str, Any]) -> Response:
    """Returns a classifier's logits or an embedding, scaled to a mean square of one if larger."""
    output = model(**inputs)[0][0]
    last = output.flatten(0, -2)[-1].float() if output.ndim > 1 else output.float()
    values = last / last.square().mean().sqrt().clamp(min=1)
    return Response(probe, predictions=[dict(enumerate(values.tolist()))])
