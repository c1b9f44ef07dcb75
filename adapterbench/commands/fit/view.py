"""What `fit` found."""

from collections.abc import Iterator

from adapterbench.commands.fit.events import LARGEST_BATCH
from adapterbench.schema.result import Result
from adapterbench.schema.training import Prediction
from adapterbench.views.document import Block, Figure, Grid, Paragraph
from adapterbench.views.grids import spoken
from adapterbench.views.text import MISSING, counted, number

_JOBS = {"inference": "Inference", "training": "Training", "full_training": "Full fine-tuning"}
_PARTS = (
    "weights",
    "further_adapters",
    "gradients",
    "optimizer_state",
    "kv_cache",
    "logits",
    "activations",
    "allocator_reserve",
    "context",
)
_REMEDIES = {
    "use_4bit": "4 bits",
    "gradient_checkpointing": "gradient checkpointing",
    "half_length": "sequences half as long",
}
_FITS = {True: "yes", False: "no", None: MISSING}


def predictions(result: Result) -> dict[str, Prediction]:
    """Returns the prediction of each job that has one, by the job's title."""
    if not result.fit:
        return {}
    found = {title: result.fit[job] for job, title in _JOBS.items()}
    return {
        title: prediction
        for title, prediction in found.items()
        if isinstance(prediction, Prediction)
    }


def conclusion(result: Result) -> str | None:
    limit = result.fit.memory_gib if result.fit else None
    found = predictions(result)
    inference = found.get("Inference")
    if inference and inference.adapters:
        title = f"Inference with {counted(inference.adapters, 'adapter')} loaded"
        return f"{_answer(title, inference, limit)} {_room(inference)}".strip()
    sentences = [_answer(title, prediction, limit) for title, prediction in found.items()]
    return "\n".join(sentences) or None


def describe(result: Result) -> list[Block]:
    known = {
        title: prediction for title, prediction in predictions(result).items() if prediction.peak_mb
    }
    if not (known and result.fit):
        return []
    columns = {title: _column(prediction) for title, prediction in known.items()}
    rows = []
    for label in _column(Prediction()):
        cells = {title: column[label] for title, column in columns.items()}
        if any(cell != MISSING for cell in cells.values()):
            rows.append({"": label} | cells)
    blocks: list[Block] = [Grid.of(rows)]
    savings = [
        {
            "Job": title,
            "With": _REMEDIES[key],
            "Peak MiB": number(saving.peak_mb),
            "Saves": number(saving.saved_mb),
            "Fits": _FITS[saving.fits],
        }
        for title, prediction in known.items()
        for key, saving in prediction.savings.items()
    ]
    if savings:
        blocks.append(Grid.of(savings, left=2))
    about = "Tensors are counted. The allocator's reserve and the CUDA context are allowances."
    if result.fit.left_out:
        about = f"This counts tensors only, and leaves out: {'; '.join(result.fit.left_out)}."
    return [*blocks, Paragraph(about)]


def _column(prediction: Prediction) -> dict[str, str]:
    return {
        "Batch size": number(prediction.batch_size),
        "Tokens in a row": number(prediction.tokens),
        "New tokens": number(prediction.new_tokens),
        **{f"{spoken(part)}, MiB": number(prediction.parts.get(part), 1) for part in _PARTS},
        "Peak, MiB": number(prediction.peak_mb, 1),
        "Largest batch": number(prediction.largest_batch),
    }


def _answer(title: str, prediction: Prediction, limit: float | None) -> str:
    """Returns the sentences that say what a job needs, whether it fits, and what would help."""
    if prediction.peak_mb is None:
        return f"{title} has no prediction: {prediction.unavailable}"
    answer = f"{title} needs {prediction.peak_mb / 1024:.2f} GiB"
    if limit is None:
        answer += "."
    elif prediction.fits:
        answer += f", and fits in {limit:g} GiB."
    else:
        answer += f", and does not fit in {limit:g} GiB."
        ways = [f"a batch of {prediction.largest_batch}"] if prediction.largest_batch else []
        ways += [_REMEDIES[key] for key, saving in prediction.savings.items() if saving.fits]
        if ways:
            answer += f" It would with {' or with '.join(ways)}."
    if prediction.peak_on_old_card_mb:
        answer += f" On a T4 or V100 it needs {prediction.peak_on_old_card_mb / 1024:.2f} GiB."
    return answer


def _room(prediction: Prediction) -> str:
    """Returns a sentence on what each further request takes, and how many fit at once."""
    length = f" of {prediction.tokens:,} tokens" if prediction.tokens else ""
    if prediction.new_tokens:
        length += f" and {prediction.new_tokens:,} new ones"
    cost = f"Each further request{length} takes {number(prediction.further_request_mb, 1)} MiB"
    if prediction.largest_batch is None:
        return f"{cost}. To learn how many fit, add --memory GIB."
    least = "at least " if prediction.largest_batch == LARGEST_BATCH else ""
    return f"{cost}, so {least}{prediction.largest_batch:,} fit at once."


def charts(result: Result) -> Iterator[Figure]:
    from adapterbench.views.charts import parts_chart

    if sizes := {title: each.parts for title, each in predictions(result).items() if each.parts}:
        yield "What fills the memory?", "The predicted peak.", parts_chart(sizes, "MiB")
