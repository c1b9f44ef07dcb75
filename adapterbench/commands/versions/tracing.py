"""The worker of `--affected`: which of PEFT's files does each experiment run?"""

import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any

from adapterbench.commands.versions.events import FilesUsed
from adapterbench.commands.versions.passes import import_sides
from adapterbench.commands.versions.sides import Side
from adapterbench.engines.transformers.arms.merging import merged
from adapterbench.engines.transformers.arms.peft_copies import PeftCopies
from adapterbench.engines.transformers.arms.refusals import Unavailable
from adapterbench.engines.transformers.passes.bench import set_up
from adapterbench.engines.transformers.passes.untimed import run_briefly
from adapterbench.experiment.experiment import Experiment
from adapterbench.experiment.weight_files import WEIGHT_FILES
from adapterbench.schema.events import Report
from adapterbench.worker.timing.turns import smallest


def trace(experiments: Sequence[Experiment], report: Report) -> None:
    """Reports which of PEFT's files each experiment runs.

    Tracing the old copy is enough: the two do the same until a file that differs is run.
    """
    with PeftCopies() as copies:
        if not import_sides([Side(spec, copies) for spec in experiments[0].arms], report):
            return
        for experiment in experiments:
            files = None
            # The comparison itself will say what is wrong.
            with suppress(Exception):
                files = _files_used(experiment, Side(experiment.arms[0], copies))
            report(FilesUsed(files))


def _files_used(experiment: Experiment, side: Side) -> frozenset[str]:
    """Returns the files of PEFT that run in building, saving, loading, running and merging."""
    side.copies.activate(None)
    with set_up(experiment, lambda event: None) as bench, tempfile.TemporaryDirectory() as scratch:
        workload = bench.workload
        with _calls() as files, side.active():
            arm = side.build(workload, lambda event: None)
            copy: Any = arm.copy().model
            copy.save_pretrained(scratch, save_embedding_layers=False)
            arm = side.with_weights(arm, workload, Path(scratch, WEIGHT_FILES[0]))
            run_briefly(arm.copy(), smallest(bench.requests))
            assert arm.adapted
            with suppress(Unavailable):
                merged(arm.adapted, workload)
    package = Path(str(side.spec.peft), "peft")
    inside = (Path(file) for file in files if Path(file).is_relative_to(package))
    return frozenset(file.relative_to(package).as_posix() for file in inside)


@contextmanager
def _calls() -> Iterator[set[str]]:
    """Yields a set that collects the file of every Python function called within the block."""
    files: set[str] = set()

    def note(frame: FrameType, *_: object) -> None:
        files.add(frame.f_code.co_filename)

    before = sys.gettrace()
    sys.settrace(note)
    try:
        yield files
    finally:
        sys.settrace(before)
