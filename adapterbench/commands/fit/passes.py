"""The worker of `fit`: builds the model with no weights, and runs each job on fake tensors."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import pairwise
from textwrap import shorten
from typing import Any

import torch

from adapterbench.analysis.memory import on_a_card
from adapterbench.commands.fit.events import LARGEST_BATCH, FitOptions, Predicted
from adapterbench.commands.fit.fakes import Fakes
from adapterbench.commands.fit.jobs import Inference, Job, Shape, Training, further_adapter_bytes
from adapterbench.commands.fit.quantized import METHODS, Scheme, caveat, quantized, scheme_of
from adapterbench.engines.transformers.arms import Arm, ArmBuilder
from adapterbench.engines.transformers.arms.methods import virtual_tokens
from adapterbench.engines.transformers.arms.quantizer import admit_bitsandbytes
from adapterbench.engines.transformers.arms.refusals import Unavailable
from adapterbench.engines.transformers.dry_run import needs_values
from adapterbench.engines.transformers.passes.bench import describe_base
from adapterbench.engines.transformers.passes.training import Parts
from adapterbench.engines.transformers.tasks import load_workload
from adapterbench.engines.transformers.tasks.interface import Workload
from adapterbench.engines.transformers.tasks.training_data import Untrainable
from adapterbench.errors import InputError, first_line, show
from adapterbench.experiment.arms import FULL, ArmSpec
from adapterbench.experiment.experiment import Experiment
from adapterbench.files import MIB
from adapterbench.hub import model_config
from adapterbench.schema.events import Note, Progress, Report
from adapterbench.schema.sections import Hardware
from adapterbench.schema.training import Prediction, Saving
from adapterbench.worker.devices import Meta, select_device

# The peak on an old card is given only if it is higher by over this share of the weights.
_NOTABLE_SHARE_OF_WEIGHTS = 0.01


def fit(experiment: Experiment, report: Report) -> None:
    logging.getLogger("torch._subclasses.fake_tensor").setLevel(logging.CRITICAL)
    settings = experiment.settings
    kind = select_device("auto").kind if settings.device == "auto" else settings.device
    on_gpu = kind != "cpu"
    old_card = _is_old_card(experiment)
    report(Hardware(device="planned", accelerator_type=f"a planned {'GPU' if on_gpu else 'CPU'}"))
    report(Progress("skeleton"))
    admit_bitsandbytes(experiment.changed(use_4bit=False, use_8bit=False))
    dtype = "float32" if settings.dtype == "auto" and not on_gpu else settings.dtype
    # The skeleton is the base as built from its config. With random weights, it needs no tokenizer.
    skeleton = experiment.changed(random_weights=True, dtype=dtype)
    workload = load_workload(skeleton, Meta())
    fakes = Fakes()
    _untie_as_saved(workload)
    report(describe_base(workload).model_copy(update={"base_weights": None}))
    scheme = scheme_of(settings, _published_scheme(workload))
    if scheme and scheme.get("quant_method") not in METHODS:
        problem = f"is quantized by {show(scheme.get('quant_method'))}, and fit knows only"
        raise experiment.error("model_id", f"{problem} {', '.join(METHODS)}. Name the original.")
    if note := caveat(workload.model, scheme):
        report(Note(note))

    def built(spec: ArmSpec, trains: bool) -> Arm:
        workload.experiment = replace(skeleton, trains=trains)
        with torch.device("meta"):
            return ArmBuilder(workload, workload.run, report).build(spec)

    adapter = experiment.arms[1]
    jobs: dict[str, Callable[[], Job]] = {
        "inference": lambda: Inference(built(adapter, trains=False), workload, fakes, on_gpu),
        "training": lambda: Training(built(adapter, trains=True), workload, fakes, on_gpu),
    }
    if not scheme:
        jobs["full_training"] = lambda: Training(
            built(ArmSpec(FULL), trains=True), workload, fakes, on_gpu
        )
    for name, make in jobs.items():
        report(Progress(name))
        try:
            prediction = _predict(make(), workload, on_gpu, old_card)
        except Exception as error:
            prediction = Prediction(unavailable=_why_not(error))
        report(Predicted(name, prediction))


def _is_old_card(experiment: Experiment) -> bool | None:
    """Returns whether the card is from before Ampere.

    Returns None for a card that is only planned, and so may be either.
    """
    if experiment.options_as(FitOptions).old_card:
        return True
    try:
        return select_device(experiment.settings.device).is_before_ampere()
    except LookupError:
        return None


def _published_scheme(workload: Workload) -> Scheme:
    """Returns the quantization that the base was published in, which is empty for none."""
    config = model_config(workload.experiment.model, workload.revision)
    return config.get("quantization_config") or {}


def _untie_as_saved(workload: Workload) -> None:
    """Gives the head a weight of its own if the saved config says that it is not tied.

    transformers ties a T5's head whatever its config says, and unties it only on loading.
    """
    saved = model_config(workload.experiment.model, workload.revision)
    model: Any = workload.model
    if saved.get("tie_word_embeddings") is not False:
        return
    if head := model.get_output_embeddings():
        head.weight = torch.nn.Parameter(torch.empty_like(head.weight))


def _why_not(error: Exception) -> str:
    """Returns why a job has no prediction. An error in the user's input is raised again."""
    if isinstance(error, Untrainable | Unavailable):
        return str(error)
    if isinstance(error, InputError) and not needs_values(error.__cause__):
        raise error
    cause = shorten(first_line(error.__cause__ or error), 80)
    return f"its code cannot run on fake tensors ({cause.rstrip('.')}). Measure a real run."


