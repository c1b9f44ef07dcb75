"""The forms for llama.cpp: the merged model in two precisions, each in a server of its own."""

import math
import shutil
import subprocess
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil
import torch

from adapterbench.engines.llama_cpp import gguf_files
from adapterbench.engines.llama_cpp.deployment import gpus_wanted, placement
from adapterbench.engines.llama_cpp.server import LlamaServer, find_program, llama_server
from adapterbench.errors import InputError, ServerError, TooBusy, first_line, is_out_of_memory
from adapterbench.experiment import Experiment
from adapterbench.experiment.arms import ArmSpec
from adapterbench.files import MIB
from adapterbench.schema.messages import Note, Progress, Report, Skipped
from adapterbench.studies.ship.events import GGUF, GGUF_FILE, GGUF_FORMS, Served
from adapterbench.studies.ship.reloading import require_measured_answers
from adapterbench.worker.arms.precisions import merged_unquantized
from adapterbench.worker.arms.refusals import Unavailable, why_not
from adapterbench.worker.devices import Meta
from adapterbench.worker.marking import why_no_exact_match
from adapterbench.worker.passes.answers import questions_of
from adapterbench.worker.passes.bench import Bench
from adapterbench.worker.servers.answers import ask_all
from adapterbench.worker.servers.passes import SHORTEST_TURN_S
from adapterbench.worker.servers.prompts import as_tokens, longest_request
from adapterbench.worker.timing.lockstep import Scheduler
from adapterbench.worker.timing.loop import Lineup, time_arms
from adapterbench.worker.timing.plan import StoppingRule
from adapterbench.worker.timing.turns import Request, Turns, smallest
from adapterbench.worker.workloads.text_generation import TextGeneration

_PLACES, _LIKELIEST = 24, 40


def measure_gguf_forms(bench: Bench, report: Report) -> None:
    """Whatever goes wrong here costs only these forms."""
    with ExitStack() as stack:
        servers: dict[str, LlamaServer] = {}
        with _skipping(GGUF_FORMS, report):
            program = find_program(bench.experiment.server.program)
            report(Progress("gguf"))
            for name, file in _converted(bench, program, report).items():
                with _skipping([name], report):
                    server = stack.enter_context(_serving(bench.workload, program, file))
                    _score(bench, name, server, file, report)
                    servers[name] = server
        try:
            if servers:
                _time(bench, servers, report)
        except (ServerError, TooBusy) as error:
            report(Note(f"The forms for llama.cpp have no times: {error}"))


def write(experiment: Experiment, report: Report) -> None:
    """A worker's job. The file is the one that was measured, and a fresh server checks it."""
    workload, options = TextGeneration(experiment, Meta()), experiment.options
    report(Progress("writing"))
    file = shutil.copyfile(
        options["scratch"] / f"{options['form']}.gguf", options["draft"] / GGUF_FILE
    )
    workload.prompter.tokenizer.save_pretrained(options["draft"])
    with _serving(workload, find_program(experiment.server.program), file) as server:
        for prompt in chain.from_iterable(workload.prompter.by_category().values()):
            if prompt.ids not in (server.tokenize(prompt.text, add) for add in (True, False)):
                raise InputError(
                    "llama.cpp would split text into other tokens than this tokenizer does. Write "
                    "the form merged, and convert that with llama.cpp's convert_hf_to_gguf.py."
                )
        if options["correct"]:
            questions = questions_of(workload, 0, report)
            asked = ask_all(server, {GGUF: None}, questions, workload.prompter.decode, report)
            require_measured_answers(asked.correct[GGUF], options["correct"])


@contextmanager
def _skipping(names: Iterable[str], report: Report) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            why = "it does not fit in memory"
        else:
            why = first_line(error) if isinstance(error, OSError | ServerError) else why_not(error)
        for name in names:
            report(Skipped(name, why))


