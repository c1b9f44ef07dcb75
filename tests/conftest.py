import gc
import itertools
import json
import os
import pickle
import pkgutil
import shutil
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import psutil
import pytest
from filelock import FileLock
from hypothesis import settings
from recordings import Recordings
from support import QUICK, ROOT, git, job_of, planned, result_from, without_ram

from adapterbench.cli import main
from adapterbench.engines.transformers.hub_kernels import refuse_hub_kernels_in_bitsandbytes
from adapterbench.runner import supervisor
from adapterbench.storage import provenance
from adapterbench.worker.main import failure_of
from adapterbench.worker.timing.evidence import WITHOUT
from benchmarks.small_model import LORA, save_small_model, write_experiment

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")
# The tests run side by side. A tiny model gains nothing from threads, and idle ones must not spin.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
# They also disturb each other. Those that need evidence of that make up their own.
os.environ[WITHOUT] = "1"
# Importing the libraries and copying models make millions of objects, and little garbage.
gc.set_threshold(200_000)

STARTERS_OF_WORKERS = ("commands.check.checker", "runner", "runner.suite", "commands.ship.writing")
REPLAYED_JOBS = (":measure", ":ship", ":explain", ":serving")


def pytest_runtest_setup(item):
    if item.get_closest_marker("llama_cpp") and not shutil.which("llama-server"):
        if os.environ.get("REQUIRE_LLAMA_SERVER"):
            pytest.fail("no llama-server on PATH")
        pytest.skip("no llama-server on PATH")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("llama_cpp") or "browser" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has its own working directory and its own device locks."""
    scratch, suite = tmp_path / "scratch", tmp_path / "suite"
    scratch.mkdir()
    suite.mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setenv("ADAPTERBENCH_CACHE", str(tmp_path / "kept"))
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path))
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    monkeypatch.chdir(suite)


@pytest.fixture(autouse=True)
def without_care_for_precision(request, monkeypatch):
    """Leaves out what only the precision of a real model's figures needs."""
    # It readies 124 MiB for each timing.
    monkeypatch.setattr("adapterbench.worker.timing.loop.settle_allocator", lambda: None)
    # Before each reading of RAM, it would hand back memory that the next step takes again.
    if not request.node.get_closest_marker("weighs_ram"):
        monkeypatch.setattr(
            "adapterbench.engines.transformers.passes.highwater.release_freed_ram", lambda: None
        )
    # Every generation of a tiny model is brief, and would run twice.
    monkeypatch.setattr("adapterbench.engines.transformers.passes.untimed.BRIEF_S", 0)
    # As a worker does. Each collection would otherwise walk the million objects of the libraries.
    gc.collect()
    gc.freeze()
    # The memory pass would thaw them again.
    monkeypatch.setattr(gc, "freeze", lambda: None)
    monkeypatch.setattr(gc, "unfreeze", lambda: None)


@pytest.fixture(autouse=True)
def workers(request, monkeypatch, recordings):
    """Does each worker's job in this process, which spares the seconds to import torch.

    The marker `real_workers` starts them as the product does, and `replayed` replays a recording.
    """

    def in_this_process(job, order, report, *_):
        order = pickle.loads(pickle.dumps(order))
        try:
            if request.node.get_closest_marker("replayed") and job.endswith(REPLAYED_JOBS):
                for event in recordings.events(job, order):
                    report(event)
            else:
                pkgutil.resolve_name(job)(order, report)
        except Exception as error:
            return failure_of(error)
        return None

    if not request.node.get_closest_marker("real_workers"):
        for module in ("commands.run", "commands.ship.writing"):
            monkeypatch.setattr(f"adapterbench.{module}.head_start", lambda *_: nullcontext())
        for module in STARTERS_OF_WORKERS:
            monkeypatch.setattr(f"adapterbench.{module}.supervise", in_this_process)


@pytest.fixture(autouse=True, scope="session")
def quiet_and_offline_libraries():
    """A worker's output goes to a log, and it downloads no kernel."""
    from transformers.utils import logging

    logging.disable_progress_bar()
    refuse_hub_kernels_in_bitsandbytes()


@pytest.fixture(autouse=True, scope="session")
def installed_code_is_read_once():
    """Every result would read hundreds of files, and ask git. A test's own copy lies elsewhere."""
    content_of, commit_tracking = provenance.content_of, provenance.commit_tracking
    content_once, commit_once = cache(content_of), cache(commit_tracking)

    def is_fixed(folder):
        return folder.is_relative_to(ROOT) or folder.is_relative_to(sys.prefix)

    def content(folders):
        return content_once(tuple(folders)) if all(map(is_fixed, folders)) else content_of(folders)

    def commit(folder):
        return commit_once(folder) if is_fixed(folder) else commit_tracking(folder)

    with patch.multiple(provenance, content_of=content, commit_tracking=commit):
        yield


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """Returns a folder that `fill` has filled, once for all processes of this test run."""
    top = tmp_path_factory.getbasetemp()
    if os.environ.get("PYTEST_XDIST_WORKER"):
        top = top.parent

    def folder_named(name, fill=lambda folder: None):
        with FileLock(top / f"{name}.lock"):
            if not (top / f"{name}.done").exists():
                (top / name).mkdir(exist_ok=True)
                fill(top / name)
                (top / f"{name}.done").touch()
        return top / name

    return folder_named


