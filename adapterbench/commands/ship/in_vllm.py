"""The forms for vLLM: the merged model, and each plain LoRA on its base."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from adapterbench.commands.ship.events import ADAPTER_NAME, HERE
from adapterbench.commands.ship.host import Built, Host, Running
from adapterbench.commands.ship.saving import narrower_dtype, published_dtype, save_form
from adapterbench.engines.servers.prompts import longest_request
from adapterbench.engines.transformers.arms.adapter import Adapted
from adapterbench.engines.transformers.arms.precisions import in_dtype
from adapterbench.engines.transformers.arms.transforms import TRANSFORMS
from adapterbench.engines.transformers.tasks.text_generation import TextGeneration
from adapterbench.engines.transformers.tensors import count_parameters
from adapterbench.engines.verifying.probes import Probes
from adapterbench.engines.vllm import flags
from adapterbench.engines.vllm.adapters import require_loadable
from adapterbench.engines.vllm.deployment import weight_bytes
from adapterbench.engines.vllm.flags import Flags
from adapterbench.engines.vllm.server import BASE_NAME, VLLM, Vllm
from adapterbench.experiment.arms import ArmSpec
from adapterbench.experiment.weight_files import weight_files
from adapterbench.schema.events import Note, Report


class InVllm(Host):
    engine = "vLLM"
    program_name = VLLM.name

    def __init__(self, workload: TextGeneration, report: Report) -> None:
        super().__init__(workload, report)
        self._vllm = Vllm(workload.experiment, report)
        self.on_gpu = self._vllm.on_gpu
        self._sharing: Flags = {}
        self._served: dict[str, tuple[str, Flags]] = {}
        """For each form, the model that its server loads, and the flags."""

    def build(self, form: ArmSpec, adapter: Adapted, probes: Probes) -> Built:
        workload, folder = self.workload, self.folder_of(form.name)
        experiment = workload.experiment
        assert form.adapter
        if not form.transform:
            require_loadable(workload, form.adapter)
        transform = TRANSFORMS[form.transform] if form.transform else None
        model: Any = transform(adapter, workload, *form.arguments) if transform else adapter.model
        is_merged = not hasattr(model, "peft_config")
        if is_merged and (dtype := narrower_dtype(workload, model)):
            model = in_dtype(model, dtype)
        save_form(model, form, workload, probes, folder)
        given = flags.for_the_base(
            experiment, None if is_merged else workload.revision, self.on_gpu
        )
        size = sum(file.stat().st_size for file in weight_files(folder))
        given["--served-model-name"] = [ADAPTER_NAME if is_merged else BASE_NAME]
        if not is_merged:
            given |= self._for_a_lora(model, adapter)
            size += weight_bytes(count_parameters(workload.model.parameters()), self._dtype(given))
        if options := experiment.settings.chat_template_kwargs:
            given["--default-chat-template-kwargs"] = [json.dumps(options)]
        # The server starts in the form's folder, from where the user's relative paths lead nowhere.
        for name, values in self._vllm.own_flags.items():
            given[name] = [os.path.abspath(v) if _is_a_path(v) else v for v in values]
        served = HERE if is_merged else experiment.model
        self._served[form.name] = (served, given)
        return Built(
            command=self._command(served, given),
            size_bytes=size,
            precision=self._dtype(given),
            needs=None if is_merged else experiment.model,
        )

    def make_room(self, built: Mapping[str, Built]) -> bool:
        # The card's free memory is read anew, now that torch has let go of the base.
        self._vllm = Vllm(self.workload.experiment, self.report)
        largest = max(each.size_bytes for each in built.values())
        fit_together = len(built) <= self._vllm.room_for(largest)
        self._sharing = self._vllm.sharing_with(len(built) if fit_together else 1)
        return fit_together

    @contextmanager
    def serve(self, form: str, built: Built) -> Iterator[Running]:
        workload = self.workload
        model, given = self._served[form]
        context = min(longest_request(workload.experiment, workload.prompter), workload.context)
        used = {"--max-model-len": [str(int(context))], **self._sharing, **given}
        used.pop("--served-model-name", None)
        used = {name: [v.replace(HERE, ".") for v in values] for name, values in used.items()}
        with self._vllm.serve(model.replace(HERE, "."), used, self.folder_of(form)) as server:
            if flags.TARGETS not in server.flags:
                given = {name: values for name, values in given.items() if name != flags.TARGETS}
            adapter = ADAPTER_NAME if built.needs else None
            yield Running(server, adapter, server.pid, command=self._command(model, given))

    def _command(self, model: str, given: Flags) -> list[str]:
        """Returns the words that serve a form. A key belongs in no README or result."""
        secret = [name for name, values in given.items() if flags.secrets_in({name: values})]
        for name in secret:
            self.report(Note(f"The serving command leaves out {name}, which may hold a key."))
        shown = {name: values for name, values in given.items() if name not in secret}
        return ["serve", model, *flags.as_words(shown)]

    def _for_a_lora(self, model: Any, adapter: Adapted) -> Flags:
        config = model.active_peft_config.to_dict()
        info = adapter.info.model_copy(update={"peft_config": config})
        return flags.for_adapters([info], at_once=1, on_gpu=self.on_gpu) | {
            "--lora-modules": [f"{ADAPTER_NAME}={HERE}"],
            # vLLM reads neither from an adapter's folder by itself.
            "--tokenizer": [HERE],
            "--generation-config": [HERE],
        }

    def _dtype(self, given: Flags) -> str:
        """Returns the dtype that vLLM runs in. By itself it takes a model's, or half precision."""
        published = published_dtype(self.workload)
        auto = str(published).removeprefix("torch.") if published else "half precision"
        return (given | self._vllm.own_flags).get("--dtype", [auto])[0]


def _is_a_path(value: str) -> bool:
    """Tells a path from a word such as "auto", which a file might happen to be named."""
    return any(mark in value for mark in "./") and os.path.exists(value)
