"""Before a trained adapter is timed in a server, this checks briefly that it is applied rightly."""

import gc
from collections.abc import Mapping

from adapterbench.engines.servers.interface import Deployment
from adapterbench.engines.servers.openai import as_endpoint
from adapterbench.engines.servers.served import ServedModel
from adapterbench.engines.transformers.arms.quantizer import admit_bitsandbytes
from adapterbench.engines.transformers.tasks.text_generation import TextGeneration
from adapterbench.engines.verifying.diagnosis import verify_briefly
from adapterbench.engines.verifying.trained import Trained, for_reference, why_base_is_not_at_hand
from adapterbench.errors import InputError, ServerError
from adapterbench.experiment.arms import ArmSpec
from adapterbench.experiment.experiment import Experiment
from adapterbench.experiment.weight_files import WEIGHT_FILES
from adapterbench.schema.events import Note, Progress, Report, Verified
from adapterbench.schema.verification import Verification
from adapterbench.worker.devices import Device


def verify_arms(experiment: Experiment, deployment: Deployment, report: Report) -> None:
    """Sets each trained adapter against PEFT. One that is applied wrongly gets no times."""
    arms = [arm for arm in experiment.arms if arm.name in deployment.must_differ]
    arms = [arm for arm in arms if arm.name in deployment.arms]
    if not arms:
        return
    report(Progress("verifying"))
    try:
        by_arm = _verified(deployment.as_trained(experiment), deployment, report)
    except InputError as error:
        unverified = Verification(finding=str(error).rstrip("."))
        by_arm = dict.fromkeys((arm.name for arm in arms), unverified)
    for arm in arms:
        found = by_arm.get(arm.name) or Verification(finding="its weights are not PEFT's")
        report(Verified(arm.name, found))
        if found.verified is None:
            report(Note(f"The server was not verified for {arm.name}: {found.finding}."))
        elif not found.verified:
            problem = f"The server does not run {arm.name} as it was trained: {found.finding}."
            deployment.drop(arm, ServerError(f"{problem} {found.fix}"), report)
    # The reference must not hold memory while the server is timed.
    gc.collect()


def _verified(
    experiment: Experiment, deployment: Deployment, report: Report
) -> Mapping[str, Verification]:
    """Returns the verdict by arm. Raises `InputError` with the reason if there is no reference."""
    arms = [arm for arm in experiment.arms if arm.name in deployment.arms and _is_pefts(arm)]
    if not arms:
        raise InputError("the folder has no trained weights in PEFT's format")
    if experiment.settings.random_weights:
        raise InputError("the base has random weights")
    if why := why_base_is_not_at_hand(experiment):
        raise InputError(why)
    admit_bitsandbytes(experiment)
    workload = TextGeneration(for_reference(experiment), Device())
    endpoint = as_endpoint(deployment.server)
    found = {}
    for arm in arms:
        trained = Trained(workload, arm)
        served = ServedModel(endpoint, deployment.arms[arm.name], trained.probes.tokenizer)
        subject = served.subject(endpoint.engine.name, by_ids=True)
        found[arm.name] = verify_briefly(trained, subject, report)
    return found


def _is_pefts(arm: ArmSpec) -> bool:
    """Says whether the arm is an adapter whose trained weights PEFT can load."""
    weights = arm.adapter.weights if arm.adapter and not arm.form_of else None
    return weights is not None and weights.name in WEIGHT_FILES
