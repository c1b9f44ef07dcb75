"""The README that is written beside a form."""

from collections.abc import Iterator
from dataclasses import replace

from adapterbench.commands.ship.events import ADAPTER_NAME, Recipe
from adapterbench.commands.ship.view import IN_PEFT, KEEPS, on_forgetting, row_of_form
from adapterbench.experiment.arms import ADAPTER
from adapterbench.experiment.engine import engine_label
from adapterbench.experiment.experiment import Experiment
from adapterbench.files import MIB
from adapterbench.schema.commands import ShippedForm
from adapterbench.schema.events import Measurements
from adapterbench.schema.generation import GenerationInfo
from adapterbench.stats.samples import BASE
from adapterbench.storage.fingerprint import without_local_paths
from adapterbench.views.document import Block, Heading, Items, Paragraph
from adapterbench.views.markdown import markdown
from adapterbench.views.models import row_of, score_table
from adapterbench.views.text import binary, change_text, number


def readme_of(
    experiment: Experiment,
    measured: Measurements,
    info: GenerationInfo,
    form: ShippedForm,
    recipe: Recipe,
) -> str:
    """Returns the text of a form's README: its figures, and how to load it."""
    hardware = measured.hardware
    machine = hardware.cpu_model if hardware.device == "cpu" else hardware.accelerator_type
    assert form.size_mb, "only a form that was measured is written"
    facts = [
        f"The adapter's quality: {KEEPS[form.keeps_quality]}",
        f"Precision of these files: {recipe.precision}",
        f"Prompt format: {recipe.prompt_format}",
        f"Size in memory, as it was measured: {binary(form.size_mb * MIB)}",
    ]
    if form.overhead_pct is not None:
        extra = change_text(form.overhead)
        facts.append(f"Time against {form.against}: {extra}")
    if peak := form.peak_accelerator_memory_mb or form.peak_ram_memory_mb:
        facts.append(f"Peak memory: {number(peak)} MiB")
    if recipe.needs:
        facts.append(f"It needs its base, {recipe.needs}, which is not in this folder")
    rows = [row_of(info, BASE)]
    reference = IN_PEFT if form.engine else ADAPTER
    if form.arm != ADAPTER:
        rows.append(replace(row_of(info, ADAPTER), name=reference))
    base = without_local_paths(measured.model.model_id, experiment.root)
    precision = form.precision or ", ".join(measured.model.base_dtypes or ())
    engine = f"{engine_label(form.engine) if form.engine else 'transformers'} ({precision})"
    blocks: list[Block] = [
        Heading(f"{experiment.name}, as {form.name}", 1),
        Paragraph(f"Made from {base} by adapterbench, and measured in {engine} on {machine}."),
        Items(facts),
        Paragraph("Time, size and memory hold only for the precision that they were measured in."),
        *score_table([*rows, row_of_form(form, info)], info, reference),
        *on_forgetting(info),
    ]
    return "\n".join([markdown(blocks), *_how_to_use(form, recipe)])


def _how_to_use(form: ShippedForm, recipe: Recipe) -> Iterator[str]:
    """Yields the last paragraphs of the README. Its last code block is what checks the folder."""
    verifying = (
        "To check the running server, put the checkpoint that you trained in place of CHECKPOINT: "
        "`adapterbench verify CHECKPOINT --endpoint http://127.0.0.1:8000 "
        f"--adapter-name {ADAPTER_NAME}`.\n"
    )
    if form.engine:
        yield "To serve it, run this in this folder. It is what was run to check the files.\n"
        yield f"```sh\n{recipe.code}\n```\n"
        if "--enforce-eager" in recipe.code:
            yield "`--enforce-eager` saves minutes of compiling on a CPU. On a GPU, leave it out.\n"
        if form.engine == "vllm":
            yield verifying
        return
    if recipe.vllm_command:
        yield f"To serve it with vLLM under the name `{ADAPTER_NAME}`, run this in this folder.\n"
        yield f"```sh\n{recipe.vllm_command}\n```\n"
        yield verifying
    yield (
        "To load it, run this in this folder. It is what was run to check the files. Any prompt in "
        "it is only an example, so put in one of your own.\n"
    )
    yield f"```python\n{recipe.code}\n```\n"