def _predict(job: Job, workload: Workload, on_gpu: bool, old_card: bool | None) -> Prediction:
    """Returns a job's peak. With `--memory`, it adds what fits and what each remedy would save."""
    settings = workload.experiment.settings
    memory_gib = workload.experiment.options_as(FitOptions).memory_gib
    shape = replace(job.shape, old_card=bool(old_card))
    unquantized = cache(job.parts)
    published = _published_scheme(workload)
    trains = isinstance(job, Training)

    adapters = None if trains else workload.experiment.options_as(FitOptions).adapters
    further_bytes = 0
    if adapters and adapters > 1:
        further_bytes = (adapters - 1) * further_adapter_bytes(job.arm)

    def parts(shape: Shape, **changes: bool) -> Parts:
        scheme = scheme_of(settings.model_copy(update=changes), published)
        prepared = trains and scheme.get("quant_method") == "bitsandbytes"
        whole = unquantized(replace(shape, in_bitsandbytes=prepared))
        tensors = quantized(whole, workload.model, scheme, trains)
        if further_bytes:
            tensors = tensors | {"further_adapters": further_bytes}
        return on_a_card(tensors) if on_gpu else tensors

    def peak(shape: Shape, **changes: bool) -> float:
        return round(sum(parts(shape, **changes).values()) / MIB, 3)

    found = Prediction(
        peak_mb=peak(shape),
        parts={name: round(size / MIB, 3) for name, size in parts(shape).items()},
        batch_size=shape.batch_size,
        tokens=shape.tokens,
        new_tokens=shape.new_tokens,
        adapters=adapters,
    )
    if adapters:
        one_more = peak(replace(shape, batch_size=shape.batch_size + 1))
        found.further_request_mb = round(one_more - peak(shape), 3)
    if old_card is None:
        on_old_card = peak(replace(shape, old_card=True))
        is_notable = on_old_card - peak(shape) > _NOTABLE_SHARE_OF_WEIGHTS * found.parts["weights"]
        found.peak_on_old_card_mb = on_old_card if is_notable else None
    if memory_gib is None:
        return found
    limit = 1024 * memory_gib
    found.fits = peak(shape) <= limit
    if not job.arm.adapted:
        return found
    weights_mb = (parts(shape)["weights"] + further_bytes) / MIB
    if weights_mb > limit:
        found.largest_batch = 0
    else:
        found.largest_batch = largest_batch(lambda n: peak(replace(shape, batch_size=n)), limit)
    peak_by_remedy = {}
    if not (settings.use_4bit or published):
        peak_by_remedy["use_4bit"] = peak(shape, use_4bit=True, use_8bit=False)
    can_checkpoint = workload.model.supports_gradient_checkpointing and not shape.checkpointing
    if trains and can_checkpoint and not virtual_tokens(job.arm.model):
        peak_by_remedy["gradient_checkpointing"] = peak(replace(shape, checkpointing=True))
    if shape.tokens and shape.tokens > 3:
        peak_by_remedy["half_length"] = peak(replace(shape, tokens=shape.tokens // 2))
    found.savings = {
        name: Saving(peak_mb=other, saved_mb=round(peak(shape) - other, 3), fits=other <= limit)
        for name, other in peak_by_remedy.items()
    }
    return found


def largest_batch(peak_at: Callable[[int], float], limit: float) -> int:
    """Returns the largest batch whose peak is within `limit`, from 0 to `LARGEST_BATCH`.

    A peak is the highest of several sums that grow linearly with the batch, so it is convex. The
    line through two batches then lies below the peak outside them, and bounds the answer.
    """
    if (first := peak_at(1)) > limit:
        return 0
    peaks = {1: first}
    guess = 2
    while guess not in peaks:
        peaks[guess] = peak_at(guess)
        bounds = [LARGEST_BATCH, *(size - 1 for size, peak in peaks.items() if peak > limit)]
        for (small, low), (large, high) in pairwise(sorted(peaks.items())):
            if high > low and (low > limit or high <= limit):
                bounds.append(small + math.floor((limit - low) * (large - small) / (high - low)))
        largest_known_to_fit = max(size for size, peak in peaks.items() if peak <= limit)
        guess = max(min(bounds), largest_known_to_fit)
    return guess
