"""Measures the forms that run in a server. Each has a folder and a server of its own."""

import gc
import math
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch

from adapterbench.commands.ship.events import (
    IN_A_SERVER,
    VLLM,
    Glanced,
    Recipe,
    Served,
    ShipOptions,
    command_in,
)
from adapterbench.commands.ship.first_look import is_in_full, questions_for_the_look
from adapterbench.commands.ship.host import Built, Host, Running
from adapterbench.commands.ship.in_llama_cpp import InLlamaCpp
from adapterbench.commands.ship.in_vllm import InVllm
from adapterbench.commands.ship.recipe import prompt_format
from adapterbench.engines.servers.answers import ask_all
from adapterbench.engines.servers.openai import as_endpoint
from adapterbench.engines.servers.passes import SHORTEST_TURN_S
from adapterbench.engines.servers.process import LOOPBACK
from adapterbench.engines.servers.prompts import as_tokens
from adapterbench.engines.servers.served import ServedModel
from adapterbench.engines.transformers.arms.adapter import attach_adapter
from adapterbench.engines.transformers.arms.refusals import why_not
from adapterbench.engines.transformers.passes.answers import questions_of
from adapterbench.engines.transformers.passes.bench import Loaded
from adapterbench.engines.transformers.passes.highwater import read_at_rest
from adapterbench.engines.transformers.tasks.text_generation import TextGeneration
from adapterbench.engines.transformers.tensors import tensors_of
from adapterbench.engines.verifying.comparison import distance
from adapterbench.engines.verifying.probes import Probes, probes_for_generating
from adapterbench.engines.verifying.record import Record
from adapterbench.errors import ServerError, TooBusy, first_line, is_out_of_memory
from adapterbench.experiment.arms import ADAPTER, ArmSpec
from adapterbench.experiment.experiment import Experiment
from adapterbench.files import MIB
from adapterbench.schema.commands import arm_name
from adapterbench.schema.events import Note, Progress, Report, Skipped
from adapterbench.worker.devices import Meta
from adapterbench.worker.timing.lockstep import Scheduler
from adapterbench.worker.timing.loop import Lineup, time_arms
from adapterbench.worker.timing.rule import StoppingRule
from adapterbench.worker.timing.turns import Request, Turns, smallest

# A form's predictions are compared with the adapter's at this many positions in the prompts, and
# on this many of the likeliest tokens at each, which is the most that vLLM gives.
_POSITIONS = 24
_TOP_TOKENS = 20
# This keeps the divergence finite where the server leaves no probability for a token.
_MIN_PROBABILITY = 1e-7
# The written files are the measured ones, so only another batch can round them otherwise. That
# moves them no further than the form lies from PEFT, and for a lossy form much less.
_MOST_NOISE = 0.15


class _Prediction(NamedTuple):
    prompt: list[int]
    probabilities: torch.Tensor
    """For each token of the vocabulary, the probability that it comes next."""


def host_of(workload: TextGeneration, report: Report) -> Host:
    server = workload.experiment.options_as(ShipOptions).server
    return InVllm(workload, report) if server == VLLM else InLlamaCpp(workload, report)


def measure_served_forms(loaded: Loaded, report: Report) -> None:
    """Builds, scores and times the forms. Whatever goes wrong with one costs only that form.

    The loaded base is used up: the adapter is merged into its weights, which are then freed.
    """
    workload = loaded.workload
    experiment = workload.experiment
    forms = experiment.options_as(ShipOptions).served
    assert isinstance(workload, TextGeneration)
    built: dict[str, Built] = {}
    with _skipping(experiment, forms, report):
        host = host_of(workload, report)
        report(Progress("building"))
        adapter = attach_adapter(workload, experiment.preset(ADAPTER), lambda event: None)
        predictions = _predictions_of(adapter.model.eval(), workload)
        probes = probes_for_generating(workload, experiment.adapter)
        for form in forms:
            with _skipping(experiment, [form], report), torch.no_grad():
                host.folder_of(form.name).mkdir()
                built[form.name] = host.build(form, adapter, probes)
        # Its modules share the base's weights, and would keep them in memory.
        del adapter
    if not built:
        return
    _free_the_weights(workload)
    fit_together = host.make_room(built)
    with ExitStack() as stack:
        running: dict[str, Running] = {}
        for form in (each for each in forms if each.name in built):
            with _skipping(experiment, [form], report), ExitStack() as own:
                free_before = host.free_on_the_card()
                server = own.enter_context(host.serve(form.name, built[form.name]))
                host.require_same_tokens(server, probes)
                _ask_for_answers(workload, form.name, server, report)
                served = _weighed(host, form.name, built[form.name], server, predictions, probes)
                # A server takes all its memory on the card as it starts, and keeps it.
                on_card = free_before - host.free_on_the_card()
                on_card_mb = round(on_card / MIB, 1) if on_card > 0 else None
                report(replace(served, on_card_mb=on_card_mb, is_alone=not fit_together))
                if fit_together:
                    stack.enter_context(own.pop_all())
                    running[form.name] = server
        try:
            if running:
                _time(host, running, report)
        except (ServerError, TooBusy) as error:
            report(Note(f"The forms for {host.engine} have no times: {error}"))


def score_served_forms(experiment: Experiment, report: Report) -> None:
    """Starts again the llama.cpp forms that `in_full` names, and scores them on all rows."""
    options = experiment.options_as(ShipOptions)
    wanted = [form for form in options.served if form.name in options.in_full]
    if not wanted:
        return
    host = InLlamaCpp(TextGeneration(experiment, Meta()), report)
    for form in wanted:
        built = host.as_built(form.name)
        host.make_room({form.name: built})
        with host.serve(form.name, built) as server:
            _ask_for_answers(host.workload, form.name, server, report)


