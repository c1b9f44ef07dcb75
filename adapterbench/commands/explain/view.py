"""What `explain` found, for the terminal, Markdown and the page."""

from collections.abc import Iterator, Mapping
from typing import Any

from adapterbench.analysis.memory import ram_resolution
from adapterbench.experiment.arms import ADAPTER
from adapterbench.schema.causes import Explanation, Part, PhaseSplit, Remedy, Split
from adapterbench.schema.result import Result
from adapterbench.schema.sections import OutputDifference
from adapterbench.views.document import Block, Figure, Grid, Heading, Items, Paragraph
from adapterbench.views.grids import spoken
from adapterbench.views.models import ModelRow, model_table, row_of
from adapterbench.views.text import (
    MISSING,
    binary,
    metric,
    milliseconds,
    number,
    overhead_text,
    percent,
    rough,
)

# How to apply each remedy. Any other is a form that `ship` can write.
_HOW = {
    "merged": "model = model.merge_and_unload()",
    "base_dtype": "load it with autocast_adapter_dtype=False, or cast its parameters",
    "dora_cached": "with peft.helpers.DoraCaching(): model.generate(...)",
    "compiled": "torch.compile the model's forward; the base would gain from that too",
}
_CAUSES = {"dispatch": "dispatch", "arithmetic": "arithmetic", "both": "dispatch and arithmetic"}
_MOST_TYPES = 12
_MOST_OPERATORS = 5
# Rebuilding from weights is mentioned if it is over this share of the extra bytes.
_NOTABLE_SHARE = 0.1

_OF_THE_BASE = "Percent of the base's time"


def describe(result: Result) -> list[Block]:
    found = result.explanation
    if found is None or found.total.overhead_pct is None:
        return []
    unit = result.generation_info.unit.removesuffix("s")
    finding = " ".join(filter(None, [_headline(found), _main_cause(found)]))
    blocks: list[Block] = [Paragraph(finding, "bold"), *_attribution(found)]
    causes = [text for name, split in found.phases.items() for text in _causes(name, split)]
    if causes:
        blocks.append(Items(causes))
    if found.total.attributed:
        blocks += [
            Heading("Where it lies, in percent of the base's time", is_detail=True),
            _parts(found),
        ]
        blocks += _layers(found.total)
    if any(split.extra_per_step.flops is not None for split in found.phases.values()):
        blocks += [
            Heading("What the adapter adds", is_detail=True),
            _work(found, unit),
            *_operators(found),
        ]
    blocks.append(Heading("Remedies"))
    blocks += _remedies(result, found)
    if found.trace:
        blocks.append(Paragraph(f"A trace for Perfetto: {found.trace}"))
    return blocks


def _headline(found: Explanation) -> str:
    total = found.total
    text = f"The adapter's overhead is {overhead_text(total)}."
    if total.verdict != "slower":
        return f"{text} That leaves no clear cost to explain."
    return text


def _main_cause(found: Explanation) -> str | None:
    """Returns the cause in the phase that has the largest overhead."""
    known = {name: phase for name, phase in found.phases.items() if phase.bound}
    if found.total.verdict != "slower" or not known:
        return None
    name = max(known, key=lambda name: known[name].overhead_pct or 0)
    phase = known[name]
    step = phase.extra_per_step
    if _rebuilds_much(phase):
        return f"Each {name} step rebuilds {binary(step.rebuilt_bytes)} of weights."
    if phase.bound == "dispatch":
        return f"Most of it is dispatch: {number(step.operator_calls)} more calls a {name} step."
    return f"In {name}, the cost is {_CAUSES[phase.bound or 'both']}."


def _rebuilds_much(phase: PhaseSplit) -> bool:
    step = phase.extra_per_step
    rebuilt_bytes = step.rebuilt_bytes or 0
    extra_bytes = step.bytes or 0
    return bool(phase.largest_rebuilt) and rebuilt_bytes > _NOTABLE_SHARE * extra_bytes


def _attribution(found: Explanation) -> Iterator[Block]:
    total = found.total
    if total.verdict != "slower" or not (total.attributed and total.unattributed):
        return
    where = "adapted modules" if found.modules == "adapted" else "modules of the base"
    attributed = _whole_percent(total.attributed.share)
    unattributed = _whole_percent(total.unattributed.share)
    yield Paragraph(
        f"Of that overhead, {attributed} lies in {total.attributed.modules} {where}, "
        f"and {unattributed} could not be attributed."
    )


def _whole_percent(share: float | None) -> str:
    return MISSING if share is None else f"{share:z.0%}"


