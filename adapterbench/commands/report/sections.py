"""The sections of a report, for the page and for Markdown alike, and each result's panel.

A panel is the dialog that opens on the page when a result's name is clicked.
"""

import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import PurePosixPath

from adapterbench.analysis.headline import leading_arm
from adapterbench.analysis.memory import ram_resolution
from adapterbench.commands import view_of
from adapterbench.commands.report import charts, overview, published_view, tables
from adapterbench.commands.report.leaderboards import Curve, Group, Leaderboards
from adapterbench.schema.generation import GenerationInfo
from adapterbench.stats.samples import BASE
from adapterbench.storage.comparability import Conditions
from adapterbench.storage.result_sets import Entry
from adapterbench.views import load
from adapterbench.views.document import Block, Charts, Fold, Heading, Items, Paragraph
from adapterbench.views.models import rows_of, score_table
from adapterbench.views.summary import StudyView

_MAX_INPUTS_SHOWN = 20
_MAX_INPUT_CHARS = 600


@dataclass(frozen=True)
class Section:
    anchor: str
    heading: str
    blocks: list[Block]
    gist: str = ""
    """What the list of contents says of it."""
    search: str = ""
    """What the page's filter finds it by, where it is about one result."""


def sections(found: Leaderboards) -> Iterator[Section]:
    if rows := found.published:
        narrow = partial(charts.accuracy_chart, rows, width=300)
        blocks: list[Block] = [
            Paragraph(published_view.ABOUT, "quiet"),
            Charts(partial(charts.published_figures, rows), draw_narrow=narrow),
            replace(published_view.table(rows, found.groups[0]), sortable=True),
        ]
        yield Section(
            "published", published_view.HEADING, blocks, gist=published_view.finding(rows)
        )
    for number, group in enumerate(found.groups, 1):
        title = tables.title(group.conditions, owner=group.entries[0].name)
        blocks = list(_leaderboard(group))
        yield Section(f"group-{number}", title, blocks, gist=overview.finding(group))
    for number, entry in enumerate(found.studies, 1):
        view = view_of(entry.result)
        search = tables.name_cell(entry).search
        blocks = list(_study(entry, view))
        yield Section(f"study-{number}", view.heading(entry.result), blocks, search=search)
    if found.sweeps:
        yield Section("sweeps", "Sweeps", [b for curve in found.sweeps for b in _sweep(curve)])
    if found.histories:
        table = Fold("As a table", [tables.history_table(found.histories)])
        yield Section(
            "history", "History", [Charts(partial(charts.history_figures, found.histories)), table]
        )
    if found.unranked:
        why = Paragraph("These have no interval, so they are too noisy to rank.")
        yield Section("unranked", "Not ranked", [why, tables.unranked_table(found.unranked)])
    if found.failed:
        errors = [f"{entry.name}: {entry.result.run_info.error}" for entry in found.failed]
        yield Section("failed", "Failed", [Items(errors)])
    if found.skipped:
        yield Section("skipped", "Skipped files", [Items(found.skipped)])


def panel(entry: Entry, found: Leaderboards) -> Section:
    blocks = list(_panel(entry, found))
    return Section(tables.anchor(entry), entry.name, blocks)


def _leaderboard(group: Group) -> Iterator[Block]:
    about = [f"{tables.subtitle(group.conditions)}.", overview.untrained(group)]
    yield Paragraph(" ".join(filter(None, about)), "quiet")
    if mixed := tables.mixed_code(group):
        yield Paragraph(mixed, "warning")
    yield replace(tables.leaderboard(group), sortable=len(group.entries) > 1)
    if len(group.entries) > 1:
        narrow = partial(charts.overhead_chart, group, width=200)
        yield Charts(partial(charts.overhead_figures, group), draw_narrow=narrow)
        yield Charts(partial(charts.trade_off_figures, group))
    for entry in group.entries:
        yield from _under_load(entry)
    yield Fold("The inputs", list(_inputs(group)))


