import gc
import json
import os
import pickle
import pkgutil
import subprocess
import sys
import tempfile
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import psutil
import pytest
from hypothesis import settings
from support import QUICK, ROOT, git

from adapterbench.cli import main
from adapterbench.storage import provenance
from adapterbench.worker.main import failure_of
from adapterbench.worker.timing.evidence import WITHOUT
from benchmarks.small_model import LORA, save_small_model, write_experiment

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")
# The tests run side by side, and a tiny model gains nothing from threads.
os.environ["OMP_NUM_THREADS"] = "1"
# They also disturb each other. Those that need evidence of that make up their own.
os.environ[WITHOUT] = "1"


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
    # It readies 124 MiB for each timing, which only the speed of a real model needs.
    monkeypatch.setattr("adapterbench.worker.timing.loop.settle_allocator", lambda: None)
    # As a worker does. Each collection would otherwise walk the million objects of the libraries.
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def installed_code_is_hashed_once():
    """Every result would read hundreds of files. A copy that a test edits lies elsewhere."""
    content_of = provenance.content_of
    once = cache(content_of)

    def hashed(folders):
        is_fixed = all(f.is_relative_to(ROOT) or f.is_relative_to(sys.prefix) for f in folders)
        return once(tuple(folders)) if is_fixed else content_of(folders)

    with patch.object(provenance, "content_of", hashed):
        yield


@pytest.fixture
def suite(tmp_path):
    return tmp_path / "suite"


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_small_model(tmp_path_factory.mktemp("tiny"), num_hidden_layers=2)


@pytest.fixture(scope="session")
def models(tmp_path_factory, tiny_model):
    from tiny_models import save_all

    return save_all(tmp_path_factory.mktemp("models"), tiny_model)


@pytest.fixture(scope="session")
def labellers(tmp_path_factory, tiny_model):
    """Trained LoRAs: `good` gets all of `eval.jsonl` right, and `worse` two rows in three."""
    from checkpoints import LABEL_ROWS, LABELS, train_labeller, write_rows
    from peft import LoraConfig

    top = tmp_path_factory.mktemp("labellers")
    for name, labels in {"good": LABELS, "worse": LABELS | {"c": "up"}}.items():
        config = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
        train_labeller(top / name, tiny_model, config, labels=labels)
    write_rows(top / "eval.jsonl", LABEL_ROWS)
    return top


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
def in_process(monkeypatch):
    """Does each worker's job here, which spares the seconds that it takes to import torch."""

    def supervise(job, order, report, *_):
        try:
            pkgutil.resolve_name(job)(pickle.loads(pickle.dumps(order)), report)
        except Exception as error:
            return failure_of(error)
        return None

    for module in ("check", "runner", "runner.cache", "studies.ship.conduct"):
        monkeypatch.setattr(f"adapterbench.{module}.supervise", supervise)


@pytest.fixture
def spawn():
    """Starts `run.py` as a process of its own, and leaves none behind."""
    started = []

    def start(*arguments):
        command = [sys.executable, str(ROOT / "run.py"), *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(psutil.Popen(command, text=True, start_new_session=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        if process.poll() is None:
            process.kill()
            process.communicate()


@pytest.fixture
def finely_sliced(monkeypatch):
    """Every part of a tiny model outgrows the cache, as in a large one."""
    from adapterbench.worker.workloads import slices

    monkeypatch.setattr(slices, "_ASSUMED_CACHE", 1)
    monkeypatch.setattr(slices, "cpu_cache_bytes", lambda: 2_000)
