"""The answer-loss pass: every arm reads prompts with their answers, and is scored on those."""

import math

import torch

from adapterbench.errors import InputError, first_line
from adapterbench.schema.generation import Answers
from adapterbench.schema.messages import Note, Progress, Report
from adapterbench.worker.arms.methods import virtual_tokens
from adapterbench.worker.passes.bench import Bench
from adapterbench.worker.passes.memory import countdown
from adapterbench.worker.passes.quality import summed_loss
from adapterbench.worker.workloads.interface import Answering


def measure_answer_loss(bench: Bench, report: Report) -> None:
    workload, experiment = bench.workload, bench.experiment
    if not experiment.examples:
        return
    if experiment.settings.untrained or not isinstance(workload, Answering):
        why = "random weights" if experiment.settings.untrained else experiment.settings.task
        report(Note(f"The data set has answers, but there is no answer loss for {why}."))
        return
    try:
        # These calls have other shapes than the timed ones, and would compile again.
        with torch.compiler.set_stance("force_eager"):
            _score(bench, workload, report)
    except (RuntimeError, InputError) as error:
        report(Note(f"The answer loss could not be measured: {first_line(error)} The times stand."))


def _score(bench: Bench, workload: Answering, report: Report) -> None:
    virtual = max(virtual_tokens(arm.model) for arm in bench.arms)
    encoded = [workload.encode_example(example) for example in bench.experiment.examples]
    usable = [pair for pair in encoded if all(pair) and workload.has_room(*pair, virtual)]
    if lacking := len(encoded) - len(usable):
        why = "they do not fit the model's context, or their answer has no token of its own"
        report(Note(f"The answer loss leaves out {lacking} of {len(encoded)} examples: {why}."))
    losses: dict[str, list[float]] = {arm.name: [] for arm in bench.arms}
    for (prompt, answer), left in zip(usable, countdown(len(usable)), strict=True):
        report(Progress("answer_loss", left))
        for arm in bench.arms:
            logits = workload.answer_logits(arm.model, prompt, answer)
            losses[arm.name].append(round(summed_loss(logits, torch.tensor(answer)), 5))
    for name in [name for name, values in losses.items() if not math.isfinite(sum(values))]:
        del losses[name]
        report(Note(f"The answer loss of {name} is not finite. Check its weights and the dtype."))
    if usable:
        report(Answers(tokens=[len(answer) for _, answer in usable], losses=losses))