def _causes(name: str, phase: PhaseSplit) -> Iterator[str]:
    if not phase.bound:
        return
    step = phase.extra_per_step
    base = phase.base_per_step
    yield (
        f"{spoken(name)}: the cost is {_CAUSES[phase.bound]}. A step has "
        f"{number(step.operator_calls)} more operator calls"
        f"{_percent_of_base(step.operator_calls, base.operator_calls)} and "
        f"{metric(step.flops)} more FLOPs{_percent_of_base(step.flops, base.flops)}."
    )
    if phase.largest_rebuilt and _rebuilds_much(phase):
        text = (
            f"{spoken(name)}: every step rebuilds {binary(step.rebuilt_bytes)} from weights alone, "
            f"in tensors of up to {' x '.join(map(str, phase.largest_rebuilt))}."
        )
        if step.rebuilt_flops and step.flops:
            text += f" That is {step.rebuilt_flops / step.flops:.0%} of the extra FLOPs."
        yield text


def _percent_of_base(extra: float | None, base: float | None) -> str:
    return f" ({percent(100 * extra / base)})" if extra and base else ""


def _scopes(found: Explanation) -> dict[str, Split]:
    """Returns the splits by column heading: each phase if there are several, and the total."""
    scopes: dict[str, Split] = {spoken(name): split for name, split in found.phases.items()}
    if len(scopes) <= 1:
        return {"Total": found.total}
    return scopes | {"Total": found.total}


def _parts(found: Explanation) -> Grid:
    """Returns the table of overhead by type of module, with the most costly types first."""
    total = found.total
    types = total.by_module_type
    scopes = _scopes(found)
    dearest = sorted(types, key=lambda name: -types[name].overhead_pct)[:_MOST_TYPES]

    def row(label: str, parts: list[Part | Split | None], share: float | None) -> dict[str, str]:
        cells = zip(scopes, map(overhead_text, parts), strict=True)
        return {"Part": label, **dict(cells), "Share": _whole_percent(share)}

    splits = list(scopes.values())
    rows = [
        row(
            f"{name} ({types[name].modules})",
            [s.by_module_type.get(name) for s in splits],
            types[name].share,
        )
        for name in dearest
    ]
    assert total.attributed and total.unattributed
    if len(types) > len(dearest):
        label = f"all {len(types)} types"
        rows.append(row(label, [s.attributed for s in splits], total.attributed.share))
    rows.append(row("not attributed", [s.unattributed for s in splits], total.unattributed.share))
    rows.append(row("lockstep overhead", [*splits], None if total.attributed.share is None else 1))
    return Grid.of(rows)


def _layers(total: Split) -> Iterator[Block]:
    layers = sorted(total.by_layer.items(), key=lambda pair: pair[1].overhead_pct)
    if len(layers) > 1:
        cheapest, least = layers[0]
        dearest, most = layers[-1]
        yield Paragraph(
            f"The {len(layers)} layers take from {least.overhead_pct:+z.2f}% ({cheapest}) to "
            f"{most.overhead_pct:+z.2f}% ({dearest})."
        )


def _work(found: Explanation, unit: str) -> Grid:
    """Returns the table of the work that the adapter adds, with a column for each phase."""

    def column(phase: PhaseSplit) -> dict[str, str]:
        step = phase.extra_per_step
        per_unit = phase.extra_per_unit
        arithmetic = MISSING
        if phase.arithmetic_share is not None:
            arithmetic = f"about {round(phase.arithmetic_share, 1):.0%}"
        return {
            "Operator calls per step": number(step.operator_calls),
            f"Operator calls per {unit}": number(per_unit.operator_calls, 1),
            f"FLOPs per {unit}": metric(per_unit.flops),
            f"Bytes moved per {unit}": binary(per_unit.bytes),
            "Casts per step": number(step.casts),
            **{f"  {kind}": number(count) for kind, count in phase.casts.items()},
            "Rebuilt from weights per step": binary(step.rebuilt_bytes),
            "Time in arithmetic": arithmetic,
        }

    columns = {
        spoken(name): column(phase)
        for name, phase in found.phases.items()
        if phase.extra_per_step.flops is not None
    }
    longest = max(columns.values(), key=len)
    labels = dict.fromkeys([*longest, *(label for cells in columns.values() for label in cells)])
    rows = [[label, *(cells.get(label, MISSING) for cells in columns.values())] for label in labels]
    return Grid(["", *columns], rows)


