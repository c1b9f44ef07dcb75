"""What `ship` found."""

from collections.abc import Sequence

from adapterbench.experiment.arms import ADAPTER
from adapterbench.schema.generation import Quality
from adapterbench.schema.result import Result
from adapterbench.schema.sections import Scores
from adapterbench.schema.shipping import ShippedForm, Shipping
from adapterbench.stats.samples import BASE
from adapterbench.views.answers import answer_blocks, wrong_answers
from adapterbench.views.document import Block, Grid, Items, Paragraph
from adapterbench.views.text import MISSING, milliseconds, number, with_interval

KEEPS = {True: "kept", False: "LOST", None: "unsure"}
_FITS = {True: "yes", False: "no", None: MISSING}


def conclusion(result: Result) -> str | None:
    return result.shipping.advice if result.shipping else None


def describe(result: Result) -> list[Block]:
    found = result.shipping or Shipping()
    info = result.generation_info
    measured = [form for form in found.forms if form.size_mb]
    in_torch = [form for form in measured if form.against == BASE]
    blocks: list[Block] = [
        Paragraph("Overhead is extra time over the base, with its 95% interval. Memory is in MiB."),
        _costs(in_torch, with_times=False),
    ]
    if served := [form for form in measured if form.against != BASE]:
        apart = f"In llama.cpp, whose times stand apart. Overhead is against {served[0].name}."
        blocks += [Paragraph(apart), _costs(served, with_times=True)]
    rows: dict[str, Scores] = {BASE: (info.quality or {}).get(BASE, Quality())}
    blocks += answer_blocks(info, rows | {form.name: form for form in measured}, "Form", ADAPTER)
    if not (info.answers or info.matches):
        blocks += [
            Grid.of({"Form": form.name, "Shift": number(form.shift, 3)} for form in measured[1:]),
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


def _costs(forms: Sequence[ShippedForm], with_times: bool) -> Grid:
    return Grid.of(
        (
            {
                "Form": form.name,
                "Quality": KEEPS[form.keeps_quality],
                "Time ms": milliseconds(form.total_time) if with_times else MISSING,
                "Overhead": with_interval(form.overhead_pct, form.overhead_ci_pct),
                "Size": number(form.size_mb),
                "Peak RAM": number(form.peak_ram_memory_mb),
                "Peak GPU": number(form.peak_accelerator_memory_mb),
                "Fits": _FITS[form.fits],
            }
            for form in forms
        ),
        left=2,
    )