@contextmanager
def _skipping(experiment: Experiment, forms: Iterable[ArmSpec], report: Report) -> Iterator[None]:
    """Reports these forms as skipped if the block raises, and swallows the error."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            why = "it does not fit in memory"
        elif isinstance(error, OSError | ServerError):
            why = first_line(error)
        else:
            why = why_not(error)
        for form in forms:
            report(Skipped(arm_name(form.name, experiment.options_as(ShipOptions).server), why))


def _free_the_weights(workload: TextGeneration) -> None:
    """Hands torch's memory back, since the servers need it."""
    for tensor in list(tensors_of(workload.model)):
        tensor.data = tensor.data.new_empty(0)
    gc.collect()
    read_at_rest(workload.device)


def _ask_for_answers(workload: TextGeneration, form: str, running: Running, report: Report) -> None:
    experiment = workload.experiment
    name = arm_name(form, experiment.options_as(ShipOptions).server)
    questions = questions_of(workload, 0, lambda event: None) if experiment.scores_answers else []
    in_full = is_in_full(experiment, name)
    if not in_full:
        questions = questions_for_the_look(experiment, questions)
    if questions:
        [outputs] = ask_all(experiment, running.server, {name: running.adapter}, questions, report)
        report(outputs if in_full else Glanced(outputs))


@torch.no_grad()
def _predictions_of(adapter: Any, workload: TextGeneration) -> list[_Prediction]:
    """Returns the adapter's next-token probabilities at evenly spaced positions in the prompts."""
    requests = workload.requests([workload.model, adapter], lambda event: None)
    inputs = workload.evaluation_inputs(requests)[:_POSITIONS]
    found = []
    for ids in inputs:
        logits = workload.predict(adapter, ids)
        per_prompt = _POSITIONS // len(inputs)
        lengths = torch.linspace(len(ids), 1, per_prompt + 1)[:-1].int().tolist()
        for length in lengths:
            probabilities = logits[length - 1].cpu().double().softmax(-1)
            found.append(_Prediction(ids[:length].tolist(), probabilities))
    return found


def _weighed(
    host: Host,
    form: str,
    built: Built,
    running: Running,
    predictions: Sequence[_Prediction],
    probes: Probes,
) -> Served:
    """Returns a served form's size, memory and divergence, and records its responses."""
    experiment = host.workload.experiment
    divergence, noise = _divergence_and_distance(predictions, running)
    process = psutil.Process(running.pid)
    ram = sum(each.memory_info().rss for each in (process, *process.children(recursive=True)))
    command = [*(running.command or built.command), "--host", LOOPBACK]
    recipe = None
    if experiment.options_as(ShipOptions).target:
        model = ServedModel(as_endpoint(running.server), running.adapter, probes.tokenizer)
        recipe = Recipe(
            code=command_in(".", host.program_name, command),
            precision=built.precision,
            prompt_format=prompt_format(probes, experiment),
            record=pickle.dumps(
                Record(probes, model.by_ids(probes.items), min(noise, _MOST_NOISE))
            ),
            needs=built.needs,
        )
    return Served(
        form=form,
        size_bytes=built.size_bytes,
        precision=built.precision,
        peak_ram_mb=round(ram / MIB, 1),
        on_gpu=host.on_gpu,
        on_card_mb=None,
        divergence=divergence,
        command=command,
        recipe=recipe,
    )


def _divergence_and_distance(
    predictions: Sequence[_Prediction], running: Running
) -> tuple[float | None, float]:
    """Returns the mean KL divergence from the adapter, and the distance that `verify` goes by.

    In the divergence, the tokens that a server does not list count as one.
    """
    divergences = []
    ours: list[float] = []
    theirs: list[float] = []
    for prompt, probabilities in predictions:
        listed = running.server.cached_log_probabilities(running.adapter, prompt, _TOP_TOKENS)
        of_adapter = probabilities[list(listed)].tolist()
        of_server = list(map(math.exp, listed.values()))
        ours += of_adapter
        theirs += of_server
        pairs = zip(
            [*of_adapter, 1 - sum(of_adapter)], [*of_server, 1 - sum(of_server)], strict=True
        )
        terms = (p * math.log(p / max(q, _MIN_PROBABILITY)) for p, q in pairs if p > 0)
        divergences.append(sum(terms))
    if not divergences or not math.isfinite(sum(divergences)):
        return None, 0.0
    apart = distance(*np.log(np.clip([ours, theirs], _MIN_PROBABILITY, None)))
    return max(fmean(divergences), 0), apart


def _time(host: Host, running: Mapping[str, Running], report: Report) -> None:
    """Times the forms against each other in one lockstep, with each server as an arm."""
    experiment = host.workload.experiment
    first = next(iter(running.values())).server
    context = int(min(first.context, host.workload.context))
    requests = as_tokens(experiment, host.workload.prompter, context, lambda event: None)

    def start(names: Sequence[str], request: Request) -> dict[str, Turns]:
        return {
            name: running[name].server.start(running[name].adapter, request.payload, slot=0)
            for name in names
        }

    scheduler = Scheduler("step" if first.takes_turns else "run", shortest_turn=SHORTEST_TURN_S)
    arms = [ArmSpec(name) for name in running]
    lineup = Lineup(
        experiment=experiment,
        arms=arms,
        start=start,
        scheduler=scheduler,
        device=host.device,
        times_each_step=False,
        digest=lambda *_: {},
    )
    lineup.run(smallest(requests))
    time_arms(lineup, requests, StoppingRule.of(experiment, len(arms)), report, IN_A_SERVER)
