import random

import numpy as np
import pytest

from adapterbench.commands.calibrate.passes import plant
from adapterbench.engines.transformers.arms import Arm
from adapterbench.experiment.arms import ArmSpec
from adapterbench.worker.devices import Device
from adapterbench.worker.timing.in_process import InProcess
from adapterbench.worker.timing.lockstep import Scheduler
from adapterbench.worker.timing.turns import Request


class Clock:
    def __init__(self, tick=0.0):
        self.now, self.tick = 0.0, tick

    def __call__(self):
        self.now += self.tick
        return self.now


def job(name, clock, seconds, log, steps=4):
    def run(callbacks):
        for step in range(steps):
            log.append(name)
            clock.now += seconds
            callbacks.end_step("decode" if step else "prefill")
        clock.now += 1000
        return name

    return run


def in_lockstep(jobs, pairing="step", shortest_turn=0, **engine):
    runs = {name: InProcess(**engine).start(job) for name, job in jobs.items()}
    return Scheduler(pairing, random.Random(0), shortest_turn).run(runs)


def run_two(pairing, steps):
    clock, log = Clock(), []
    jobs = {"a": job("a", clock, 1, log, steps), "b": job("b", clock, 3, log, steps)}
    return *in_lockstep(jobs, pairing, clock=clock), "".join(log)


@pytest.mark.parametrize("pairing", ["step", "run"])
def test_each_arm_is_billed_its_own_steps_only(pairing):
    times, outputs, _ = run_two(pairing, 3)
    assert times == {
        "prefill": {"a": [[1]], "b": [[3]]},
        "decode": {"a": [[1]] * 2, "b": [[3]] * 2},
    }
    assert outputs == {"a": "a", "b": "b"}


def test_step_pairing_takes_turns_in_a_fresh_order():
    log = run_two("step", 200)[2]
    rounds = [log[i : i + 2] for i in range(0, 400, 2)]
    assert set(rounds) == {"ab", "ba"}
    assert 80 < rounds.count("ab") < 120


def test_short_steps_are_taken_several_to_a_turn_and_timed_one_by_one():
    clock, log = Clock(), []
    jobs = {"a": job("a", clock, 1, log, 10), "b": job("b", clock, 3, log, 10)}
    times, _ = in_lockstep(jobs, shortest_turn=3, clock=clock)
    assert {"".join(log[start : start + 6]) for start in (2, 8, 14)} <= {"aaabbb", "bbbaaa"}
    assert times["decode"] == {"a": [[1]] * 9, "b": [[3]] * 9}


def test_run_pairing_takes_whole_generations():
    assert run_two("run", 4)[2] in ("aaaabbbb", "bbbbaaaa")


def test_queued_work_is_billed_to_the_arm_that_queued_it():
    clock, queue = Clock(), []

    class Accelerator(Device):
        kind = "mps"

        def synchronize(self):
            clock.now += sum(queue)
            queue.clear()

    def queueing(seconds):
        def run(callbacks):
            queue.append(seconds)
            callbacks.end_slice()
            queue.append(2 * seconds)
            callbacks.end_step("prefill")

        return run

    jobs = {"a": queueing(1), "b": queueing(5)}
    times, _ = in_lockstep(jobs, device=Accelerator(), clock=clock)
    assert times == {"prefill": {"a": [[1, 2]], "b": [[5, 10]]}}


def test_the_scheduler_needs_no_more_of_an_arm_than_its_turns():
    class Replayed:
        def __init__(self, times):
            self.waits = {}
            self.left, self.steps, self.output, self.done = times, {"decode": []}, None, False

        def advance(self, slices):
            self.last_step = [self.left.pop(0)]
            self.steps["decode"].append(self.last_step)
            self.done = not self.left

    runs = {"a": Replayed([1, 2]), "b": Replayed([3, 4])}
    times, _ = Scheduler("step", random.Random(0)).run(runs)
    assert times == {"decode": {"a": [[1], [2]], "b": [[3], [4]]}}


def test_unequal_work_is_refused():
    clock = Clock()
    jobs = {"a": job("a", clock, 1, [], 4), "b": job("b", clock, 1, [], 3)}
    with pytest.raises(RuntimeError, match="unequal work"):
        in_lockstep(jobs, clock=clock)


def test_an_error_in_one_arm_unwinds_the_others():
    unwound = []

    def patient(callbacks):
        try:
            while True:
                callbacks.end_step("decode")
        finally:
            unwound.append(True)

    def failing(callbacks):
        callbacks.end_step("decode")
        raise KeyError("planted")

    with pytest.raises(KeyError, match="planted"):
        in_lockstep({"a": patient, "b": failing})
    assert unwound == [True]


def test_a_planted_cost_lands_on_its_step():
    clock = Clock(tick=1e-3)
    control = Arm(
        ArmSpec("planted"),
        None,
        lambda model, request, callbacks: job("a", clock, 1, [])(callbacks),
    )
    planted = plant(control, {"short": {2: 0.5}}, InProcess(clock=clock))
    jobs = {"a": lambda callbacks: planted.run(None, Request("short", 0, 1, None), callbacks)}
    times, _ = in_lockstep(jobs, clock=clock)
    assert np.ravel(times["decode"]["a"]) == pytest.approx([1, 1.5, 1], abs=0.01)
