"""The forms for llama.cpp: the merged model in two precisions, and the LoRA on its base."""

import gc
import json
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from adapterbench.commands.ship.events import GGUF_FORMS, HERE, LLAMA_CPP
from adapterbench.commands.ship.host import Built, Host, Running
from adapterbench.engines.llama_cpp import beyond_llama_cpp, check_adapter, gguf_files
from adapterbench.engines.llama_cpp.gguf_vocabulary import TRIAL_TEXT, why_not_written
from adapterbench.engines.llama_cpp.placement import ServerDevice, gpus_wanted
from adapterbench.engines.llama_cpp.server import LLAMA_SERVER, LlamaServer
from adapterbench.engines.servers.prompts import longest_request
from adapterbench.engines.transformers.arms.adapter import Adapted
from adapterbench.engines.transformers.arms.lora_pairs import lora_pairs
from adapterbench.engines.transformers.arms.precisions import merged_unquantized, unquantized
from adapterbench.engines.transformers.arms.refusals import Unavailable
from adapterbench.engines.transformers.passes.highwater import read_at_rest
from adapterbench.engines.transformers.tasks.prompting import Encoded
from adapterbench.engines.transformers.tasks.text_generation import TextGeneration
from adapterbench.engines.verifying.probes import Probes
from adapterbench.errors import raise_all
from adapterbench.experiment.arms import ArmSpec
from adapterbench.schema.events import Report
from adapterbench.worker.devices import Meta

_MODEL = "model.gguf"
_LORA = "adapter.gguf"
_CONVERT_IT_YOURSELF = "Write the form merged, and convert that with convert_hf_to_gguf.py"


class InLlamaCpp(Host):
    engine = LLAMA_CPP
    program_name = LLAMA_SERVER.name
    device: ServerDevice

    def __init__(self, workload: TextGeneration, report: Report) -> None:
        super().__init__(workload, report)
        self._program = LLAMA_SERVER.find(workload.experiment.server.program)
        self._gpus = gpus_wanted(workload.experiment, self._program)
        self._merged: Any = None
        config: Any = workload.model.config
        if problem := gguf_files.why_not_converted(config):
            raise Unavailable(f"the base {problem}")
        if getattr(config, "sliding_window", None):
            raise Unavailable("the base has a sliding window, which is not converted")
        if problem := why_not_written(workload.prompter.tokenizer):
            raise Unavailable(f"{problem}. {_CONVERT_IT_YOURSELF}")

    def build(self, form: ArmSpec, adapter: Adapted, probes: Probes) -> Built:
        workload, folder = self.workload, self.folder_of(form.name)
        if form.name in GGUF_FORMS:
            if self._merged is None:
                self._merged = merged_unquantized(adapter, workload)
            model = self._merged
        else:
            assert form.adapter
            raise_all(check_adapter(form.adapter))
            skeleton = TextGeneration(workload.experiment, Meta())
            pairs, _ = lora_pairs(skeleton, form, beyond_llama_cpp, lambda event: None)
            shutil.copyfile(gguf_files.lora_file(pairs, skeleton.model.config), folder / _LORA)
            model = unquantized(workload).model
        kind = GGUF_FORMS.get(form.name, "q8_0")
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            file = Path(scratch, _MODEL)
            first = kind if kind == "q8_0" else "f16"
            gguf_files.write_model(file, model, first, probes.tokenizer, sorted(probes.ends))
            if kind == first:
                file.rename(folder / _MODEL)
            else:
                self._quantize(file, folder / _MODEL, kind)
        probes.tokenizer.save_pretrained(folder)
        return self.as_built(form.name)

    def as_built(self, form: str) -> Built:
        """Describes a form whose files are in its folder already."""
        files = list(self.folder_of(form).glob("*.gguf"))
        command = ["--model", f"{HERE}/{_MODEL}", "--jinja"]
        if form not in GGUF_FORMS:
            command += ["--lora", f"{HERE}/{_LORA}"]
        if options := self.workload.experiment.settings.chat_template_kwargs:
            command += ["--chat-template-kwargs", json.dumps(options)]
        size = sum(file.stat().st_size for file in files)
        return Built(command, size, precision=GGUF_FORMS.get(form, "q8_0"))

    def make_room(self, built: Mapping[str, Built]) -> bool:
        self._merged = None
        gc.collect()
        read_at_rest(self.workload.device)
        size = sum(each.size_bytes for each in built.values())
        cards = self.workload.device.uuids()
        self.device = ServerDevice(self.workload.experiment, self._program, self._gpus, size, cards)
        self.on_gpu = bool(self.device.gpus)
        return True

    @contextmanager
    def serve(self, form: str, built: Built) -> Iterator[Running]:
        folder = self.folder_of(form)
        loras = [] if form in GGUF_FORMS else [folder / _LORA]
        context = longest_request(self.workload.experiment, self.workload.prompter)
        options = {"parallel": 1, "ctx-size": context}
        with self.device.serve(folder / _MODEL, loras, options) as server:
            yield Running(server, adapter=0 if loras else None, pid=server.pid)

    def require_same_tokens(self, running: Running, probes: Probes) -> None:
        server, prompter = running.server, self.workload.prompter
        assert isinstance(server, LlamaServer)
        in_a_chat = [{"role": "user", "content": TRIAL_TEXT}]
        trial = prompter.encode_prompt(in_a_chat if probes.items[0].messages else TRIAL_TEXT)
        timed = chain.from_iterable(prompter.by_category().values())
        # A prompt of a given length is cut out of tokens, and its text would give others.
        own = () if self.workload.experiment.settings.prompt_tokens else timed
        probed = (Encoded(probe.text, probe.ids) for probe in probes.items)
        for prompt in (trial, *probed, *own):
            if prompt.ids not in (server.tokenize(prompt.text, add) for add in (True, False)):
                raise Unavailable(
                    "llama.cpp would split text into other tokens than this tokenizer does. "
                    + _CONVERT_IT_YOURSELF
                )

    def free_on_the_card(self) -> int:
        return self.device.free_bytes() if self.on_gpu else 0

    def _quantize(self, source: Path, target: Path, kind: str) -> None:
        beside = shutil.which("llama-quantize", path=Path(self._program).resolve().parent)
        program = beside or shutil.which("llama-quantize")
        if not program:
            raise Unavailable("it needs llama-quantize, beside llama-server or on PATH")
        done = subprocess.run(
            [program, source, target, kind], capture_output=True, text=True, errors="replace"
        )
        if done.returncode:
            errors = [line for line in done.stderr.splitlines() if "failed" in line]
            ending = f"llama-quantize ended with {done.returncode}"
            raise Unavailable(errors[0] if errors else ending)
