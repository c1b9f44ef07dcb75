"""The README that is written beside a form: its figures, and how to load it."""

from collections.abc import Iterator

from adapterbench.experiment import Experiment
from adapterbench.experiment.arms import ADAPTER
from adapterbench.schema.generation import GenerationInfo, Quality
from adapterbench.schema.messages import Measurements
from adapterbench.schema.sections import Scores
from adapterbench.schema.shipping import ShippedForm
from adapterbench.stats.samples import BASE
from adapterbench.storage.fingerprint import without_local_paths
from adapterbench.studies.ship.events import GGUF_FILE, Saved
from adapterbench.studies.ship.view import KEEPS
from adapterbench.views.answers import answer_blocks
from adapterbench.views.document import Block, Heading, Items, Paragraph
from adapterbench.views.markdown import markdown
from adapterbench.views.text import number, with_interval


def card(
    experiment: Experiment,
    measured: Measurements,
    info: GenerationInfo,
    form: ShippedForm,
    saved: Saved | None,
) -> str:
    hardware = measured.hardware
    quality = info.quality or {}
    machine = hardware.cpu_model if hardware.device == "cpu" else hardware.accelerator_type
    facts = [
        f"The adapter's quality: {KEEPS[form.keeps_quality]}",
        f"Size: {number(form.size_mb)} MiB",
    ]
    if form.overhead_pct is not None:
        extra = with_interval(form.overhead_pct, form.overhead_ci_pct)
        facts.append(f"Time against {form.against}: {extra}")
    if peak := form.peak_accelerator_memory_mb or form.peak_ram_memory_mb:
        facts.append(f"Peak memory: {number(peak)} MiB")
    rows: dict[str, Scores] = {name: quality.get(name, Quality()) for name in (BASE, ADAPTER)}
    base = without_local_paths(measured.model.model_id, experiment.root)
    blocks: list[Block] = [
        Heading(f"{experiment.name}, as {form.name}", 1),
        Paragraph(f"Made from {base} by adapterbench, and measured on {machine}."),
        Items(facts),
        *answer_blocks(info, rows | {form.name: form}, "Form", ADAPTER),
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
