import itertools
import pkgutil
from dataclasses import replace
from functools import wraps
from types import SimpleNamespace

import pytest
from support import ignore

from adapterbench.commands import study_named
from adapterbench.engines.transformers.passes import timing
from adapterbench.engines.transformers.passes.bench import set_up
from adapterbench.engines.transformers.passes.meters import Counters
from adapterbench.experiment.loading import load_one
from adapterbench.schema.events import Measurements, Progress, Timed
from adapterbench.worker.timing import loop


def first_uses(monkeypatch):
    """Notes each call of a model that its copy, or what that was copied from, has not had yet."""
    from transformers import LlamaForCausalLM

    stage, found, forward = [""], [], LlamaForCausalLM.forward

    @wraps(forward)
    def noting(model, *args, **kwargs):
        found.extend(stage * (not vars(model).get("used")))
        vars(model)["used"] = True
        return forward(model, *args, **kwargs)

    monkeypatch.setattr(LlamaForCausalLM, "forward", noting)
    return found, lambda event: isinstance(event, Progress) and stage.__setitem__(0, event.stage)


@pytest.mark.parametrize("command", ["serving", "calibrate"])
def test_no_first_use_is_timed(experiment, monkeypatch, command):
    folder = experiment(adapter_counts=[1, 2], num_inference_runs=1)
    study = study_named(command).plan([], False, str(folder))
    found, report = first_uses(monkeypatch)
    pkgutil.resolve_name(f"adapterbench.commands.{command}.passes:{command}")(study, report)
    assert "warm_up" in found and not {"timing", "mixed_batch", "sizing"} & set(found)


def test_each_block_of_energy_runs_on_a_new_copy(experiment, monkeypatch):
    from adapterbench.engines.transformers.passes import energy

    seen = []
    monkeypatch.setattr(energy, "_run_all", lambda arm, *_: seen.append(arm.model))
    with set_up(load_one(experiment(energy_rounds=2, arms=["adapter"])), ignore) as bench:
        clock = itertools.count(0, 9).__next__
        energy.measure_energy(
            replace(bench, meter=Counters(bench.device, {"cpu": lambda: 0}, clock)), ignore
        )
    assert (
        seen
        and len({id(model) for model in [*seen, *(a.model for a in bench.arms)]}) == len(seen) + 2
    )


@pytest.mark.parametrize("stopped", [None, "parent", "worker"])
def test_a_pause_spends_no_budget_and_is_noted(experiment, monkeypatch, stopped):
    now, calls, measured, once = [0.0], itertools.count(), Measurements(), loop.Lineup.run

    def a_second_each(*arguments):
        now[0] += 1
        if next(calls) == 1 and stopped == "worker":
            now[0] += 9
            loop.resumptions.append(0)
        return once(*arguments)

    def report(event):
        measured.add(event)
        if isinstance(event, Timed) and len(measured.generations) == 1:
            now[0] += 10 * (stopped == "parent")

    monkeypatch.setattr(loop, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(loop.Lineup, "run", a_second_each)
    with set_up(load_one(experiment(time_budget_s=8, num_inference_runs=99)), ignore) as bench:
        timing.time_in_lockstep(bench, report)
    assert (len(measured.generations), next(calls)) == (8, 8 + (stopped == "worker"))
    assert any("paused for 10 s" in warning for warning in measured.warnings) is bool(stopped)
