"""What `fit` found."""

from adapterbench.schema.result import Result
from adapterbench.schema.training import Prediction
from adapterbench.studies.fit.search import LARGEST_BATCH
from adapterbench.views.document import Block, Grid, Paragraph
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
    found = {title: result.fit and result.fit[job] for job, title in _JOBS.items()}
    return {title: each for title, each in found.items() if isinstance(each, Prediction)}


def conclusion(result: Result) -> str | None:
    limit = result.fit.memory_gib if result.fit else None
    found = predictions(result)
    if (inference := found.get("Inference")) and inference.adapters:
        title = f"Inference with {counted(inference.adapters, 'adapter')} loaded"
        return f"{_answer(title, inference, limit)} {_room(inference)}".strip()
    sentences = [_answer(title, each, limit) for title, each in found.items()]
    return "\n".join(sentences) or None


def describe(result: Result) -> list[Block]:
    known = {title: each for title, each in predictions(result).items() if each.peak_mb}
    if not (known and result.fit):
        return []
    columns = {title: _column(each) for title, each in known.items()}
    rows = [{"": row} | {t: c[row] for t, c in columns.items()} for row in _column(Prediction())]
    blocks: list[Block] = [Grid.of(row for row in rows if set(row.values()) - {row[""], MISSING})]
    savings = [
        {"Job": title, "With": _REMEDIES[key], "Peak MiB": number(saving.peak_mb)}
        | {"Saves": number(saving.saved_mb), "Fits": _FITS[saving.fits]}
        for title, each in known.items()
        for key, saving in each.savings.items()
    ]
    if savings:
        blocks.append(Grid.of(savings, left=2))
    about = "Tensors are counted. The allocator's reserve and the CUDA context are allowances."
    if result.fit.left_out:
        about = f"This counts tensors only, and leaves out: {'; '.join(result.fit.left_out)}."
    return [*blocks, Paragraph(about)]


def _column(each: Prediction) -> dict[str, str]:
    return {
        "Batch size": number(each.batch_size),
        "Tokens in a row": number(each.tokens),
        "New tokens": number(each.new_tokens),
        **{f"{spoken(part)}, MiB": number(each.parts.get(part), 1) for part in _PARTS},
        "Peak, MiB": number(each.peak_mb, 1),
        "Largest batch": number(each.largest_batch),
    }


def _answer(title: str, each: Prediction, limit: float | None) -> str:
    if each.peak_mb is None:
        return f"{title} has no prediction: {each.unavailable}"
    answer = f"{title} needs {each.peak_mb / 1024:.2f} GiB"
    if limit is None:
        answer += "."
    elif each.fits:
        answer += f", and fits in {limit:g} GiB."
    else:
        answer += f", and does not fit in {limit:g} GiB."
        ways = [f"a batch of {each.largest_batch}"] if each.largest_batch else []
        if ways := ways + [_REMEDIES[key] for key, saving in each.savings.items() if saving.fits]:
            answer += f" It would with {' or with '.join(ways)}."
    if each.peak_on_old_card_mb:
        answer += f" On a T4 or V100 it needs {each.peak_on_old_card_mb / 1024:.2f} GiB."
    return answer


def _room(each: Prediction) -> str:
    length = f" of {each.tokens:,} tokens" if each.tokens else ""
    length += f" and {each.new_tokens:,} new ones" if each.new_tokens else ""
    cost = f"Each further request{length} takes {number(each.further_request_mb, 1)} MiB"
    if each.largest_batch is None:
        return f"{cost}. To learn how many fit, add --memory GIB."
    least = "at least " if each.largest_batch == LARGEST_BATCH else ""
    return f"{cost}, so {least}{each.largest_batch:,} fit at once."
