"""A run on a machine whose clock, and whose evidence of other work, are made up."""

import itertools
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from support import wait_for

from adapterbench import load
from adapterbench.worker.timing import loop
from adapterbench.worker.timing.evidence import WITHOUT, Evidence
from adapterbench.worker.timing.in_process import InProcess


@pytest.fixture
def machine(monkeypatch):
    """A step takes a second. `waits` gives what each slice in turn loses to other work."""
    from adapterbench.engines.transformers.passes import bench

    state = SimpleNamespace(now=0.0, waits=itertools.repeat(0))
    build = bench._build_arms

    def ticking(*arguments):
        for arm in (arms := build(*arguments)):
            seconds = 1.1 if arm.name.endswith("adapter") else 1

            def tick(*_, seconds=seconds):
                state.now += seconds

            arm.model.get_output_embeddings().register_forward_hook(tick)
        return arms

    class MadeUp:
        def mark(self):
            self.wait = next(state.waits)
            self.readings = 0

        def waited(self):
            return self.wait

    def slice_clock():
        """Its second reading after a mark ends the slice."""
        evidence.readings += 1
        state.now += evidence.wait if evidence.readings == 2 else 0
        return state.now

    evidence = MadeUp()
    monkeypatch.setattr(bench, "_build_arms", ticking)
    monkeypatch.setattr(bench, "InProcess", lambda _: InProcess(clock=slice_clock))
    monkeypatch.setattr(Evidence, "of", lambda: evidence)
    monkeypatch.setattr(loop, "time", SimpleNamespace(perf_counter=lambda: state.now))
    return state


@pytest.fixture
def folder(experiment):
    return lambda name="lora/tiny": experiment(
        name=name,
        arms=["adapter"],
        prompts={"a": ["Hi"]},
        num_inference_runs=4,
        time_budget_s=None,
        quality=False,
    )


@pytest.mark.parametrize(("busy", "generations"), [(0, 4), (1, 5), (5, 9)])
def test_it_samples_on_until_enough_was_undisturbed(machine, folder, cli, busy, generations):
    marks_of_a_generation = 2 * (4 + 1)
    machine.waits = itertools.chain([0.5] * busy * marks_of_a_generation, itertools.repeat(0))
    [result] = cli(folder(), "--json").json()["results"]
    assert result["headline"]["adapter"]["overhead_pct"] == pytest.approx(10)
    assert result["generation_info"]["sampling"]["generations"] == generations


def test_a_machine_that_stays_busy_gives_no_figure_and_costs_no_result(
    machine, folder, cli, repository, suite
):
    folder("lora/a"), folder("lora/b")
    repository()
    assert cli("experiments").code == 0
    before = {file: file.read_bytes() for file in suite.glob("results/*")}
    machine.waits, started = itertools.repeat(0.5), machine.now
    run = cli("experiments", "--force", "--json")
    assert (run.code, len(before), "runs alone" in run.err) == (1, 2, False)
    assert before == {file: file.read_bytes() for file in suite.glob("results/*")}
    for result in (load(each["path"]) for each in run.json()["results"]):
        assert (result.run_info.status, result.headline) == ("failed", {})
        assert "other work disturbed 100% of the slices. Stop that" in result.run_info.error
    planned = 4 * 4 * (1.5 + 2 * 1.6)
    assert 3 * planned <= machine.now - started < 4 * planned


def test_a_hopeless_run_ends_within_its_first_round(machine, experiment, cli):
    folder = experiment(arms=["adapter"], time_budget_s=18, quality=False)
    machine.waits, started = itertools.repeat(10), machine.now
    assert "too busy to give a figure" in cli(folder).err
    one_generation = 4 * (11 + 11.1)
    assert one_generation < machine.now - started < 2 * one_generation


@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="no scheduler statistics")
def test_linux_says_that_two_processes_on_one_core_wait(monkeypatch):
    assert Evidence.of() is None
    monkeypatch.delenv(WITHOUT)
    core = min(os.sched_getaffinity(0))
    code = f"import os; os.sched_setaffinity(0, [{core}]); print(flush=True)\nwhile True: pass"
    rivals = [subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) for _ in "ab"]
    try:
        for rival in rivals:
            rival.stdout.readline()
        evidence = wait_for(lambda: Evidence.of(rivals[0].pid))
        wait_for(lambda: evidence.waited() > 0.01, 30)
    finally:
        for rival in rivals:
            rival.kill()
            rival.communicate()
    assert evidence.waited() == 0
