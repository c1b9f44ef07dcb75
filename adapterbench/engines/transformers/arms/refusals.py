"""Explains what PEFT cannot do.

A refusal is an error that names the field of the adapter's config at fault. `Unavailable` and
`why_not` give the reason for skipping an arm or an operation.
"""

import re
import traceback

from adapterbench.engines.transformers.arms.base import Base
from adapterbench.engines.transformers.arms.limits import likely_cause
from adapterbench.errors import InputError, first_line, is_out_of_memory, show
from adapterbench.experiment.adapter import AdapterSpec

# Settings that some methods do not support, and which a refusal therefore names as suspects.
_NOT_FOR_EVERY_METHOD = ("use_4bit", "use_8bit", "cache_implementation", "torch_compile", "dtype")
# Our functions that only stand between a call and its target. The last two are in tasks/steps.py.
_PASS_THROUGH = ("__torch_dispatch__", "__torch_function__", "_then_split", "hooked")


class Unavailable(Exception):
    """This experiment cannot have this arm or operation, for the reason given."""


def is_pefts_fault(error: Exception) -> bool:
    """Returns whether PEFT, and not adapterbench, made the call that failed."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    packages = [
        frame.f_globals.get("__name__", "").partition(".")[0]
        for frame in frames
        if frame.f_code.co_name not in _PASS_THROUGH
    ]
    callers = [package for package in packages if package in ("peft", "adapterbench")]
    if not callers:
        return False
    return callers[-1] == "peft" and not is_out_of_memory(error)


def refusal(spec: AdapterSpec, base: Base, action: str, error: Exception) -> InputError:
    """Returns an error that traces PEFT's failure to a field of the config.

    `action` is what PEFT failed to do: "build" or "generate with".
    """
    said = first_line(error).rstrip(".")
    if isinstance(error, ImportError):
        fix = f" Install it with `pip install {error.name}`." if error.name else ""
        return spec.error("peft_type", f"this method needs a package: {said}.{fix}")
    if layer := re.match(r"Target module (\w+).* is not supported", str(error), re.DOTALL):
        if base.experiment.settings.quantized:
            fix = "Name other layers, or turn quantization off."
        else:
            fix = "Name other layers."
        problem = f"PEFT's {spec.method} cannot adapt a {layer[1]}. {fix}"
        return spec.error("target_modules", problem)
    if cause := likely_cause(spec, base.model):
        field, problem = cause
        return spec.error(field, f"{problem} PEFT said: {said}.")
    experiment = base.experiment
    named = [key for key in spec.config if re.search(rf"\b{re.escape(key)}\b", str(error))]
    suspects = [
        f"{key}={show(getattr(experiment.settings, key))}"
        for key in _NOT_FOR_EVERY_METHOD
        if experiment.chose(key)
    ]
    fix = f" It may not support {' or '.join(suspects)}." if suspects else ""
    return spec.error(
        ", ".join(named) or "peft_type",
        f"PEFT cannot {action} this {spec.method} adapter: {said}.{fix}",
    )


def why_not(error: Exception) -> str:
    """Returns the reason to give for skipping what PEFT or torch could not do.

    A lack of memory is a failure, so that error is raised again.
    """
    if is_out_of_memory(error):
        raise error
    if isinstance(error, InputError):
        return " ".join(str(error).splitlines())
    if isinstance(error, Unavailable | NotImplementedError):
        return first_line(error) if str(error) else "PEFT has not implemented it for this method"
    return f"it fails with {type(error).__name__}: {first_line(error).rstrip('.')}"