def _operators(found: Explanation) -> Iterator[Block]:
    """Lists the extra operators of the phase that repeats, which is the last that has any."""
    phases = [(name, split) for name, split in found.phases.items() if split.operators]
    if phases:
        name, phase = phases[-1]
        listed = ", ".join(
            f"{operator} ({number(extra.calls)} calls, {milliseconds(max(extra.time, 0))} ms)"
            for operator, extra in list(phase.operators.items())[:_MOST_OPERATORS]
        )
        yield Paragraph(f"Extra in each {spoken(name).lower()} step, under the profiler: {listed}.")


def _remedies(result: Result, found: Explanation) -> Iterator[Block]:
    quality = result.generation_info.quality or {}
    subject = result.generation_info.subject or ""
    tried = _tried(found)
    if tried:
        yield model_table(_model_rows(result), without={"Size MiB", "Adapter MiB"})
        yield Paragraph("Overhead is over the base, and change is against the adapter as it is.")
    notes = [f"{name}: {_advice(name, remedy)}" for name, remedy in tried.items()]
    notes += [
        f"{name}: not tried: {remedy.skipped.rstrip('.')}"
        for name, remedy in found.remedies.items()
        if remedy.skipped
    ]
    yield Items(notes)
    if tried and result.generation_info.memory.method:
        resolution = ram_resolution(result, subject, *tried)
        yield Paragraph(f"A difference in RAM of under {resolution:.0f} MiB may be chance.")
    if tried and subject in quality and quality[subject].unchanged:
        yield Paragraph(
            "This adapter is the identity, so its output is easy to keep. To judge a remedy's "
            "effect, explain a trained one."
        )


def _tried(found: Explanation) -> dict[str, Remedy]:
    """Returns the remedies that were timed, with the one that saves most first."""
    tried = [(name, remedy) for name, remedy in found.remedies.items() if remedy.change]
    return dict(sorted(tried, key=lambda pair: -(pair[1].gain_pct or 0)))


def _model_rows(result: Result) -> list[ModelRow]:
    """Returns the row of the adapter as it is, and one for each remedy that was timed."""
    info = result.generation_info
    rows = [row_of(info, ADAPTER)]
    for name, remedy in _tried(result.explanation or Explanation()).items():
        words = {"Output": _output(remedy.output)}
        rows.append(ModelRow(name, info.arms[name], change=remedy.change, words=words))
    return rows


def _advice(name: str, remedy: Remedy) -> str:
    if remedy.verdict == "faster":
        return _HOW.get(name, f"ship PATH --write FOLDER --form {name}")
    return "slower here, so leave it" if remedy.verdict == "slower" else "no clear gain here"


def _output(difference: OutputDifference | None) -> str:
    if difference is None or not difference.is_finite:
        return "not compared"
    if difference.unchanged is None:
        return "may be only rounding"
    if difference.unchanged:
        return "unchanged"
    if difference.top1_agreement is None:
        relative = difference.relative_difference or 0
        return f"differs by {rough(100 * relative)}%"
    return (
        f"top-1 agreement {difference.top1_agreement:.1%}, KL {difference.kl_divergence or 0:.2g}"
    )


def charts(result: Result) -> Iterator[Figure]:
    from adapterbench.views.charts import bar_chart, interval_row, line_chart, model_charts

    def rows_of_parts(parts: Mapping[str, Part], phase: str) -> list[dict[str, Any]]:
        return [interval_row(name, phase, p.overhead) for name, p in parts.items() if p.overhead]

    found = result.explanation or Explanation()
    types = []
    layers = []
    for phase, split in found.phases.items():
        rest = {"not attributed": split.unattributed} if split.unattributed else {}
        types += rows_of_parts(split.by_module_type | rest, phase)
        layers += rows_of_parts(split.by_layer, phase)
    if types:
        types.sort(key=lambda row: row["name"] == "not attributed")
        caption = "The parts of a phase add up to its overhead."
        yield "By module type", caption, bar_chart(types, _OF_THE_BASE)
    names = list(dict.fromkeys(row["name"] for row in layers))
    if len(names) > 1:
        # If all layers are in one list, such as "model.layers", their numbers are enough as labels.
        parents = {name.rpartition(".")[0] for name in names if name[-1:].isdigit()}
        prefix = f"{parents.pop()}." if len(parents) == 1 else ""
        layers = [row | {"x": row["name"].removeprefix(prefix)} for row in layers]
        yield "By layer", "In the model's order.", line_chart(layers, "Layer", _OF_THE_BASE)
    if _tried(found):
        yield from model_charts(_model_rows(result))
