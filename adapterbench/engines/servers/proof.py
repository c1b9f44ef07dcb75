"""A server can serve the base in an adapter's name. Log-probabilities show whether it does."""

from collections.abc import Sequence
from functools import partial
from statistics import fmean
from typing import Any

from adapterbench.engines.servers.interface import Adapter, Deployment, Server, Text
from adapterbench.errors import ServerError
from adapterbench.experiment.experiment import Experiment
from adapterbench.schema.events import Progress, Report, Scored
from adapterbench.schema.generation import Quality
from adapterbench.stats.estimate import significant
from adapterbench.stats.samples import BASE
from adapterbench.worker.timing.loop import retry_while_busy
from adapterbench.worker.timing.turns import in_turns

# A probe is the start of a prompt. These are their number, and their length in words or tokens.
_PROBES = 24
_LONGEST_PROBE = 8
# An adapter is on if it moves the log-probabilities by over this, and this many times the noise.
_LEAST_CHANGE = 1e-4
_TIMES_THE_NOISE = 3
# Two servers that are further apart than this have different bases. Other kernels move a
# log-probability by hundredths, and 8-bit weights by a tenth.
_ANOTHER_MODEL = 0.25

Predictions = Sequence[dict[Any, float]]
"""For each probe, the log-probabilities of the likeliest next tokens."""


def prove_adapters_are_on(experiment: Experiment, deployment: Deployment, report: Report) -> None:
    """Checks that each trained adapter changes the server's log-probabilities.

    An optional arm that fails, as in `compare`, is removed from `deployment.arms`, unless it is the
    last beside the base. Any other failure raises.
    """
    server = deployment.server
    probes = _probes(deployment)

    def predict(adapter: Adapter) -> Predictions:
        report(Progress("quality"))
        return _predictions(server, adapter, probes, report)

    base = predict(None)
    # Asking the base twice shows how much the server's answers vary on their own.
    noise = _difference(predict(None), base, tolerance=0).mean_logit_difference or 0
    tolerance = max(_LEAST_CHANGE, _TIMES_THE_NOISE * noise)
    found = {BASE: Quality(tokens=len(probes))}
    for arm in experiment.arms[1:]:
        if arm.name not in deployment.arms:
            continue
        adapter = deployment.arms[arm.name]
        found[arm.name] = _difference(predict(adapter), base, tolerance)
        if found[arm.name].unchanged and arm.name in deployment.must_differ:
            error: Exception = _not_applied_error(arm.name)
            if arm.adapter and arm.adapter.config.get("lora_alpha") == 0:
                error = arm.adapter.error("lora_alpha", "is 0, which switches the weights off.")
            deployment.drop(arm, error, report)
            del found[arm.name]
    if experiment.settings.under_load:
        for adapter in deployment.mixed[1:]:
            if (
                isinstance(adapter, str)
                and _difference(predict(adapter), base, tolerance).unchanged
            ):
                raise _not_applied_error(adapter)
    if experiment.settings.quality:
        report(Scored(found))


def require_same_base(deployment: Deployment, other: Server, report: Report) -> None:
    """Raises if the other server's base predicts unlike the deployment's."""
    probes = _probes(deployment)
    ours = _predictions(deployment.server, adapter=None, probes=probes, report=report)
    theirs = _predictions(other, adapter=None, probes=probes, report=report)
    apart = _difference(theirs, ours, tolerance=0).mean_logit_difference or 0
    if apart > _ANOTHER_MODEL:
        raise other.client.error(
            f"has another base than the first: their log-probabilities are {apart:.2g} apart. "
            "Start both with the same model."
        )


def _predictions(
    server: Server, adapter: Adapter, probes: Sequence[Text], report: Report
) -> Predictions:
    asks = (partial(server.log_probabilities, adapter, probe) for probe in probes)
    found = [retry_while_busy(ask, report) for ask in asks]
    if not any(found):
        raise server.client.error("gives no log-probabilities to show that an adapter is on.")
    return found


def _not_applied_error(name: str) -> ServerError:
    return ServerError(
        f"The log-probabilities of {name} are the base's, so the server did not apply it, or it "
        "was never trained. Check its name, its weights and that its targets fit this base."
    )


def _probes(deployment: Deployment) -> list[Text]:
    """Returns short, distinct prompts, made of the first few words or tokens of the real ones."""
    prompts = [request.payload.prompt for request in in_turns(deployment.requests)]
    starts: dict[str, Text] = {}
    for length in range(_LONGEST_PROBE, 0, -1):
        for prompt in prompts:
            start = (
                " ".join(prompt.split()[:length]) if isinstance(prompt, str) else prompt[:length]
            )
            starts[str(start)] = start
    return list(starts.values())[:_PROBES]


def _difference(ours: Predictions, base: Predictions, tolerance: float) -> Quality:
    """Compares log-probabilities. They are unchanged if their mean gap is within `tolerance`."""
    pairs = [(one, other) for one, other in zip(ours, base, strict=True) if one and other]
    # A token that one side does not list is at most as likely as the last that it does.
    apart = [
        abs(one.get(token, min(one.values())) - other.get(token, min(other.values())))
        for one, other in pairs
        for token in one.keys() | other.keys()
    ]
    return Quality(
        tokens=len(pairs),
        top1_agreement=fmean(
            max(a, key=a.__getitem__) == max(b, key=b.__getitem__) for a, b in pairs
        ),
        mean_logit_difference=significant(fmean(apart)),
        max_logit_difference=significant(max(apart)),
        unchanged=fmean(apart) <= tolerance,
    )
