"""The command line, with a job of jobs.py in place of the engine's: `with_job.py JOB ARGUMENTS`.

No worker then loads a model, so `check` finds no fault either.
"""

import sys
from contextlib import nullcontext

from adapterbench import runner
from adapterbench.cli import main
from adapterbench.commands import run
from adapterbench.commands.check import checker

if __name__ == "__main__":
    job, *arguments = sys.argv[1:]
    supervise = runner.supervise
    runner.supervise = lambda _, *rest: supervise(f"jobs:{job}", *rest)
    checker.supervise = lambda _, *rest: supervise("jobs:find_no_fault", *rest)
    run.head_start = lambda *_: nullcontext()
    main(arguments)
