import pkgutil
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from adapterbench.answers.grading import grading
from adapterbench.commands import study_named, view_of
from adapterbench.experiment.engine import engine_of
from adapterbench.experiment.loading import load_one
from adapterbench.result import BenchmarkResult
from adapterbench.runner.assemble import assemble
from adapterbench.schema.events import Measurements, Note
from adapterbench.stats.samples import Generation
from adapterbench.storage.provenance import Provenance
from adapterbench.views.summary import summary_text
from benchmarks.planted_peft import git as git

ROOT = Path(__file__).parents[1]
QUICK = {"num_inference_runs": 2, "max_new_tokens": 4, "device": "cpu"}
IDS = [1, 2, 3, 4, 5, 6, 7, 8]
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"


def wait_for(condition, seconds=180):
    end = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < end, "gave up waiting"
        time.sleep(0.05)
    return value


def slow(*values):
    """A case of a parametrized test that only `make test-all` runs."""
    import pytest

    return pytest.param(*values, marks=pytest.mark.slow)


def ignore(event):
    pass


def result_of(experiment, measured):
    result = assemble(experiment, Provenance.of(experiment), measured, None, 1)
    if study := study_named(experiment.command):
        study.analyse(experiment, measured, result)
    return BenchmarkResult.of(result, experiment.root)


def as_study(folder, command):
    return study_named(command).of_experiment(load_one(folder))


def screen_of(result, name="x"):
    return summary_text(name, result, view_of(result), detailed=True, width=1000)


def planned(folder, command="run"):
    return load_one(folder) if command == "run" else as_study(folder, command)


def prompts_and_answers(experiment):
    return [(example.prompt, example.answer) for example in experiment.examples]


def job_of(experiment):
    study = study_named(experiment.command)
    return study.job(experiment) if study else engine_of(experiment).job


def events_of(experiment):
    """All that its worker would report, less the seconds that a worker takes to import torch."""
    events = []
    pkgutil.resolve_name(job_of(experiment))(experiment, events.append)
    return events


def result_from(experiment, events):
    measured = Measurements()
    report = grading(experiment, measured.add)
    for event in [*map(Note, experiment.warnings), *events]:
        report(event)
    return result_of(experiment, measured)


def result_here(experiment):
    return result_from(experiment, events_of(experiment))


def run_here(folder, command="run"):
    return result_here(planned(folder, command))


def without_ram(result):
    """The RAM in a recording is that of a test process at another time, and so no measure."""
    for arm in result.generation_info.arms.values():
        arm.peak_ram_memory_mb = None
    return result


def tick_in():
    """A clock, and a function that makes each call of a module move it."""
    now = [0.0]

    def tick(module, seconds):
        def hook(*_):
            now[0] += seconds

        module.register_forward_hook(hook)

    return (lambda: now[0]), tick


def logits_by_arm(folder):
    from adapterbench.engines.transformers.passes.bench import set_up

    with set_up(load_one(folder), ignore) as bench:
        return logits_on(bench)


def logits_on(bench):
    """Each arm's predictions after the tokens `IDS`."""
    import torch

    assert not any(module.training for arm in bench.arms for module in arm.model.modules())
    return {arm.name: bench.workload.predict(arm.model, torch.tensor(IDS)) for arm in bench.arms}


def synthetic(rng, rounds=6, cost=None, noise=None, categories=(2.0, 20.0), steps=16):
    """Generations whose decode step takes 1 s, and whose prefill takes as `categories` say.

    `cost(index of the generation, true times)` gives the arm's true times, and
    `noise(rng, count)` a factor for each step of the base and of the arm.
    """
    count = rounds * len(categories) * steps
    factors = (noise or white)(rng, count).reshape(-1, steps, 2)
    generations = []
    for index, factor in enumerate(factors):
        prefill = categories[index % len(categories)]
        true = np.array([prefill] + [1.0] * (steps - 1))
        arm = cost(index, true.copy()) if cost else true
        both = {"base": true * factor[:, 0], "adapter": arm * factor[:, 1]}
        times = {"prefill": {name: [[t[0]]] for name, t in both.items()}}
        if steps > 1:
            times["decode"] = {name: t[1:, None].tolist() for name, t in both.items()}
        generations.append(Generation(f"prefill {prefill:g}", 0, int(prefill), times))
    return generations


def with_waits(rng, generations, bursts=0.02, rate=0.0):
    """Other work delays steps, in bursts and at a `rate` a second. The system says how much."""
    found = []
    for generation in generations:
        times, waits = {}, {}
        for phase, by_arm in generation.times.items():
            starts = rng.random(len(by_arm["base"]) + 7) < bursts
            busy = np.convolve(starts, np.ones(8), "valid") > 0
            times[phase], waits[phase] = {}, {}
            for arm, steps in by_arm.items():
                own = np.ravel(steps)
                hit = busy | (rng.random(len(own)) > np.exp(-rate * own))
                lost = hit * rng.uniform(0.5, 4, len(own))
                times[phase][arm] = (own + lost)[:, None].tolist()
                waits[phase][arm] = {int(i): float(lost[i]) for i in np.flatnonzero(hit)}
        found.append(replace(generation, times=times, waits=waits))
    return found


def white(rng, count):
    return np.exp(rng.normal(0, 0.03, (count, 2)))


def silent(rng, count):
    return np.ones((count, 2))


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part
