"""The dry run of `check`: builds each adapter on the meta device, where no weight is loaded."""

import copy
import json
import re
import warnings
from collections.abc import Callable, Sequence

import torch

from adapterbench.engines.transformers.arms.adapter import attach_adapter
from adapterbench.engines.transformers.hub_kernels import refuse_hub_kernels_in_bitsandbytes
from adapterbench.engines.transformers.tasks import idle_settings, load_workload
from adapterbench.engines.transformers.tasks.interface import Workload
from adapterbench.errors import InputError, first_line, noting
from adapterbench.experiment.engine import engine_of
from adapterbench.experiment.experiment import Experiment
from adapterbench.schema.events import Event, Note, ValidationResult
from adapterbench.worker.devices import Meta
from adapterbench.worker.process import is_worker


def validate_all(
    experiments: Sequence[Experiment], report: Callable[[ValidationResult], None]
) -> None:
    """Reports one result for each experiment, in order. Equal bases are built only once."""
    if is_worker():
        refuse_hub_kernels_in_bitsandbytes()
    bases: dict[str, Workload] = {}
    for experiment in experiments:
        validation = ValidationResult()
        if not engine_of(experiment).allows_a_dry_run(experiment):
            report(ValidationResult(base_loaded=True))
            continue
        with noting(validation.errors), warnings.catch_warnings(action="ignore"):
            key = _base_key(experiment)
            if key not in bases:
                bases[key] = load_workload(experiment, Meta())
            validation.base_loaded = True
            workload = copy.copy(bases[key])
            workload.experiment = experiment
            _validate_adapter(workload, validation)
        report(validation)


def _validate_adapter(workload: Workload, validation: ValidationResult) -> None:
    """Attaches the adapter and prepares the inputs, and adds what that finds to `validation`."""

    def note(event: Event) -> None:
        if isinstance(event, Note):
            validation.warnings.append(event.text)

    validation.warnings += idle_settings(workload)
    models = [workload.model]
    if subject := workload.experiment.subject:
        try:
            with torch.device("meta"):
                adapted = attach_adapter(workload, workload.experiment.preset(subject), note)
        except InputError as error:
            if not needs_values(error.__cause__):
                validation.errors += str(error).splitlines()
        else:
            validation.built = True
            validation.config = adapted.info.peft_config
            models.append(adapted.model)
    workload.prepare(models, note)


def needs_values(error: BaseException | None) -> bool:
    """Returns whether an error only means that tensors on the meta device have no values.

    Some methods start from the base's weights, by an SVD or by their magnitudes.
    """
    if not error:
        return False
    return bool(re.search(r"(?<![a-z])meta(?![a-z-])", first_line(error), re.IGNORECASE))


def _base_key(experiment: Experiment) -> str:
    """Returns a key that is equal for experiments that differ only in a fresh adapter."""
    weights = experiment.adapter.weights if experiment.adapter else None
    sources = [layer.source for layer in experiment.layers]
    parts = [experiment.model, experiment.settings.to_dict(), experiment.prompts, weights, sources]
    return json.dumps(parts, default=str)
