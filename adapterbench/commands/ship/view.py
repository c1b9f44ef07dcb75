"""What `ship` found, for the screen and the page."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from adapterbench.answers.scores import examples_in, main_measure, scores
from adapterbench.commands.ship.analysis import SHARED_WITH_AN_ARM
from adapterbench.commands.ship.events import LLAMA_CPP
from adapterbench.commands.ship.quality import at_first_look
from adapterbench.experiment.arms import ADAPTER
from adapterbench.experiment.engine import engine_label
from adapterbench.files import MIB
from adapterbench.schema.commands import ShippedForm, Shipping
from adapterbench.schema.generation import ArmResult, GenerationInfo
from adapterbench.schema.result import Result
from adapterbench.settings.forms import meaning_of
from adapterbench.stats.samples import BASE
from adapterbench.views.document import Block, Figure, Grid, Heading, Items, Paragraph
from adapterbench.views.models import (
    CUT_OFF,
    ModelRow,
    model_table,
    row_of,
    score_table,
    wrong_answers,
)
from adapterbench.views.text import MISSING, binary, counted, milliseconds, number

KEEPS = {True: "kept", False: "LOST", None: "unsure"}
IN_PEFT = "adapter in PEFT"
_TIME = "Generation ms"
_FITS = {True: "yes", False: "no", None: MISSING}


def conclusion(result: Result) -> str | None:
    return result.shipping.advice if result.shipping else None


def describe(result: Result) -> list[Block]:
    found = result.shipping or Shipping()
    info = result.generation_info
    in_torch, in_a_server = _rows(result)
    blocks: list[Block] = []
    if in_torch:
        blocks += [
            Paragraph(
                "This advice is for transformers. A server may rank the forms otherwise: to ask "
                "it, add --set engine=vllm or --set engine=llama.cpp. Overhead is extra time over "
                "the base, with its 95% interval."
            ),
            model_table(in_torch, without={"Adapter MiB"}),
        ]
    if in_a_server:
        blocks += _of_the_server(found, in_a_server, follows_another=bool(in_torch))
    rows = [*in_torch, *in_a_server]
    blocks += _scores(found, rows, info)
    if not (info.answers or info.matches):
        shifted = [row for row in rows if row.shift is not None]
        blocks += [
            Grid.of({"Model": row.name, "Shift": number(row.shift, 3)} for row in shifted),
            Paragraph(
                "Shift is how far a form moves the adapter's predictions, as a share of how far "
                "the adapter moved the base's. To go by answers, add --set dataset=FILE."
            ),
        ]
    if skipped := [f"No {f.name}: {f.skipped.rstrip('.')}." for f in found.forms if f.skipped]:
        blocks.append(Items(skipped))
    meanings = [f"{row.name}: {meaning_of(row.name)}" for row in rows]
    blocks += [Heading("What the forms are", 4, is_detail=True), Items(meanings)]
    blocks += wrong_answers(info)
    return blocks


def _of_the_server(
    found: Shipping, rows: Sequence[ModelRow], follows_another: bool
) -> Iterator[Block]:
    """Yields the table of the forms that were measured in a server, after what it holds."""
    where = engine_label(next((form.engine for form in found.forms if form.engine), LLAMA_CPP))
    precisions = {form.precision for form in found.forms if form.precision}
    if len(precisions) == 1:
        where += f", in {precisions.pop()}"
    about = f"This table was measured in {where}."
    if follows_another:
        about += " Its times cannot be compared with those above."
    table = model_table(rows)
    if len(rows) > 1:
        about += f" Overhead is extra time over {rows[0].name}."
        table = replace(table, details={*table.details, _TIME})
    yield Paragraph(about)
    yield table


def on_forgetting(info: GenerationInfo) -> Iterator[Block]:
    if info.quality_of(ADAPTER).forgetting is not None:
        text = 'Forgetting comes from the training, so it does not count against "kept".'
        yield Paragraph(text, tight=True)


def closing(result: Result) -> Iterator[Block]:
    """Yields what was written, and the command that serves it."""
    found = result.shipping or Shipping()
    if found.write_error:
        yield Paragraph(f"Nothing was written: {found.write_error}", "error")
    elif found.written:
        what = found.written_form or "The form"
        checked = "Run by its README's own code, it matched the measured form on a few prompts."
        how = checked if found.written_form else "It was checked in a fresh process."
        where = found.written
        if found.written_mb:
            size = binary(found.written_mb * MIB)
            where += f", as {size} of files that load in {found.written_precision}"
        yield Paragraph(f"{what} is written to {where}. {how}")
    for form in found.forms:
        if form.name == found.written_form and False in (form.keeps_quality, form.fits):
            why = "; ".join(form.reasons) or "it does not fit in that memory"
            yield Paragraph(f"Do not deploy it: {why}.", "error")
    if found.serve_command:
        yield Paragraph("To serve it:")
        yield Items([found.serve_command], may_wrap=False)


def _scores(found: Shipping, rows: Sequence[ModelRow], info: GenerationInfo) -> Iterator[Block]:
    """Yields the table of the models that were scored in full, and then that of the first look."""
    glanced = [form.name for form in found.forms if not form.scored_in_full]
    references = [row_of(info, BASE)]
    if found.engine != "transformers":
        references.append(replace(row_of(info, ADAPTER), name=IN_PEFT))
    in_full = [*references, *(row for row in rows if row.name not in glanced)]
    reference = ADAPTER if found.engine == "transformers" else IN_PEFT
    yield from score_table(in_full, info, reference)
    yield from on_forgetting(info)
    at_first = at_first_look(found)
    briefly = [row for row in rows if row.name in glanced]
    if main_measure(at_first, BASE) and main_measure(info, BASE) in (None, "answer_loss"):
        briefly.insert(0, ModelRow(BASE, ArmResult(), scores=scores(at_first, BASE)))
    if briefly:
        text = f"The table below rests on only {counted(examples_in(at_first), 'row')}."
        if glanced:
            text += " None of its forms would be advised."
            text += " To score one on all rows, name it in --form."
        if at_first.matches and any(at_first.matches.cut_off.get(row.name) for row in briefly):
            text += f" {CUT_OFF}"
        yield Paragraph(text)
        yield from islice(score_table(briefly, at_first, ADAPTER), 1)


def charts(result: Result) -> Iterator[Figure]:
    from adapterbench.views.charts import model_charts

    in_torch, in_a_server = _rows(result)
    if not in_torch:
        return model_charts(in_a_server)
    return model_charts(in_torch, timed_apart=in_a_server)


def _rows(result: Result) -> tuple[list[ModelRow], list[ModelRow]]:
    """Returns the rows of the forms that were measured in transformers, and in a server."""
    info = result.generation_info
    measured = [form for form in (result.shipping or Shipping()).forms if form.size_mb]
    in_torch = [row_of_form(form, info) for form in measured if form.against == BASE]
    in_a_server = [row_of_form(form, info) for form in measured if form.against != BASE]
    return in_torch, in_a_server


def row_of_form(form: ShippedForm, info: GenerationInfo) -> ModelRow:
    further = {"Fits": _FITS[form.fits]}
    figures = info.arms.get(form.arm)
    if figures is None:
        # A form in a server is no arm, so it has only the figures of this section.
        figures = ArmResult(**{key: form[key] for key in SHARED_WITH_AN_ARM})
        further[_TIME] = milliseconds(form.total_time)
    return ModelRow(
        form.name,
        figures,
        scores=form,
        shift=form.shift,
        words={"Quality": _quality_of(form)},
        further=further,
    )


def _quality_of(form: ShippedForm) -> str:
    is_open = not form.scored_in_full and form.keeps_quality is None
    return "not judged" if is_open else KEEPS[form.keeps_quality]
