"""Fills the user's folder with one form, but only once its files have been checked."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from adapterbench.analysis.figures import generation_info
from adapterbench.answers.scores import by_row
from adapterbench.commands.ship.analysis import divergence_in, served_as, shipping_of
from adapterbench.commands.ship.events import (
    LLAMA_CPP,
    Draft,
    Recipe,
    Reload,
    Saved,
    Served,
    ShipOptions,
    Written,
    command_in,
)
from adapterbench.commands.ship.readme import readme_of
from adapterbench.errors import InputError
from adapterbench.experiment.arms import ADAPTER
from adapterbench.experiment.experiment import Experiment
from adapterbench.files import MIB, label, scratch_folder
from adapterbench.runner import timeout_of
from adapterbench.runner.supervisor import supervise
from adapterbench.schema.commands import ShippedForm
from adapterbench.schema.events import Event, Measurements, Progress, Report
from adapterbench.schema.generation import GenerationInfo
from adapterbench.spawning import head_start

DRAFT_PREFIX = ".adapterbench-draft-"

Stamps = dict[Path, tuple[int, int]]
"""For each file, its size and the time at which it was last written."""


def stamps_of(experiment: Experiment) -> Stamps:
    """Returns the stamps of the adapter's files, and of the base's if that is a local folder."""
    weights = experiment.adapter.weights if experiment.adapter else None
    folders = [weights.parent] if weights else []
    if os.path.isdir(experiment.model):
        folders.append(Path(experiment.model))
    files = (file for folder in folders for file in folder.glob("*") if _is_of_a_model(file))
    return {file: (file.stat().st_size, file.stat().st_mtime_ns) for file in files}


def _is_of_a_model(file: Path) -> bool:
    """Tells a model's own files from the logs that a trainer may go on writing beside them."""
    return file.is_file() and bool(
        re.search(r"model|config|token|vocab|merges|template", file.name)
    )


def write(
    experiment: Experiment, measured: Measurements, stamps: Stamps, report: Report, verbose: bool
) -> Written:
    """Writes the form that was named, or else the chosen one, and says how that went."""
    options = experiment.options_as(ShipOptions)
    info = generation_info(experiment, measured)
    found = shipping_of(experiment, measured, info, is_done=True)
    name = options.named[0] if len(options.named) == 1 else found.choice
    form = next((each for each in found.forms if each.name == name), None)
    if not form or (options.named and form.name not in options.named):
        return Written(
            error="no form was chosen. To write one all the same, name it alone in --form."
        )
    if form.skipped:
        return Written(error=f"there is no {form.name}: {form.skipped.rstrip('.')}.")
    assert options.target
    served = served_as(form.name, measured) if form.engine else None
    try:
        with (
            _draft_of(options.target, replaces=options.target_is_ours) as draft,
            head_start(f"{__package__}.reloading", verbose),
        ):
            writer = _Writer(experiment, report, verbose)
            recipe = writer.move(served, draft) if served else writer.save(form, info, draft)
            readme = draft / "README.md"
            text = readme_of(experiment, measured, info, form, recipe)
            readme.write_text(text, encoding="utf-8")
            # safetensors lets only the owner read its files, and a server may be another user.
            for weights in draft.rglob("*.safetensors"):
                shutil.copymode(readme, weights)
            # The check runs one level further down, where no path relative to the draft would work.
            (elsewhere := draft.parent / "elsewhere").mkdir()
            moved = draft.rename(elsewhere / draft.name)
            _require_unchanged(stamps, experiment)
            writer.check(Reload(experiment, moved, recipe, form.engine))
            moved.rename(draft)
            size = sum(file.stat().st_size for file in draft.rglob("*") if file.is_file())
    except InputError as error:
        return Written(error=str(error))
    except OSError as error:
        return Written(error=f"{error.filename or options.target}: {error.strerror}.")
    written = Written(form.name, precision=recipe.precision, size_mb=round(size / MIB, 4))
    if not served:
        return written
    given = experiment.server
    named_by_the_user = given.program if form.engine == LLAMA_CPP else given.vllm
    # The README's command begins with the program's usual name.
    program = named_by_the_user or recipe.code.split()[0]
    command = command_in(options.target, os.path.expanduser(program), served.command)
    return replace(written, serve_command=command)


def _require_unchanged(stamps: Stamps, experiment: Experiment) -> None:
    now = stamps_of(experiment)
    for file in stamps.keys() | now.keys():
        if stamps.get(file) != now.get(file):
            raise InputError(
                f"{label(file)} changed while it was measured, so the figures may not be its own. "
                "Run ship again, on a copy if training still goes on."
            )


@contextmanager
def _draft_of(target: Path, replaces: bool) -> Iterator[Path]:
    """Yields an empty folder, whose files move into `target` if the block ends well.

    The draft lies inside the target. So the target itself is never replaced, and keeps its mode,
    its owner and whatever is mounted on it.
    """
    is_new = not target.exists()
    target.mkdir(parents=True, exist_ok=True)
    try:
        with scratch_folder(target, DRAFT_PREFIX) as scratch:
            (draft := scratch / "files").mkdir()
            yield draft
            if replaces:
                for old in set(target.iterdir()) - {scratch}:
                    shutil.move(old, scratch / f"old-{old.name}")
            if taken := [file for file in draft.iterdir() if (target / file.name).exists()]:
                raise InputError(f"{label(target / taken[0].name)} has appeared in the meantime.")
            # The README comes last, so that a folder which has one is whole.
            for file in sorted(draft.iterdir(), key=lambda file: file.name == "README.md"):
                file.rename(target / file.name)
    finally:
        if is_new:
            with suppress(OSError):
                target.rmdir()


class _Writer:
    """Runs the workers that save and check a form. Each method raises `InputError` on a failure."""

    def __init__(self, experiment: Experiment, report: Report, verbose: bool) -> None:
        self._experiment = experiment
        self._report = report
        self._verbose = verbose

    def save(self, form: ShippedForm, info: GenerationInfo, draft: Path) -> Recipe:
        order = Draft(
            experiment=self._experiment,
            form=form.name,
            folder=draft,
            correct=by_row("exact_match", info, form.name),
            adapters_divergence=divergence_in(info.quality_of(ADAPTER)),
        )
        events = self._run("saving:save", order, "writing")
        return next(event.recipe for event in events if isinstance(event, Saved))

    def move(self, served: Served, draft: Path) -> Recipe:
        """Takes the very files that were measured."""
        self._report(Progress("writing"))
        for file in (self._experiment.options_as(ShipOptions).scratch / served.form).iterdir():
            shutil.move(file, draft)
        assert served.recipe
        return served.recipe

    def check(self, order: Reload) -> None:
        self._run("reloading:check", order, "reloading")

    def _run(self, job: str, order: object, stage: str) -> list[Event]:
        events: list[Event] = []
        self._report(Progress(stage))
        timeout = timeout_of(self._experiment)
        name = f"{__package__}.{job}"
        if failure := supervise(name, order, events.append, self._verbose, timeout):
            raise InputError(failure.cause)
        return events
