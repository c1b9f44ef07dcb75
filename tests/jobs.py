"""Jobs for a real worker that need no model, and so start at once."""

import os
import signal
import sys
import time

import numpy as np
from support import git, synthetic

from adapterbench.events import Progress, Prompts, Skipped, Timed
from adapterbench.results.format import Prompt


def succeed(experiment, report):
    generations = synthetic(np.random.default_rng(0), rounds=2)
    report(Prompts({g.category: [Prompt(prompt="Hi", prompt_tokens=g.size)] for g in generations}))
    report(Skipped("merged", "there is no model"))
    report(Progress("timing"))
    for generation in generations:
        report(Timed(generation, None))


def fail(experiment, report):
    succeed(experiment, report)
    raise RuntimeError(f"planted in {experiment.root}/somewhere")


def cancel(experiment, report):
    succeed(experiment, report)
    os.kill(os.getppid(), signal.SIGINT)
    time.sleep(60)


def hang(experiment, report):
    succeed(experiment, report)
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


def switch_branch(experiment, report):
    git(experiment.root, "switch", "-c", "later")
    succeed(experiment, report)
