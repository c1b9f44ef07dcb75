"""The forms for llama.cpp: the merged model in two precisions, each in a server of its own."""

import math
import shutil
import subprocess
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import psutil
import torch

from adapterbench.answers.marking import Marking
from adapterbench.commands.ship.events import (
    GGUF,
    GGUF_FILE,
    GGUF_FORMS,
    Draft,
    Served,
    ShipOptions,
)
from adapterbench.commands.ship.reloading import require_measured_answers
from adapterbench.engines.llama_cpp import gguf_files
from adapterbench.engines.llama_cpp.placement import ServerDevice, gpus_wanted
from adapterbench.engines.llama_cpp.server import LlamaServer, find_program
from adapterbench.engines.servers.answers import ask_all
from adapterbench.engines.servers.passes import SHORTEST_TURN_S
from adapterbench.engines.servers.prompts import as_tokens, longest_request
from adapterbench.engines.transformers.arms.precisions import merged_unquantized
from adapterbench.engines.transformers.arms.refusals import Unavailable, why_not
from adapterbench.engines.transformers.passes.answers import questions_of
from adapterbench.engines.transformers.passes.bench import Bench
from adapterbench.engines.transformers.passes.highwater import read_at_rest
from adapterbench.engines.transformers.tasks.text_generation import TextGeneration
from adapterbench.engines.transformers.tensors import tensors_of
from adapterbench.errors import InputError, ServerError, TooBusy, first_line, is_out_of_memory
from adapterbench.experiment.arms import ArmSpec
from adapterbench.experiment.experiment import Experiment
from adapterbench.files import MIB
from adapterbench.schema.events import Note, Progress, Report, Skipped
from adapterbench.worker.devices import Meta
from adapterbench.worker.timing.lockstep import Scheduler
from adapterbench.worker.timing.loop import Lineup, time_arms
from adapterbench.worker.timing.plan import StoppingRule
from adapterbench.worker.timing.turns import Request, Turns, smallest

# A form's predictions are compared with the adapter's at this many positions in the prompts, and
# on this many of the likeliest tokens at each.
_POSITIONS = 24
_TOP_TOKENS = 40
# This keeps the divergence finite where the server leaves no probability for a token.
_MIN_PROBABILITY = 1e-7


class _Prediction(NamedTuple):
    prompt: list[int]
    probabilities: torch.Tensor
    """For each token of the vocabulary, the probability that it comes next."""


def measure_gguf_forms(bench: Bench, report: Report) -> None:
    """Converts, scores and times the GGUF forms. Whatever goes wrong here costs only these forms.

    The bench holds the adapter alone, and is used up: its weights are merged, and then freed.
    """
    files: dict[str, Path] = {}
    with _skipping(GGUF_FORMS, report):
        program = find_program(bench.experiment.server.program)
        gpus_wanted(bench.experiment, program)
        report(Progress("gguf"))
        predictions = _predictions_of_the_adapter(bench)
        files = _converted(bench, program, report)
    if not files:
        return
    _free_the_weights(bench)
    device = _device_for(bench.experiment, program, files.values(), bench.device.uuids())
    with ExitStack() as stack:
        servers: dict[str, LlamaServer] = {}
        for name, file in files.items():
            with _skipping([name], report):
                free_before = device.free_bytes()
                server = stack.enter_context(_serving(bench.workload, device, file))
                _ask_for_answers(bench, name, server, report)
                divergence = _divergence(predictions, server)
                ram = psutil.Process(server.pid).memory_info().rss
                # A server takes all its memory on the card as it starts, and keeps it.
                on_card = free_before - device.free_bytes() if server.on_gpu else 0
                report(
                    Served(
                        form=name,
                        size_bytes=file.stat().st_size,
                        peak_ram_mb=round(ram / MIB, 1),
                        on_card_mb=round(on_card / MIB, 1) if on_card > 0 else None,
                        on_gpu=server.on_gpu,
                        divergence=divergence,
                    )
                )
                servers[name] = server
        try:
            if servers:
                _time(bench, servers, device, report)
        except (ServerError, TooBusy) as error:
            report(Note(f"The forms for llama.cpp have no times: {error}"))


def write(draft: Draft, report: Report) -> None:
    """Copies the measured file to the draft folder, and checks it in a fresh server.

    This is a worker's job.
    """
    experiment = draft.experiment
    workload = TextGeneration(experiment, Meta())
    measured = experiment.options_as(ShipOptions).scratch / f"{draft.form}.gguf"
    report(Progress("writing"))
    file = shutil.copyfile(measured, draft.folder / GGUF_FILE)
    workload.prompter.tokenizer.save_pretrained(draft.folder)
    device = _device_for(experiment, find_program(experiment.server.program), [file])
    with _serving(workload, device, file) as server:
        for prompt in chain.from_iterable(workload.prompter.by_category().values()):
            if prompt.ids not in (server.tokenize(prompt.text, add) for add in (True, False)):
                raise InputError(
                    "llama.cpp would split text into other tokens than this tokenizer does. Write "
                    "the form merged, and convert that with llama.cpp's convert_hf_to_gguf.py."
                )
        if draft.correct:
            questions = questions_of(workload, 0, report)
            marking = Marking.of(experiment, questions)
            [asked] = ask_all(experiment, server, {GGUF: None}, questions, report)
            pairs = zip(asked.questions, asked.outputs, strict=True)
            correct = {q.row: marking.mark(q, output).is_right for q, output in pairs}
            require_measured_answers(correct, draft.measured_marks(asked.questions))


