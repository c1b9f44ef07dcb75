"""Parameter counts, bytes and dtypes, read from the tensors."""

from adapterbench.schema.result import ModelInfo, ModelSize, Parameters
from adapterbench.worker.arms.adapter import Adapted
from adapterbench.worker.devices import MIB
from adapterbench.worker.tensors import (
    count_parameters,
    dtypes,
    size_in_bytes,
    tensors_of,
    text_config,
)
from adapterbench.worker.workloads.interface import Workload


def describe_models(workload: Workload, adapted: Adapted | None = None) -> ModelInfo:
    base_params = count_parameters(workload.model.parameters())
    base_bytes = size_in_bytes(tensors_of(workload.model))
    info = ModelInfo(
        model_id=workload.name,
        model_revision=workload.revision,
        base_weights="random" if workload.experiment.settings.untrained else "pretrained",
        attn_implementation=getattr(text_config(workload.model), "_attn_implementation", None),
        parameters=Parameters(base_params=base_params),
        model_size=ModelSize(
            base_model_bytes=base_bytes, base_model_size_mb=round(base_bytes / MIB, 4)
        ),
        base_dtypes=dtypes(workload.model.parameters()),
    )
    if adapted:
        total = base_params + count_parameters(adapted.parameters)
        info.parameters.trainable_params = adapted.trainable_params
        info.parameters.total_params = total
        info.parameters.param_ratio = float(f"{adapted.trainable_params / total:.6g}")
        adapter_bytes = size_in_bytes([*adapted.parameters, *adapted.buffers])
        info.model_size.adapter_bytes = adapter_bytes
        info.model_size.adapter_size_mb = round(adapter_bytes / MIB, 4)
        info.adapter_weights = "trained" if adapted.trained else "fresh"
        info.adapter_revision = adapted.revision
        info.adapter_dtypes = dtypes(adapted.parameters)
        info.adapted_modules = adapted.modules
        info.peft_config = adapted.config
    return info
