import os
import signal

import psutil
import pytest
from support import wait_for

from adapterbench import load
from adapterbench.experiment.loading import load_one
from adapterbench.runner import run_experiment
from adapterbench.runner.lock import device_lock, lock_names
from adapterbench.schema.events import Note
from adapterbench.spawning import head_start, worker_for

pytestmark = pytest.mark.real_workers
ENDLESS = {"num_inference_runs": 1_000_000, "time_budget_s": None}


@pytest.fixture
def timing(experiment, repository, spawn, suite, recording_for_workers):
    """A run on main that has its first samples, and its worker, which replays a recording."""
    folder = experiment(**ENDLESS)
    repository()
    run = spawn(folder, job="replay")
    running = suite / "temporary_results" / "lora--tiny.running.json"

    def has_samples():
        result = running.exists() and load(running)
        return result and result.generation_info.sampling and result.run_info.stage == "timing"

    wait_for(has_samples)
    assert load(running).run_info.status == "running"
    [worker] = run.children()
    return run, worker


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("target", "number", "code", "status", "cause"),
    [
        ("terminal", signal.SIGINT, 130, "cancelled", "SIGINT"),
        ("parent", signal.SIGTERM, 130, "cancelled", "SIGTERM"),
        ("worker", signal.SIGKILL, 1, "failed", "memory"),
        ("worker", signal.SIGSEGV, 1, "failed", "SIGSEGV"),
    ],
)
def test_a_signal_saves_the_samples_so_far(timing, suite, target, number, code, status, cause):
    run, worker = timing
    if target == "terminal":
        os.killpg(run.pid, number)
        os.killpg(run.pid, number)
    else:
        (run if target == "parent" else worker).send_signal(number)
    _, err = run.communicate(timeout=60)
    assert list(suite.glob("*results/*")) == [suite / "cancelled_results" / "lora--tiny.json"]
    result = load(suite / "cancelled_results" / "lora--tiny.json")
    assert (result.run_info.status, result.run_info.stage) == (status, "timing")
    assert cause in result.run_info.error
    assert result.generation_info.by_category["short"].samples[0].individual_runs
    assert run.returncode == code
    assert cause in err
    assert "cancelled_results/lora--tiny.json" in err
    assert "Traceback" not in err and "Next:" not in err
    assert gone(worker)


def test_even_a_stuck_worker_dies_with_its_parent(timing, suite):
    run, worker = timing
    worker.suspend()
    run.kill()
    wait_for(lambda: gone(worker), 30)
    assert load(suite / "temporary_results" / "lora--tiny.running.json").generation_info.sampling


@pytest.mark.slow
def test_a_second_run_waits_for_the_device(timing, experiment, spawn, suite):
    first, _ = timing
    second = spawn(experiment(name="lora/second"), job="replay")
    assert f"to finish (lora--tiny, process {first.pid})" in second.stderr.readline()
    assert second.children() == []
    first.terminate()
    second.communicate(timeout=180)
    assert second.returncode == 0
    assert (suite / "results" / "lora--second.json").exists()


def test_a_run_that_is_stopped_while_it_waits_saves_nothing(experiment, suite):
    def press_ctrl_c(event):
        assert event.stage == "waiting"
        raise KeyboardInterrupt

    waiting = load_one(experiment())
    other_run = device_lock(waiting.settings.device, "another", print)
    with other_run, pytest.raises(KeyboardInterrupt):
        run_experiment(waiting, press_ctrl_c)
    assert list(suite.glob("*results/*")) == []


@pytest.mark.parametrize(
    ("job", "stage", "cause"),
    [
        ("fail", "timing", "RuntimeError: planted in ./somewhere"),
        ("hang", "timing", "timeout_s=1,"),
        ("exhaust_memory", "start", "out of memory"),
        ("exit_quietly", "start", "exited with status 0: last words"),
    ],
)
def test_a_failure_is_saved_with_stage_and_cause(experiment, stopped_clock, job, stage, cause):
    def progress(event):
        if event == Note("Now it hangs."):
            stopped_clock()

    outcome = run_experiment(load_one(experiment(timeout_s=1)), progress, job=f"jobs:{job}")
    info = load(outcome.path).run_info
    assert (info.status, info.stage) == ("failed", stage)
    assert cause in info.error
    assert psutil.Process().children() == []


def test_a_worker_may_print_and_send_megabytes(experiment):
    result = run_experiment(load_one(experiment()), job="jobs:send_megabytes").result
    assert result.run_info.status == "success"
    sample = result.generation_info.by_category["prefill 2"].samples[0]
    assert len(sample.generated_text["base"]) == 2**23


def test_the_working_directory_cannot_shadow_the_workers_imports(experiment, suite):
    (suite / "numpy.py").write_text("raise SystemExit('ran')")
    assert run_experiment(load_one(experiment()), job="jobs:succeed").result.run_info.error is None


@pytest.mark.parametrize(
    ("one", "other", "clash"),
    [
        (("cpu", ""), ("auto", ""), True),
        (("cuda:1", ""), ("auto", ""), True),
        (("cuda:1", ""), ("cuda:0", "1"), True),
        (("cpu", ""), ("auto", "-1"), True),
        (("cuda:0", ""), ("cuda:1", ""), False),
        (("auto", "0"), ("auto", "1,2"), False),
    ],
)
def test_runs_share_a_lock_when_they_may_share_a_device(monkeypatch, one, other, clash):
    def names(device, visible):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        return set(lock_names(device))

    assert bool(names(*one) & names(*other)) is clash


def test_a_worker_with_a_head_start_is_used_once_or_else_stopped():
    def newest_child():
        return max(psutil.Process().children(), key=psutil.Process.create_time)

    with head_start("json", verbose=False):
        early = newest_child()
        worker = worker_for("json", verbose=False)
        assert worker.process.pid == early.pid
        worker.stop()
    with head_start("json", verbose=False):
        unused = newest_child()
    assert not unused.is_running()