@contextmanager
def _skipping(names: Iterable[str], report: Report) -> Iterator[None]:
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
        for name in names:
            report(Skipped(name, why))


def _converted(bench: Bench, program: str, report: Report) -> dict[str, Path]:
    """Merges the adapter, and returns the GGUF file of each form that could be written."""
    workload: Any = bench.workload
    config = workload.model.config
    scratch = bench.experiment.options_as(ShipOptions).scratch
    if problem := gguf_files.why_not_converted(config):
        raise Unavailable(f"the base {problem}")
    if getattr(config, "sliding_window", None):
        raise Unavailable("the base has a sliding window, which is not converted")
    assert bench.subject.adapted
    model = merged_unquantized(bench.subject.adapted, workload)
    tokenizer = workload.prompter.tokenizer
    files = {}
    for name, kind in GGUF_FORMS.items():
        with _skipping([name], report):
            file = scratch / f"{name}.gguf"
            if kind == "q8_0":
                gguf_files.write_model(file, model, kind, tokenizer)
            else:
                unquantized = scratch / "f16.gguf"
                gguf_files.write_model(unquantized, model, "f16", tokenizer)
                _quantize(program, unquantized, file, kind)
                unquantized.unlink()
            files[name] = file
    return files


def _quantize(server: str, source: Path, target: Path, kind: str) -> None:
    """Runs llama-quantize, which is looked for first beside `server`, the path of llama-server."""
    beside = shutil.which("llama-quantize", path=Path(server).resolve().parent)
    program = beside or shutil.which("llama-quantize")
    if not program:
        raise Unavailable("it needs llama-quantize, beside llama-server or on PATH")
    done = subprocess.run(
        [program, source, target, kind], capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "failed" in line]
        raise Unavailable(errors[0] if errors else f"llama-quantize ended with {done.returncode}")


def _free_the_weights(bench: Bench) -> None:
    """Hands torch's memory back, since the servers need it."""
    for tensor in list(tensors_of(bench.workload.model)):
        tensor.data = tensor.data.new_empty(0)
    read_at_rest(bench.device)


def _device_for(
    experiment: Experiment, program: str, files: Iterable[Path], torch_cards: Iterable[str] = ()
) -> ServerDevice:
    size = sum(file.stat().st_size for file in files)
    return ServerDevice(experiment, program, gpus_wanted(experiment, program), size, torch_cards)


def _serving(
    workload: Any, device: ServerDevice, file: Path
) -> AbstractContextManager[LlamaServer]:
    context = longest_request(workload.experiment, workload.prompter)
    return device.serve(file, [], {"parallel": 1, "ctx-size": context})


def _ask_for_answers(bench: Bench, name: str, server: LlamaServer, report: Report) -> None:
    workload: Any = bench.workload
    questions = questions_of(workload, 0, lambda event: None)
    if questions and bench.experiment.scores_answers:
        [outputs] = ask_all(bench.experiment, server, {name: None}, questions, report)
        report(outputs)


def _predictions_of_the_adapter(bench: Bench) -> list[_Prediction]:
    """Returns the adapter's next-token probabilities at evenly spaced positions in the prompts."""
    inputs = bench.workload.evaluation_inputs(bench.requests)[:_POSITIONS]
    found = []
    for ids in inputs:
        logits = bench.workload.predict(bench.subject.model, ids)
        per_prompt = _POSITIONS // len(inputs)
        lengths = torch.linspace(len(ids), 1, per_prompt + 1)[:-1].int().tolist()
        for length in lengths:
            probabilities = logits[length - 1].cpu().double().softmax(-1)
            found.append(_Prediction(ids[:length].tolist(), probabilities))
    return found


def _divergence(predictions: Sequence[_Prediction], server: LlamaServer) -> float | None:
    """Returns the mean KL divergence. The tokens that a server does not list count as one."""
    divergences = []
    for prompt, probabilities in predictions:
        listed = server.log_probabilities(None, prompt, _TOP_TOKENS)
        of_adapter = probabilities[list(listed)].tolist()
        of_server = list(map(math.exp, listed.values()))
        pairs = zip(
            [*of_adapter, 1 - sum(of_adapter)], [*of_server, 1 - sum(of_server)], strict=True
        )
        terms = (p * math.log(p / max(q, _MIN_PROBABILITY)) for p, q in pairs if p > 0)
        divergences.append(sum(terms))
    if not divergences or not math.isfinite(sum(divergences)):
        return None
    return max(fmean(divergences), 0)


def _time(
    bench: Bench, servers: Mapping[str, LlamaServer], device: ServerDevice, report: Report
) -> None:
    """Times the forms against each other in one lockstep, with each server as an arm."""
    experiment = bench.experiment
    first = next(iter(servers.values()))
    context = int(first.context)
    requests = as_tokens(experiment, bench.workload.prompter, context, lambda event: None)

    def start(names: Sequence[str], request: Request) -> dict[str, Turns]:
        return {
            name: servers[name].start(adapter=None, completion=request.payload, slot=0)
            for name in names
        }

    scheduler = Scheduler("step" if first.takes_turns else "run", shortest_turn=SHORTEST_TURN_S)
    arms = [ArmSpec(name) for name in servers]
    lineup = Lineup(
        experiment=experiment,
        arms=arms,
        start=start,
        scheduler=scheduler,
        device=device,
        times_each_step=False,
        digest=lambda *_: {},
    )
    lineup.run(smallest(requests))
    time_arms(lineup, requests, StoppingRule.of(experiment, len(arms)), report, GGUF)