def _converted(bench: Bench, program: str, report: Report) -> dict[str, Path]:
    workload: Any = bench.workload
    config, scratch, files = workload.model.config, bench.experiment.options["scratch"], {}
    if problem := gguf_files.why_not_converted(config):
        raise Unavailable(f"the base {problem}")
    if getattr(config, "sliding_window", None):
        raise Unavailable("the base has a sliding window, which is not converted")
    assert bench.subject.adapted
    model = merged_unquantized(bench.subject.adapted, workload)
    tokenizer = workload.prompter.tokenizer
    for name, kind in GGUF_FORMS.items():
        with _skipping([name], report):
            file = scratch / f"{name}.gguf"
            if kind == "q8_0":
                gguf_files.write_model(file, model, kind, tokenizer)
            else:
                gguf_files.write_model(whole := scratch / "f16.gguf", model, "f16", tokenizer)
                _quantize(program, whole, file, kind)
                whole.unlink()
            files[name] = file
    return files


def _quantize(server: str, source: Path, target: Path, kind: str) -> None:
    beside = shutil.which("llama-quantize", path=Path(server).resolve().parent)
    if not (program := beside or shutil.which("llama-quantize")):
        raise Unavailable("it needs llama-quantize, beside llama-server or on PATH")
    done = subprocess.run(
        [program, source, target, kind], capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        said = [line for line in done.stderr.splitlines() if "failed" in line]
        raise Unavailable(said[0] if said else f"llama-quantize ended with {done.returncode}")


@contextmanager
def _serving(workload: Any, program: str, file: Path) -> Iterator[LlamaServer]:
    experiment = workload.experiment
    options = placement(experiment, gpus_wanted(experiment, program), file.stat().st_size)[1]
    options |= {"parallel": 1, "ctx-size": longest_request(experiment, workload.prompter)}
    with llama_server(program, file, [], options, experiment.settings.request_timeout_s) as server:
        yield server


def _score(bench: Bench, name: str, server: LlamaServer, file: Path, report: Report) -> None:
    workload: Any = bench.workload
    questions = questions_of(workload, 0, lambda event: None)
    if questions and not (why_no_exact_match(questions) or bench.experiment.settings.untrained):
        report(ask_all(server, {name: None}, questions, workload.prompter.decode, report))
    divergence = _divergence(bench, server)
    ram = psutil.Process(server.pid).memory_info().rss / MIB
    report(Served(name, file.stat().st_size, None if server.on_gpu else round(ram, 1), divergence))


def _divergence(bench: Bench, server: LlamaServer) -> float | None:
    """A server gives only its likeliest tokens, so all the others count as one."""
    inputs, found = bench.workload.evaluation_inputs(bench.requests)[:_PLACES], []
    for ids in inputs:
        adapters = bench.workload.predict(bench.subject.model, ids).double().softmax(-1).cpu()
        for length in torch.linspace(len(ids), 1, _PLACES // len(inputs) + 1)[:-1].int().tolist():
            theirs = server.log_probabilities(None, ids[:length].tolist(), _LIKELIEST)
            ours = adapters[length - 1, list(theirs)].tolist()
            shares = list(map(math.exp, theirs.values()))
            pairs = zip([*ours, 1 - sum(ours)], [*shares, 1 - sum(shares)], strict=True)
            found.append(sum(p * math.log(p / max(q, 1e-7)) for p, q in pairs if p > 0))
    return max(fmean(found), 0) if found and math.isfinite(sum(found)) else None


def _time(bench: Bench, servers: Mapping[str, LlamaServer], report: Report) -> None:
    experiment, first = bench.experiment, next(iter(servers.values()))
    room = first.properties["default_generation_settings"]["n_ctx"]
    requests = as_tokens(experiment, bench.workload.prompter, room, lambda event: None)

    def start(names: Sequence[str], request: Request) -> dict[str, Turns]:
        return {name: servers[name].start(None, request.payload, 0) for name in names}

    scheduler = Scheduler("step" if first.takes_turns else "run", shortest_turn=SHORTEST_TURN_S)
    arms = [ArmSpec(name) for name in servers]
    lineup = Lineup(experiment, arms, start, scheduler, times_each_step=False, digest=lambda *_: {})
    lineup.run(smallest(requests))
    time_arms(lineup, requests, StoppingRule.of(experiment, len(arms)), report, GGUF)
