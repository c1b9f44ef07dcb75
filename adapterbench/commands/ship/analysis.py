"""The figures of each form. `quality.py` says whether it keeps the quality of the adapter."""

from statistics import fmean

from adapterbench.analysis.memory import on_a_card
from adapterbench.answers.scores import main_measure, scores
from adapterbench.commands.ship.advice import advise
from adapterbench.commands.ship.events import (
    IN_A_SERVER,
    VLLM,
    FirstLook,
    FitsAlone,
    Served,
    ShipOptions,
    Written,
)
from adapterbench.commands.ship.quality import at_first_look, keeps_quality
from adapterbench.experiment.arms import ADAPTER
from adapterbench.experiment.experiment import Experiment
from adapterbench.files import MIB
from adapterbench.schema.commands import ShippedForm, Shipping, arm_name
from adapterbench.schema.events import Measurements, Skipped
from adapterbench.schema.generation import GenerationInfo
from adapterbench.schema.result import BenchmarkStatus, Result
from adapterbench.schema.sections import OutputDifference
from adapterbench.stats.estimate import significant
from adapterbench.stats.overhead import overall, paired_times
from adapterbench.stats.samples import BASE
from adapterbench.storage.fingerprint import without_local_paths

_MIB_PER_GIB = 1024

SHARED_WITH_AN_ARM = [
    "overhead_pct",
    "overhead_ci_pct",
    "total_time",
    "size_mb",
    "peak_ram_memory_mb",
    "peak_accelerator_memory_mb",
]
"""The keys that a form has in common with an arm of a run."""


def analyse(experiment: Experiment, measured: Measurements, result: Result) -> None:
    is_done = result.run_info.status is BenchmarkStatus.SUCCESS
    found = shipping_of(experiment, measured, result.generation_info, is_done)
    result.shipping = found
    if written := measured.last(Written):
        found.write_error = without_local_paths(written.error, experiment.root)
        found.written_form = written.form
        found.written_precision = written.precision
        found.written_mb = written.size_mb
        found.serve_command = written.serve_command
        if not written.error:
            found.written = without_local_paths(
                str(experiment.options_as(ShipOptions).target), experiment.root
            )


def shipping_of(
    experiment: Experiment, measured: Measurements, info: GenerationInfo, is_done: bool
) -> Shipping:
    """Returns the figures of every form, with the advice if the run is done."""
    options = experiment.options_as(ShipOptions)
    look = measured.last(FirstLook)
    found = Shipping(
        engine=experiment.settings.engine,
        memory_gib=options.memory_gib,
        first_look=look.matches if look else None,
    )
    if found.engine == "transformers":
        found.forms = [_in_torch(arm.name, measured, info) for arm in experiment.arms[1:]]
    found.forms += (_in_a_server(f.name, options.server, measured, info) for f in options.served)
    at_first = at_first_look(found)
    for form in found.forms:
        form.skipped = without_local_paths(form.skipped, experiment.root)
        if form.size_mb and not form.skipped:
            was_glanced_at = main_measure(at_first, form.arm) is not None
            form.scored_in_full = bool(main_measure(info, form.arm)) or not was_glanced_at
            for key, value in scores(info if form.scored_in_full else at_first, form.arm, ADAPTER):
                setattr(form, key, value)
            ruling = keeps_quality(form, info, at_first)
            form.keeps_quality = ruling.as_json
            form.reasons = list(ruling.failures)
            form.could_not_tell = list(ruling.doubts)
            needed_mb = _memory_needed(form, measured)
            if needed_mb is not None and found.memory_gib is not None:
                form.fits = needed_mb <= _MIB_PER_GIB * found.memory_gib
    if is_done:
        advise(found, info, options.named)
    return found


def _in_torch(name: str, measured: Measurements, info: GenerationInfo) -> ShippedForm:
    arm = info.arms[name]
    quality = info.quality_of(name)
    if arm.skipped:
        return ShippedForm(name=name, skipped=arm.skipped)
    return ShippedForm(
        name=name,
        against=BASE,
        fits_only_alone=measured.last(FitsAlone, name) is not None,
        shift=_shift(divergence_in(quality.against_adapter), info),
        **{key: arm[key] for key in SHARED_WITH_AN_ARM},
    )


def _in_a_server(
    name: str, engine: str | None, measured: Measurements, info: GenerationInfo
) -> ShippedForm:
    served = served_as(name, measured)
    if not served:
        skipped = measured.last(Skipped, arm_name(name, engine))
        return ShippedForm(name=name, engine=engine, skipped=skipped.skipped if skipped else None)
    form = ShippedForm(
        name=name,
        engine=engine,
        precision=served.precision,
        fits_only_alone=served.is_alone,
        size_mb=round(served.size_bytes / MIB, 4),
        peak_ram_memory_mb=served.peak_ram_mb,
        peak_accelerator_memory_mb=served.on_card_mb,
        shift=_shift(served.divergence, info),
    )
    if generations := [event.generation for event in measured.timed(IN_A_SERVER)]:
        first = generations[0].arms[0]
        times = paired_times(generations, name, first).values()
        form.total_time = significant(fmean(each.total_time for each in times))
        if name != first:
            form.overhead_pct, form.overhead_ci_pct = overall(generations, name, first).as_change()
            form.against = first
    return form


def served_as(name: str, measured: Measurements) -> Served | None:
    return next((event for event in measured.of_kind(Served) if event.form == name), None)


def divergence_in(difference: OutputDifference | None) -> float | None:
    """Returns the KL divergence, or for vectors the square of their relative difference.

    It is squared because a divergence also grows with the square of a small change.
    """
    if difference is None:
        return None
    if difference.relative_difference is None:
        return difference.kl_divergence
    return difference.relative_difference**2


def _shift(distance: float | None, info: GenerationInfo) -> float | None:
    """Returns a form's shift: its distance from the adapter, over the adapter's from the base."""
    adapter = info.quality_of(ADAPTER)
    moved = None if adapter.unchanged else divergence_in(adapter)
    return significant(distance / moved) if moved and distance is not None else None


def _memory_needed(form: ShippedForm, measured: Measurements) -> float | None:
    """Returns the MiB that the form needs on its card, or in RAM if it runs without one."""
    if form.engine and (served := served_as(form.name, measured)):
        if form.engine == VLLM:
            # vLLM fills whatever memory it is given, so only its weights say what it needs.
            return served.size_bytes / MIB
        return served.on_card_mb if served.on_gpu else served.peak_ram_mb
    if tensors := form.peak_accelerator_memory_mb:
        return sum(on_a_card({"tensors": round(tensors * MIB)}).values()) / MIB
    return form.peak_ram_memory_mb
