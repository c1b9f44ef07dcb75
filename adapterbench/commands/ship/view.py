"""What `ship` found, for the screen and for the README beside a written form."""

from collections.abc import Iterator

from adapterbench.commands.ship.analysis import SHARED_WITH_AN_ARM
from adapterbench.commands.ship.events import GGUF_FILE, Saved
from adapterbench.experiment.arms import ADAPTER
from adapterbench.experiment.experiment import Experiment
from adapterbench.schema.commands import ShippedForm, Shipping
from adapterbench.schema.events import Measurements
from adapterbench.schema.generation import ArmResult, GenerationInfo
from adapterbench.schema.result import Result
from adapterbench.stats.samples import BASE
from adapterbench.storage.fingerprint import without_local_paths
from adapterbench.views.document import Block, Figure, Grid, Heading, Items, Paragraph
from adapterbench.views.markdown import markdown
from adapterbench.views.models import ModelRow, model_table, row_of, score_table, wrong_answers
from adapterbench.views.text import MISSING, change_text, milliseconds, number

KEEPS = {True: "kept", False: "LOST", None: "unsure"}
_FITS = {True: "yes", False: "no", None: MISSING}


def conclusion(result: Result) -> str | None:
    return result.shipping.advice if result.shipping else None


def describe(result: Result) -> list[Block]:
    found = result.shipping or Shipping()
    info = result.generation_info
    in_torch, in_llama_cpp = _rows(result)
    blocks: list[Block] = [
        Paragraph("Overhead is extra time over the base, with its 95% interval."),
        model_table(in_torch, without={"Adapter MiB"}),
    ]
    if in_llama_cpp:
        first = in_llama_cpp[0].name
        apart = f"In llama.cpp, whose times stand apart. Overhead is against {first}."
        blocks += [Paragraph(apart), model_table(in_llama_cpp)]
    rows = [*in_torch, *in_llama_cpp]
    blocks += score_table([row_of(info, BASE), *rows], info, reference=ADAPTER)
    if not (info.answers or info.matches):
        blocks += [
            Grid.of({"Model": row.name, "Shift": number(row.shift, 3)} for row in rows[1:]),
            Paragraph(
                "Shift is how far a form moves the adapter's predictions, as a share of how far "
                "the adapter moved the base's. To go by answers, add --set dataset=FILE."
            ),
        ]
    if skipped := [f"No {f.name}: {f.skipped.rstrip('.')}." for f in found.forms if f.skipped]:
        blocks.append(Items(skipped))
    if found.write_error:
        blocks.append(Paragraph(f"Nothing was written: {found.write_error}", "error"))
    elif found.written:
        blocks.append(Paragraph(f"Written to {found.written}, and checked in a fresh process."))
    return [*blocks, *wrong_answers(info)]


def charts(result: Result) -> Iterator[Figure]:
    from adapterbench.views.charts import model_charts

    in_torch, in_llama_cpp = _rows(result)
    return model_charts(in_torch, timed_apart=in_llama_cpp)


def _rows(result: Result) -> tuple[list[ModelRow], list[ModelRow]]:
    """Returns the rows of the forms that were measured in transformers, and in llama.cpp."""
    info = result.generation_info
    measured = [form for form in (result.shipping or Shipping()).forms if form.size_mb]
    in_torch = [_row(form, info) for form in measured if form.against == BASE]
    in_llama_cpp = [_row(form, info) for form in measured if form.against != BASE]
    return in_torch, in_llama_cpp


def _row(form: ShippedForm, info: GenerationInfo) -> ModelRow:
    further = {"Fits": _FITS[form.fits]}
    figures = info.arms.get(form.name)
    if figures is None:
        # A form in llama.cpp is no arm, so it has only the figures of this section.
        figures = ArmResult(**{key: form[key] for key in SHARED_WITH_AN_ARM})
        further["Time ms"] = milliseconds(form.total_time)
    return ModelRow(
        form.name,
        figures,
        scores=form,
        shift=form.shift,
        words={"Quality": KEEPS[form.keeps_quality]},
        further=further,
    )


def card(
    experiment: Experiment,
    measured: Measurements,
    info: GenerationInfo,
    form: ShippedForm,
    saved: Saved | None,
) -> str:
    """Returns the README that is written beside a form: its figures, and how to load it."""
    hardware = measured.hardware
    machine = hardware.cpu_model if hardware.device == "cpu" else hardware.accelerator_type
    facts = [
        f"The adapter's quality: {KEEPS[form.keeps_quality]}",
        f"Size: {number(form.size_mb)} MiB",
    ]
    if form.overhead_pct is not None:
        extra = change_text(form.overhead)
        facts.append(f"Time against {form.against}: {extra}")
    if peak := form.peak_accelerator_memory_mb or form.peak_ram_memory_mb:
        facts.append(f"Peak memory: {number(peak)} MiB")
    rows = [row_of(info, name) for name in (BASE, ADAPTER) if name != form.name]
    base = without_local_paths(measured.model.model_id, experiment.root)
    blocks: list[Block] = [
        Heading(f"{experiment.name}, as {form.name}", 1),
        Paragraph(f"Made from {base} by adapterbench, and measured on {machine}."),
        Items(facts),
        *score_table([*rows, _row(form, info)], info, reference=ADAPTER),
    ]
    loading = without_local_paths("\n".join(_loading(saved)), experiment.root)
    return f"{markdown(blocks)}\nTo load it, in this folder:\n\n```\n{loading}\n```\n"


def _loading(saved: Saved | None) -> Iterator[str]:
    """Yields the lines of code that load the form. `saved` is None for a GGUF form."""
    if saved is None:
        yield f"llama-server --model {GGUF_FILE}"
        return
    yield f"from transformers import {saved.auto_class}"
    # Left to itself, transformers downloads kernels, which are not those that were measured.
    options = f'device_map="auto", use_kernels={saved.use_kernels}'
    if saved.base is None:
        yield f'model = {saved.auto_class}.from_pretrained(".", {options})'
        return
    arguments = ", ".join(f"{key}={value!r}" for key, value in saved.base.items())
    yield "from peft import PeftModel"
    yield f"base = {saved.auto_class}.from_pretrained({arguments}, {options})"
    if saved.vocabulary:
        yield f"base.resize_token_embeddings({saved.vocabulary})"
    yield 'model = PeftModel.from_pretrained(base, ".")'
