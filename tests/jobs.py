"""Jobs for a worker that need no model, and so start at once."""

import os
import pickle
import signal
import sys
import time
from pathlib import Path

import numpy as np
import psutil
from support import git, synthetic

from adapterbench.schema.events import (
    MemorySuspect,
    Note,
    Progress,
    Prompts,
    Skipped,
    Timed,
    ValidationResult,
)
from adapterbench.schema.generation import Prompt
from adapterbench.schema.sections import Hardware
from adapterbench.stats.samples import Generation
from adapterbench.worker.process import is_worker

HARDWARE = Hardware(device="cpu", accelerator_type="cpu", cpu_model="Test CPU", num_threads=2)


HOARD = []


def succeed(experiment, report):
    generations = synthetic(np.random.default_rng(0), rounds=2)
    report(HARDWARE)
    report(Prompts({g.category: [Prompt(prompt="Hi", prompt_tokens=g.size)] for g in generations}))
    report(Skipped("merged", "there is no model"))
    report(Progress("timing"))
    for generation in generations:
        report(Timed(generation))


def replay(experiment, report):
    """Reports the events in $RECORDING. Without a time budget, it repeats the samples for ever."""
    events = pickle.loads(Path(os.environ["RECORDING"]).read_bytes())
    is_first = True
    for event in events:
        while isinstance(event, Timed) and experiment.settings.time_budget_s is None:
            report(event)
            # The running file is written again whenever the stage changes.
            report(Progress("making_up" if is_first else "timing"))
            is_first = False
            time.sleep(0.01)
        report(event)


def dora_takes_twice_as_long(experiment, report):
    report(HARDWARE)
    report(Prompts({"short": [Prompt(prompt="Hi", prompt_tokens=2)]}))
    rng = np.random.default_rng(0)
    for _ in range(4):
        times = {}
        for arm in experiment.arms:
            seconds = 2 if arm.adapter and arm.adapter.config.get("use_dora") else 1
            times[arm.name] = rng.normal(seconds, 0.01, (9, 1)).tolist()
        report(Timed(Generation("short", 0, 2, {"decode": times})))


def find_no_fault(experiments, report):
    for _ in experiments:
        report(ValidationResult(base_loaded=True))


def fail(experiment, report):
    succeed(experiment, report)
    raise RuntimeError(f"planted in {experiment.root}/somewhere")


def cancel(experiment, report):
    succeed(experiment, report)
    os.kill(os.getppid() if is_worker() else os.getpid(), signal.SIGINT)
    time.sleep(60)


def hang(experiment, report):
    succeed(experiment, report)
    report(Note("Now it hangs."))
    os.kill(os.getpid(), signal.SIGSTOP)


def exhaust_memory(experiment, report):
    bytearray(2**60)


def exit_quietly(experiment, report):
    print("last words", file=sys.stderr, flush=True)
    os._exit(0)


def send_megabytes(experiment, report):
    print("noise" * 2**20)
    succeed(experiment, report)
    report(Timed(synthetic(np.random.default_rng(0))[0], {"base": "x" * 2**23}))


def tell_the_environment(experiment, report):
    succeed(experiment, report)
    report(Note(" ".join(os.environ)))


def measure_with_a_hoarding_adapter(experiment, report):
    """Attaching it leaves 200 MiB behind, in no tensor."""
    from adapterbench.engines.transformers import arms
    from adapterbench.engines.transformers.passes import measure

    attach = arms.attach_adapter
    arms.attach_adapter = lambda *args: HOARD.append(b"x" * 200 * 2**20) or attach(*args)
    measure(experiment, report)
    report(Note(f"Timed on {sys.modules['torch'].get_num_threads()} threads."))


def switch_branch(experiment, report):
    git(experiment.root, "switch", "-c", "later")
    succeed(experiment, report)


def wait_for_a_sign(experiment, report):
    """Leaves a file in $SIGNS, and goes on when there is one named "go"."""
    signs = Path(os.environ["SIGNS"])
    (signs / f"{experiment.name} {os.getppid()} {os.getpid()}").touch()
    while not (signs / "go").exists():
        report(Progress("timing"))
        time.sleep(0.05)
    succeed(experiment, report)


def killed_in_full_fine_tuning(_, report):
    report(MemorySuspect("full"))
    os.kill(os.getpid(), signal.SIGKILL)


def serve_for_ever(_, report):
    """Starts llama-server on the file in $GGUF, and notes its process id."""
    from adapterbench.engines.llama_cpp.server import LLAMA_SERVER, llama_server

    with llama_server(LLAMA_SERVER.find(None), os.environ["GGUF"], [], {"threads": 1}, 60):
        report(Note(str(psutil.Process().children()[0].pid)))
        time.sleep(600)