@pytest.fixture(scope="session")
def recordings(shared):
    return Recordings(shared("recordings"))


@pytest.fixture
def recorded(recordings):
    """Like `run_here`, from the recording of an equal run."""

    def result(folder, command="run"):
        experiment = planned(folder, command)
        events = recordings.events(job_of(experiment), experiment)
        return without_ram(result_from(experiment, events))

    return result


@pytest.fixture
def recording_for_workers(experiment, recordings, monkeypatch):
    """Names the recording of the usual experiment to the job `replay`."""
    usual = planned(experiment())
    monkeypatch.setenv("RECORDING", str(recordings.file(job_of(usual), usual)))


@pytest.fixture
def suite(tmp_path):
    return tmp_path / "suite"


@pytest.fixture(scope="session")
def tiny_model(shared):
    return shared("tiny", lambda folder: save_small_model(folder, num_hidden_layers=2))


@pytest.fixture(scope="session")
def models(shared, tiny_model):
    from tiny_models import save_all

    return shared("models", lambda folder: save_all(folder, tiny_model))


@pytest.fixture(scope="session")
def labellers(shared, tiny_model):
    """Trained LoRAs: `good` gets all of `eval.jsonl` right, and `worse` two rows in three."""
    from benchmarks.small_labeller import save_labellers

    return shared("labellers", lambda folder: save_labellers(folder, tiny_model))


@pytest.fixture(scope="session")
def chatting(shared):
    """A chat model, `base`, and a LoRA for it, `adapter`, that knows `chat_models.ROWS`."""
    import chat_models as chats

    def fill(folder):
        base = chats.save_base(folder / "base", words := chats.tokenizer())
        chats.teach(chats.loaded(base), words, folder / "adapter")

    return shared("chatting", fill)


@pytest.fixture
def scoring(labellers):
    """The options of a quick run on the labellers' data."""
    settings = QUICK | {"num_inference_runs": 1, "max_new_tokens": 2, "dataset.num_samples": 1}
    settings = {"dataset.name": labellers / "eval.jsonl"} | settings
    return [f"--set={key}={value}" for key, value in settings.items()]


@pytest.fixture
def experiment(suite, tiny_model):
    """Writes an experiment on the tiny model, and returns its folder."""

    def write(adapter=LORA, name="lora/tiny", model=tiny_model, prompts=None, **params):
        prompts = prompts or {"short": ["Hi there"], "long": ["Go on. " * 9, "And so? " * 8]}
        folder = suite / "experiments" / name
        return write_experiment(folder, model, adapter, prompts, **QUICK | params)

    return write


@pytest.fixture
def repository(suite):
    """Commits the suite as it stands to a new repository, on main."""

    def commit():
        git(suite, "init", "--initial-branch=main")
        git(suite, "add", "-A")
        git(suite, "commit", "--allow-empty", "-m", "Start")
        return git(suite, "rev-parse", "HEAD")

    return commit


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    names = ("chromium", "chromium-browser", "google-chrome")
    program = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, names)), None)
    if not (program or os.environ.get("REQUIRE_BROWSER")):
        pytest.skip("needs Chromium on PATH or in $CHROMIUM")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def cli(capfd):
    def run(*arguments):
        capfd.readouterr()
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        out, err = capfd.readouterr()
        said = " ".join(out.split())
        return SimpleNamespace(
            code=ended.value.code, out=out, said=said, err=err, json=lambda: json.loads(out)
        )

    return run


@pytest.fixture
def spawn():
    """Starts `run.py` as a process of its own, and leaves none behind.

    With a `job` of jobs.py, its worker does that in place of loading a model.
    """
    started = []

    def start(*arguments, job=None):
        program = [ROOT / "tests/with_job.py", job] if job else [ROOT / "run.py"]
        command = [sys.executable, *map(str, [*program, *arguments])]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(psutil.Popen(command, text=True, start_new_session=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        if process.poll() is None:
            process.kill()
            process.communicate()


@pytest.fixture
def stopped_clock(monkeypatch):
    """Stops the clock of a worker's timeout, and returns a function that lets it run."""
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(supervisor, "time", clock)

    def let_run():
        clock.monotonic = itertools.count().__next__

    return let_run


@pytest.fixture
def step_costs(monkeypatch):
    """Injects a clock on which a step takes a second and `extra(arm)` more, asked once a run."""
    from adapterbench.engines.transformers.passes import bench
    from adapterbench.worker.timing.in_process import InProcess

    now, build = [0.0], bench._build_arms

    def clock():
        now[0] += 1e-4
        return now[0]

    def set_costs(extra):
        def with_costs(*arguments):
            for arm in (arms := build(*arguments)):
                seconds = 1 + extra(arm.name)
                arm.model.get_output_embeddings().register_forward_hook(
                    lambda *_, seconds=seconds: now.__setitem__(0, now[0] + seconds)
                )
            return arms

        monkeypatch.setattr(bench, "_build_arms", with_costs)

    monkeypatch.setattr(bench, "InProcess", lambda _: InProcess(clock=clock))
    return set_costs


@pytest.fixture
def finely_sliced(monkeypatch):
    """Every part of a tiny model outgrows the cache, as in a large one."""
    from adapterbench.engines.transformers.tasks import steps

    monkeypatch.setattr(steps, "_ASSUMED_CACHE", 1)
    monkeypatch.setattr(steps, "cpu_cache_bytes", lambda: 2_000)
