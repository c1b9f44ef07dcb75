"""The cost of LoRA in a server, split into enabling it and using it."""

import math
from dataclasses import replace

from adapterbench.analysis.figures import overhead
from adapterbench.experiment.arms import LORA_OFF, LORA_OFF_AGAIN
from adapterbench.schema.concurrency import Enabling
from adapterbench.schema.messages import ENABLING, Measurements
from adapterbench.stats.compare import overall
from adapterbench.stats.estimate import Estimate, compounded
from adapterbench.stats.samples import BASE, with_arms

# This is how far two processes of one server differ by chance, as a standard deviation in points.
# Sampling inside them cannot see that. `benchmarks.traffic control` checks it against real ones.
_BETWEEN_PROCESSES = 2.0


def cost_of_enabling(measured: Measurements, subject: str | None) -> Enabling | None:
    if (enabling := _against_lora_off(measured, BASE)) is None:
        return None
    between = between_processes(measured)
    enabling = replace(enabling, between_runs=math.hypot(enabling.between, between))
    found = Enabling(enabling=overhead(enabling), between_processes_sd=round(between, 3))
    if control := _against_lora_off(measured, LORA_OFF_AGAIN):
        found.control = overhead(replace(control, between_runs=_BETWEEN_PROCESSES))
    if subject and with_arms(measured.generations, subject):
        using = overall(measured.generations, subject)
        found.using = overhead(using)
        found.total = overhead(compounded(enabling, using))
    return found


def between_processes(measured: Measurements) -> float:
    """Returns the standard deviation between two processes of a server, in points.

    It is the assumed one, or more if this run's control differs by more than its noise explains.
    """
    control = _against_lora_off(measured, LORA_OFF_AGAIN) or Estimate(0.0)
    return math.sqrt(max(control.value**2 - (control.variance or 0), _BETWEEN_PROCESSES**2))


def _against_lora_off(measured: Measurements, arm: str) -> Estimate | None:
    generations = with_arms((event.generation for event in measured.timed(ENABLING)), arm)
    return overall(generations, arm, LORA_OFF) if generations else None
