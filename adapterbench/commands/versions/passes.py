"""The worker of `versions` and `bisect`: one experiment under two copies of PEFT.

A "patch" is a change that PEFT makes to another library. Each must be found before the sides take
turns, so that it can be undone for the other side.
"""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from adapterbench.commands.versions.events import OLD, Lacking, Order, SideFailed, Unimportable
from adapterbench.commands.versions.outputs import compare_sides, merge_each
from adapterbench.commands.versions.sides import Side, SideError, save_made_up_weights
from adapterbench.commands.versions.timing import stopping_rule, time_operations
from adapterbench.commands.versions.training import compare_training
from adapterbench.engines.transformers.arms import methods
from adapterbench.engines.transformers.arms.peft_config import field_defaults
from adapterbench.engines.transformers.arms.peft_copies import PeftCopies
from adapterbench.engines.transformers.arms.quantizer import (
    admit_bitsandbytes,
    import_what_peft_will,
)
from adapterbench.engines.transformers.operators import Watching
from adapterbench.engines.transformers.passes.bench import Bench, prepare, set_up
from adapterbench.engines.transformers.passes.timing import lineup_of, warm_up
from adapterbench.engines.transformers.passes.training import Learner
from adapterbench.engines.transformers.passes.untimed import run_briefly
from adapterbench.errors import InputError, first_line
from adapterbench.experiment.experiment import Experiment
from adapterbench.schema.events import Progress, Report
from adapterbench.worker.timing.loop import time_arms
from adapterbench.worker.timing.turns import smallest


def versions(experiment: Experiment, report: Report) -> None:
    admit_bitsandbytes(experiment)
    with PeftCopies() as copies, tempfile.TemporaryDirectory() as scratch:
        sides = [Side(spec, copies) for spec in experiment.arms]
        if not (import_sides(sides, report) and _both_have_the_fields(sides, report)):
            return
        copies.activate(None)
        with set_up(experiment, report) as bench:
            try:
                _measure(bench, sides, Path(scratch), report)
            except SideError as error:
                report(SideFailed(error.side, str(error)))
                if error.side == OLD:
                    _try_alone(bench, sides[1])


def import_sides(sides: Sequence[Side], report: Report) -> bool:
    """Imports each side's copy of PEFT. Reports the first that fails, and then returns False."""
    report(Progress("import_peft"))
    for side in sides:
        try:
            with side.copies.using(side.spec.peft):
                with Watching(side.live.note):
                    import_module("peft")
                import_what_peft_will()
                field_defaults("LORA")
        except (Exception, SystemExit) as error:
            cause = f"{type(error).__name__}: {first_line(error)}"
            report(Unimportable(side.spec.name, cause.replace(f"{side.spec.peft}/", "")))
            return False
    return True


def _both_have_the_fields(sides: Sequence[Side], report: Report) -> bool:
    """Checks that both sides have the adapter's method and the fields that it sets.

    A field that only one side has is harmless at its default, as in every saved config. It is
    dropped from the config of the side that lacks it.
    """
    adapter = sides[0].spec.adapter
    defaults = []
    assert adapter
    for side in sides:
        with side.active():
            fields = field_defaults(adapter.method)
            if fields is None:
                report(Lacking(side.spec.name, f"method {adapter.method}"))
                return False
        defaults.append(fields)
    for side, own, other in zip(sides, defaults, reversed(defaults), strict=True):
        lacked = {key: value for key, value in adapter.config.items() if key in other.keys() - own}
        # Two empty values, such as None and [], count as equal.
        used = [
            key for key, value in lacked.items() if value != other[key] and (value or other[key])
        ]
        if used:
            report(Lacking(side.spec.name, f"field {used[0]}"))
            return False
        config = {key: value for key, value in adapter.config.items() if key not in lacked}
        overridden = {key: by for key, by in adapter.overridden.items() if key not in lacked}
        side.spec = replace(
            side.spec, adapter=replace(adapter, config=config, overridden=overridden)
        )
    return True