def _inputs(group: Group) -> Iterator[Block]:
    """Yields the inputs of the run that timed the most of them."""
    results = (entry.result for entry in group.entries)
    result = max(results, key=lambda each: _prompts_shown(each.generation_info))
    for name, category in result.generation_info.by_category.items():
        yield Heading(name)
        for sample in category.samples[:_MAX_INPUTS_SHOWN]:
            file = sample.image or sample.audio
            text = f"[{file}] {sample.prompt or ''}".strip() if file else sample.prompt
            if text:
                shown = text if len(text) <= _MAX_INPUT_CHARS else f"{text[:_MAX_INPUT_CHARS]}..."
                yield Paragraph(shown, "quote")
    if result.run_info.private_text and not _prompts_shown(result.generation_info):
        yield Paragraph("Their text is left out, since git does not track their file.", "quiet")


def _prompts_shown(info: GenerationInfo) -> int:
    samples = (sample for category in info.by_category.values() for sample in category.samples)
    return sum(bool(sample.prompt or sample.image or sample.audio) for sample in samples)


def _under_load(entry: Entry) -> Iterator[Block]:
    result = entry.result
    if result.concurrency or result.enabling_lora:
        yield Heading(f"{entry.name} {'under load' if result.concurrency else 'with LoRA off'}")
        yield from load.answers(result)
        yield from load.tables(result.concurrency or (), detailed=True)
    if result.concurrency:
        yield Charts(partial(charts.load_figures, result))


def _study(entry: Entry, view: StudyView) -> Iterator[Block]:
    apart = "This is a run of its own, so its figures can differ from a leaderboard's."
    link = "Its config and command", tables.anchor(entry)
    yield Paragraph(f"{tables.study_subtitle(entry)}. {apart}", "quiet", link=link)
    yield from view.blocks(entry.result)
    if any(len(arm.by_category) > 1 for arm in entry.result.generation_info.arms.values()):
        yield Paragraph(overview.MEANS, "quiet")
    yield from _warnings(entry)
    yield Charts(partial(view.charts, entry.result))
    yield from _under_load(entry)


def _sweep(curve: Curve) -> Iterator[Block]:
    yield Heading(f"Sweep of {curve.experiment} over {', '.join(curve.keys)}")
    yield Paragraph(f"On {tables.machine(Conditions.of(curve.entries[0].result))}.", "quiet")
    yield tables.sweep_table(curve)
    yield Charts(partial(charts.sweep_figures, curve))


def _warnings(entry: Entry) -> Iterable[Block]:
    return (Paragraph(f"Warning: {text}", "warning") for text in entry.result.run_info.warnings)


def _panel(entry: Entry, found: Leaderboards) -> Iterator[Block]:
    energy = entry.result.generation_info.energy
    yield Paragraph(f"{tables.study_subtitle(entry)}.", "quiet")
    yield from map(Paragraph, overview.sentences(entry))
    yield from _warnings(entry)
    if energy and energy.source and energy.reason:
        yield Paragraph(f"Energy: {energy.reason}")
    if command := overview.command(entry):
        yield Heading("Measure it again")
        yield Paragraph(command, "command")
    engine = entry.result.meta_info.engine
    if engine and engine.flags:
        yield Paragraph(f"The server's flags were: {shlex.join(engine.flags)}", "quiet")
    if config := overview.config(entry):
        yield Heading("Config")
        yield Paragraph(config, "code")
    if studies := overview.studies_of(entry, found):
        yield Heading("Studies")
        for number, study in studies:
            study_heading = view_of(study.result).heading(study.result)
            yield Paragraph("", link=(study_heading, f"study-{number}"))
    info = entry.result.generation_info
    if not entry.is_study and (scores := list(score_table(rows_of(info), info, reference=BASE))):
        yield Heading("Exact match, score and loss")
        yield from scores
    for heading, caption, table in tables.details(entry.result):
        yield Heading(heading)
        if caption:
            yield Paragraph(caption, "quiet")
        yield table
    if entry.result.generation_info.memory.method:
        resolution = ram_resolution(entry.result, leading_arm(entry.result)[0])
        yield Paragraph(f"RAM is good to about {resolution:.0f} MiB.", "quiet")
    yield Paragraph(_origin(entry), "quiet")


def _origin(entry: Entry) -> str:
    """Returns a sentence with a result's date, its file and its package versions."""
    file = "/".join(PurePosixPath(entry.place.replace("\\", "/")).parts[-2:])
    versions = [
        f"{key.removesuffix('-version')} {version}"
        for key, version in entry.result.meta_info.package_info.items()
        if version and key.endswith("-version")
    ]
    return f"Measured {entry.started:%Y-%m-%d %H:%M} UTC, in {file}, with {', '.join(versions)}."
