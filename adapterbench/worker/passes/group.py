"""A run of several experiments' arms against one base. Any doubt fails it, and each runs alone."""

from adapterbench.experiment import Experiment
from adapterbench.schema.generation import MemoryLog
from adapterbench.schema.messages import (
    AdapterBuilt,
    ArmFact,
    Event,
    ForArm,
    Note,
    Report,
)
from adapterbench.worker.arms.methods import caveat, virtual_tokens
from adapterbench.worker.devices import Device
from adapterbench.worker.passes import run_passes
from adapterbench.worker.passes.bench import Bench, set_up
from adapterbench.worker.passes.highwater import read
from adapterbench.worker.passes.isolation import load_and_weigh
from adapterbench.worker.passes.quality import QUALITY_FAILED


def measure_group(experiment: Experiment, report: Report) -> None:
    loaded, apart = load_and_weigh(experiment, report)
    building = _Building(loaded.workload.device, report)
    with set_up(experiment, building.report, loaded=loaded) as bench:
        building.finish(bench)
        cut = any(r.prompt.cut_from_tokens for group in bench.requests.values() for r in group)
        if cut and any(virtual_tokens(arm.model) for arm in bench.arms):
            raise RuntimeError("one adapter's virtual tokens would shorten the prompts of all")

        def watched(event: Event) -> None:
            if isinstance(event, Note) and event.text.startswith(QUALITY_FAILED):
                raise RuntimeError(event.text)
            report(event)

        run_passes(bench, apart, watched)


class _Building:
    """Finds out which arm each warning is about, and what each adapter would add alone."""

    def __init__(self, device: Device, report: Report) -> None:
        self._device, self._report, self._notes = device, report, list[Note]()
        self._base = self._before = read(device).in_mib()

    def report(self, event: Event) -> None:
        if isinstance(event, Note):
            self._notes.append(event)
            return
        if isinstance(event, ArmFact):
            now = read(self._device).in_mib()
            if isinstance(event, AdapterBuilt):
                ram, allocated, reserved = (
                    None if base is None else round(base + (late or 0) - (early or 0), 1)
                    for base, early, late in zip(self._base, self._before, now, strict=True)
                )
                log = MemoryLog(
                    stage="peft_model_loaded",
                    ram_mb=ram or 0,
                    accelerator_allocated_mb=allocated,
                    accelerator_reserved_mb=reserved,
                )
                self._report(ForArm(event.arm, log))
            self._before = now
            while self._notes:
                self._report(ForArm(event.arm, self._notes.pop(0)))
        self._report(event)

    def finish(self, bench: Bench) -> None:
        for note in self._notes:
            owners = [arm.name for arm in bench.arms if caveat(arm.model) == note.text]
            for owner in owners:
                self._report(ForArm(owner, note))
            if not owners:
                self._report(note)
