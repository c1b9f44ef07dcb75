"""Time, memory and energy of the stages that come before the runs."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from adapterbench.analysis.raw import significant
from adapterbench.experiment import Experiment
from adapterbench.schema.messages import Report, Staged
from adapterbench.schema.result import Stage
from adapterbench.worker.devices import MIB, Device
from adapterbench.worker.passes.highwater import HighWater


def report_loading(experiment: Experiment, report: Report) -> None:
    """The command read the inputs in its own process, before this one started."""
    if experiment.loading:
        seconds, peak = experiment.loading
        stage = Stage(time=significant(seconds), volume=experiment.input_count, unit="samples")
        stage.peak_ram_memory_mb = round(peak, 1)
        report(Staged("load_dataset", stage))


@contextmanager
def staged(name: str, unit: str, device: Device, report: Report) -> Iterator[Stage]:
    """The body sets the stage's `volume`."""
    stage = Stage(unit=unit)
    with HighWater(device) as water:
        started = time.perf_counter()
        yield stage
        device.synchronize()
        stage.time = significant(time.perf_counter() - started)
    stage.peak_ram_memory_mb = round(water.peak.ram / MIB, 1)
    if water.peak.allocated is not None:
        stage.peak_accelerator_memory_mb = round(water.peak.allocated / MIB, 1)
    report(Staged(name, stage))
