"""How the arms are timed on a card, which works on while the host does something else."""

import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import transformers as hf
from greenlet import getcurrent
from support import ignore

from adapterbench.engines.transformers.passes.bench import set_up
from adapterbench.engines.transformers.passes.timing import time_in_lockstep, time_once
from adapterbench.experiment.loading import load_one
from adapterbench.schema.events import Measurements, Progress, Timed
from adapterbench.stats.disturbance import undisturbed_share
from adapterbench.worker.timing import loop
from adapterbench.worker.timing.evidence import Evidence


def before_each_step(bench, hook):
    for arm in bench.arms:
        arm.model.get_input_embeddings().register_forward_pre_hook(hook)


def test_no_first_sight_of_a_shape_is_timed(experiment):
    first_sights = {}

    def note(module, inputs):
        is_timed = getcurrent().parent is not None
        first_sights.setdefault(inputs[0].shape, is_timed)

    with set_up(load_one(experiment()), ignore) as bench:
        before_each_step(bench, note)
        steps = [time_once(bench, request)[0].steps for request in bench.requests["long"]]
    assert (steps, list(first_sights.values())) == ([4, 4], [False] * 3)


def test_untimed_repeats_spend_no_budget(experiment, monkeypatch):
    """A generation of two arms takes 4 s, and as long again to rehearse."""
    now, events = [0.0], []

    def take_a_second(*_):
        now[0] += 1

    prompts = {"short": ["x" * length for length in range(1, 9)]}
    folder = experiment(prompts=prompts, arms=["adapter"], max_new_tokens=2, time_budget_s=24)
    monkeypatch.setattr(loop, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    with set_up(load_one(folder), ignore) as bench:
        before_each_step(bench, take_a_second)
        timer = replace(bench.timer, clock=lambda: now[0])
        time_in_lockstep(replace(bench, timer=timer), events.append)
    left = [event.seconds_left for event in events if isinstance(event, Progress)]
    assert sum(isinstance(event, Timed) for event in events) == 6
    assert left[1:] == pytest.approx([40, 32, 24, 16, 8])


def test_a_busy_host_does_not_disturb_a_card_that_has_work(experiment, cards, monkeypatch):
    class HalfOfEverySecond:
        def mark(self):
            self._marked = time.perf_counter()

        def waited(self):
            return (time.perf_counter() - self._marked) / 2

    monkeypatch.setattr(Evidence, "of", HalfOfEverySecond)
    folder = experiment(
        prompts={"a": ["Hi"]}, arms=["adapter"], max_new_tokens=2, num_inference_runs=1
    )
    measured = Measurements()
    with set_up(load_one(folder), ignore) as bench:
        idle_card = time_once(bench, bench.requests["a"][0])[0]
        cards[0].kernel_seconds = 0.003
        time_in_lockstep(bench, measured.add)
    assert (undisturbed_share([idle_card]), undisturbed_share(measured.generations)) == (0, 1)


@pytest.mark.parametrize(("cache", "compiles"), [("static", True), ("dynamic", False)])
def test_a_static_cache_is_timed_as_transformers_compiles_it(
    experiment, monkeypatch, cache, compiles
):
    asked = []

    def would_compile(model, arguments, config):
        asked.append((model, not config.disable_compile))
        return False

    monkeypatch.setattr(hf.GenerationMixin, "_valid_auto_compile_criteria", would_compile)
    events = []
    with set_up(load_one(experiment(cache_implementation=cache)), ignore) as bench:
        asked.clear()
        time_in_lockstep(bench, events.append)
    assert {allowed for _, allowed in asked} == {compiles}
    assert (len({model for model, _ in asked}) == len(bench.arms)) is compiles
    assert {e.generation.lockstep for e in events if isinstance(e, Timed)} == {not compiles}