def _measure(bench: Bench, sides: Sequence[Side], scratch: Path, report: Report) -> None:
    order = bench.experiment.options_as(Order)
    workload = bench.workload
    examples = workload.evaluation_inputs(workload.requests([workload.model], lambda event: None))
    bench, weights = _with_arms(bench, sides, examples[0], scratch, report)
    if bench.experiment.trains:
        compare_training(bench, sides, order, report)
        _require_known_patches(sides[0].copies)
        return

    report(Progress("memory"))
    requests = [request for group in bench.requests.values() for request in group]
    if order.memory:
        request = max(requests, key=lambda request: request.size)
    else:
        request = min(requests, key=lambda request: request.size)
    for side, arm in zip(sides, bench.arms, strict=True):
        # Even where nobody asks for the peak, this run finds the patches.
        weighed = side.weigh(arm, request)
        if order.memory:
            report(weighed)
    if order.outputs or order.operations:
        merged = merge_each(bench, sides, report)
        if order.outputs:
            compare_sides(bench, sides, merged, examples, report)
            _require_known_patches(sides[0].copies)
        can_merge = bool(merged)
        del merged
        if order.operations:
            time_operations(bench, sides, weights, can_merge, report)
    if order.question:
        _time(bench, sides, order, report)


def _with_arms(
    bench: Bench, sides: Sequence[Side], example: Any, scratch: Path, report: Report
) -> tuple[Bench, Path | None]:
    """Builds an arm on each side, with the same weights.

    Returns the bench with those arms, and the file of the weights if there is one.
    """
    workload = bench.workload
    old, new = sides
    for side in sides:
        assert side.spec.adapter
        adapter = workload.in_pefts_format(side.spec.adapter, scratch, report)
        side.spec = replace(side.spec, adapter=adapter)
    assert old.spec.adapter
    arm = old.build(workload, report)
    # A prompt encoder in training cannot be loaded, and both sides seed it alike.
    trains_encoder = bench.experiment.trains and methods.virtual_tokens(arm.model)
    trained = old.spec.adapter.weights
    made_up = None
    if not (trained or trains_encoder):
        with old.active(), Watching(old.live.note):
            made_up = save_made_up_weights(arm, workload, example, scratch)
    arms = [old.with_weights(arm, workload, made_up)]
    arms.append(new.with_weights(new.build(workload, report), workload, made_up))
    return replace(bench, arms=arms, requests=prepare(workload, arms, report)), trained or made_up


def _time(bench: Bench, sides: Sequence[Side], order: Order, report: Report) -> None:
    least = smallest(bench.requests)
    settings = bench.experiment.settings
    for side, arm in zip(sides, bench.arms, strict=True):
        with side.active():
            warm_up(replace(bench, arms=[arm], requests={least.category: [least]}), 1, report)
            warm_up(replace(bench, arms=[arm]), settings.warmup_runs - 1, report)
    time_arms(lineup_of(bench), bench.requests, stopping_rule(bench.experiment, order), report)
    _require_known_patches(sides[0].copies)


def _require_known_patches(copies: PeftCopies) -> None:
    """Raises if PEFT has patched another library since patches were last looked for."""
    if patches := copies.find_patches():
        raise RuntimeError(
            f"PEFT patched {patches[0].name} in mid-run, so both sides may have run that code"
        )


def _try_alone(bench: Bench, side: Side) -> None:
    """Runs the new side alone, after the old one has failed.

    If it fails too, its error is raised, since a fault on both sides is the experiment's.
    """
    try:
        arm = side.with_weights(
            side.build(bench.workload, lambda event: None), bench.workload, weights=None
        )
        with side.active(), torch.set_grad_enabled(bench.experiment.trains):
            if bench.experiment.trains:
                Learner(arm, bench).weigh()
            else:
                run_briefly(arm, smallest(bench.requests))
    except SideError as error:
        if isinstance(error.__cause__, InputError):
            both = (
                "It fails with both copies of PEFT, so the change is not the cause. "
                "Mend this experiment, or leave it out."
            )
            raise InputError(f"{error.__cause__} {both}") from None
        raise error.__cause__ or error from None
