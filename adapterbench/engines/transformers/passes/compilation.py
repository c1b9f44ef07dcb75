"""Compiles and runs each arm alone during set-up, so that timing sees the steady state."""

import inspect
from collections import Counter
from collections.abc import Callable
from functools import wraps
from types import MethodType
from typing import Any

import torch

from adapterbench.engines.transformers.arms import Arm
from adapterbench.engines.transformers.tensors import unwrapped
from adapterbench.errors import first_line, is_out_of_memory
from adapterbench.experiment.experiment import Experiment
from adapterbench.schema.events import Compiled, Note, Progress, Report
from adapterbench.schema.generation import Compilation
from adapterbench.worker.process import graphs_compiled
from adapterbench.worker.timing.turns import Requests, StepCallbacks


def compile_arm(arm: Arm, requests: Requests, experiment: Experiment, report: Report) -> None:
    """Compiles an arm on each category's smallest and largest input, and reports the cost."""
    from torch._dynamo.exc import ShortenTraceback
    from torch._dynamo.utils import calculate_time_spent, counters
    from torch.fx.experimental import _config as shapes

    # Only lengths vary. Otherwise torch also traces for other floats, and ties together two sizes
    # that happen to be equal, each of which costs another compilation.
    torch._dynamo.config.specialize_float = True
    shapes.use_duck_shape = False
    report(Progress("compile"))
    model = unwrapped(arm.model)
    # Compiling the class's function keeps the arm compiled in its copies.
    model.forward = MethodType(_compiled_apart(type(model).forward), model)
    seconds_before = calculate_time_spent()["total_wall_time"]
    graphs_before = graphs_compiled()
    breaks_before = Counter(counters["graph_break"])
    limit_hits_before = _recompile_limit_hits()
    try:
        for group in requests.values():
            by_size = sorted(group, key=lambda request: request.size)
            extremes = [by_size[0], by_size[-1]] if len(group) > 1 else [by_size[0]]
            for request in extremes:
                arm.job(request)(StepCallbacks())
    except ShortenTraceback as error:
        # The backend failed, or lacks a tool such as Triton.
        if is_out_of_memory(error):
            raise
        problem = f"torch cannot compile here: {first_line(error)} Mend that, or turn it off."
        raise experiment.error("torch_compile", problem) from error
    breaks = Counter(counters["graph_break"]) - breaks_before
    compilation = Compilation(
        time=round(calculate_time_spent()["total_wall_time"] - seconds_before, 2),
        graphs=graphs_compiled() - graphs_before,
        graph_breaks=breaks.total(),
        graph_break_reasons=sorted({str(why).strip().partition("\n")[0] for why in breaks}),
    )
    report(Compiled(arm.name, compilation))
    if _recompile_limit_hits() > limit_hits_before or not compilation.graphs:
        problem = f"torch gave up compiling parts of {arm.name}, which were timed uncompiled."
        report(Note(f"{problem} Run with -v to see why."))


def _compiled_apart(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles a function so that it shares no graphs, and so no compile time, with other arms.

    Its shapes are dynamic, so that they serve every prompt length.
    """
    options: dict[str, Any] = {"dynamic": True}
    if "isolate_recompiles" in inspect.signature(torch.compile).parameters:
        options["isolate_recompiles"] = True
        return torch.compile(function, **options)

    # An older torch keeps its graphs on the function's code object.
    @wraps(function)
    def forward(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    forward.__code__ = forward.__code__.replace()  # type: ignore[attr-defined]
    return torch.compile(forward, **options)


def _recompile_limit_hits() -> int:
    """Returns how often torch has given up on a function that it had to recompile too often."""
    from torch._dynamo.utils import counters

    return sum(n for why, n in counters["unimplemented"].items() if "recompile" in str(why).lower())
