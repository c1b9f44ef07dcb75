"""Traces PEFT's complaint about an adapter to a field of its config."""

import re

from adapterbench.errors import InputError, first_line, show
from adapterbench.experiment.adapter import AdapterSpec
from adapterbench.worker.arms.limits import likely_cause
from adapterbench.worker.workloads.interface import Workload

_NOT_FOR_EVERY_METHOD = ("use_4bit", "use_8bit", "cache_implementation", "torch_compile", "dtype")


def refusal(spec: AdapterSpec, workload: Workload, action: str, error: Exception) -> InputError:
    """`action` is what PEFT failed to do: "build" or "generate with"."""
    said = first_line(error).rstrip(".")
    if isinstance(error, ImportError):
        fix = f" Install it with `pip install {error.name}`." if error.name else ""
        return spec.error("peft_type", f"this method needs a package: {said}.{fix}")
    if layer := re.match(r"Target module (\w+).* is not supported", str(error), re.DOTALL):
        quantized = workload.experiment.settings.quantized
        fix = "Name other layers" + (", or turn quantization off." if quantized else ".")
        problem = f"PEFT's {spec.config['peft_type']} cannot adapt a {layer[1]}. {fix}"
        return spec.error("target_modules", problem)
    if cause := likely_cause(spec, workload.model):
        return spec.error(cause[0], f"{cause[1]} PEFT said: {said}.")
    experiment = workload.experiment
    named = [key for key in spec.config if re.search(rf"\b{re.escape(key)}\b", str(error))]
    suspects = [
        f"{key}={show(getattr(experiment.settings, key))}"
        for key in _NOT_FOR_EVERY_METHOD
        if experiment.chose(key)
    ]
    fix = f" It may not support {' or '.join(suspects)}." if suspects else ""
    return spec.error(
        ", ".join(named) or "peft_type",
        f"PEFT cannot {action} this {spec.config['peft_type']} adapter: {said}.{fix}",
    )
