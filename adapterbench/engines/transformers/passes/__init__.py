"""The passes that measure the arms. Each runs on its own, so that none disturbs another.

Start at `measure`. It has `bench.py` build a `Bench` (the arms, their inputs and the instruments),
and hands that to each pass in `PASSES`. `training.py` takes their place where training is measured.

To "weigh" an arm is to measure its peak memory. Arms in "lockstep" take turns within one request,
so that a change in the machine's speed hits all alike. A "member" is one of the experiments of a
group, which share a base and a lockstep.
"""

from collections.abc import Callable, Collection
from typing import Literal

from adapterbench.engines.transformers.arms.methods import virtual_tokens
from adapterbench.engines.transformers.passes.answers import measure_answers
from adapterbench.engines.transformers.passes.bench import Bench, load_base, set_up
from adapterbench.engines.transformers.passes.counts import count_steps
from adapterbench.engines.transformers.passes.energy import measure_energy
from adapterbench.engines.transformers.passes.gaps import PREDICTIONS
from adapterbench.engines.transformers.passes.isolation import load_with_scales, weigh_arms
from adapterbench.engines.transformers.passes.memory import log_memory
from adapterbench.engines.transformers.passes.quality import compare_outputs
from adapterbench.engines.transformers.passes.timing import finish_warm_up, time_in_lockstep
from adapterbench.engines.transformers.passes.training import measure_training
from adapterbench.errors import InputError, NothingToCompare
from adapterbench.experiment.experiment import Experiment
from adapterbench.schema.events import Report
from adapterbench.worker.timing.turns import in_turns

Pass = Literal["memory", "warm_up", "counts", "timing", "outputs", "answers", "energy"]

PASSES: dict[Pass, Callable[[Bench, Report], None]] = {
    "warm_up": finish_warm_up,
    "counts": count_steps,
    "timing": time_in_lockstep,
    "memory": weigh_arms,
    "outputs": compare_outputs,
    "answers": measure_answers,
    "energy": measure_energy,
}
"""Every pass, in the order in which they run. A command names those that it wants."""


def run_passes(bench: Bench, wanted: Collection[Pass], report: Report) -> None:
    order = list(PASSES)
    if not bench.scales:
        # In this process, memory must be measured before the timing has left its own behind.
        order.sort(key=lambda name: name != "memory")
    for name in order:
        if name in wanted:
            PASSES[name](bench, report)


def measure(experiment: Experiment, report: Report) -> None:
    """Runs the passes that the settings ask for. It is the job of a run, a group and `compare`."""
    if experiment.trains:
        measure_training(experiment, report)
        return
    load = load_base if experiment.scoring.answers_only else load_with_scales
    with set_up(experiment, report, loaded=load(experiment, report)) as bench:
        _require_equal_work(bench)
        run_passes(bench, passes_of_a_run(bench), report)
        log_memory("benchmark_complete", bench.device, report)


def passes_of_a_run(bench: Bench) -> set[Pass]:
    if bench.experiment.scoring.answers_only:
        return {"answers"}
    settings = bench.experiment.settings
    wanted = set(PASSES)
    if not settings.quality:
        wanted -= {"outputs", "answers"}
    # What random weights predict means nothing, but how far two arms' vectors lie apart does.
    if settings.untrained and bench.workload.output in PREDICTIONS:
        wanted.discard("outputs")
    if settings.energy == "off":
        wanted.discard("energy")
    return wanted


def _require_equal_work(bench: Bench) -> None:
    """Checks that arms which come from several folders are given the same tokens."""
    if not bench.experiment.study_arms:
        return
    if len(bench.arms) == 1:
        raise NothingToCompare("No adapter could be built.")
    for arm in bench.arms:
        if arm.spec.adapter and not bench.workload.reads_alike(arm.spec.adapter):
            raise InputError(
                f"The adapters do different work: the tokenizer or chat template of "
                f"{arm.name} gives the prompts other tokens than another's. Compare them apart."
            )
    cut = any(request.prompt.cut_from_tokens for request in in_turns(bench.requests))
    if bench.experiment.members and cut and any(virtual_tokens(arm.model) for arm in bench.arms):
        raise RuntimeError("one adapter's virtual tokens would shorten the prompts of all")
