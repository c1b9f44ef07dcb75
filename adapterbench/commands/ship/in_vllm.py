"""The forms for vLLM: the merged model, and each plain LoRA on its base."""

import json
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
from adapterbench.schema.events import Report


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
        given |= self._vllm.own_flags
        served = HERE if is_merged else experiment.model
        self._served[form.name] = (served, given)
        # A key is the user's to add again, and belongs in no README or result.
        shown = {name: v for name, v in given.items() if not flags.secrets_in({name: v})}
        return Built(
            command=["serve", served, *flags.as_words(shown)],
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
            yield Running(server, ADAPTER_NAME if built.needs else None, server.pid)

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
