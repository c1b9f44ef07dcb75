"""What `fit` found."""

from adapterbench.schema.result import Result
from adapterbench.schema.training import Prediction
from adapterbench.views.document import Block, Grid, Paragraph
from adapterbench.views.grids import spoken
from adapterbench.views.text import MISSING, number

_JOBS = {"inference": "Inference", "training": "Training", "full_training": "Full fine-tuning"}
_PARTS = ("weights", "gradients", "optimizer_state", "kv_cache", "logits", "activations")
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
    sentences = [_answer(title, each, limit) for title, each in predictions(result).items()]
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
    blocks += [Grid.of(savings, left=2)] * bool(savings)
    left_out = "; ".join(result.fit.left_out)
    return [*blocks, Paragraph(f"This counts tensors only, so leave room for: {left_out}.")]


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
    need = f"{title} needs {each.peak_mb / 1024:.2f} GiB"
    if limit is None or each.fits:
        return need + (f", and fits in {limit:g} GiB." if limit else ".")
    ways = [f"a batch of {each.largest_batch}"] * bool(each.largest_batch)
    ways += [_REMEDIES[key] for key, saving in each.savings.items() if saving.fits]
    way_out = f" It would with {' or with '.join(ways)}." * bool(ways)
    return f"{need}, and does not fit in {limit:g} GiB.{way_out}"
