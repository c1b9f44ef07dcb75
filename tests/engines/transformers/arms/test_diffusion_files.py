"""Diffusion LoRAs as they are shared. The reference is diffusers' own pipeline with the file."""

import diffusers
import peft
import pytest
import torch
import transformers as hf
from checkpoints import nudged
from diffusers.utils import convert_state_dict_to_diffusers
from safetensors.torch import save_file
from support import ignore, result_here
from tiny_models import SHAPE

from adapterbench import InputError
from adapterbench.engines.transformers.passes.bench import set_up
from adapterbench.experiment.loading import load_one
from adapterbench.settings.layers import Layer

TARGETS = {"unet": ["to_q", "to_out.0"], "text_encoder": ["q_proj", "out_proj"]}


@pytest.fixture(scope="module")
def base(tmp_path_factory, tiny_model):
    torch.manual_seed(0)
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(32, 32),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=32,
    )
    text = hf.CLIPTextConfig(**SHAPE, vocab_size=257, bos_token_id=0, eos_token_id=0)
    diffusers.StableDiffusionPipeline(
        diffusers.AutoencoderKL(block_out_channels=(32,)),
        hf.CLIPTextModel(text),
        hf.AutoTokenizer.from_pretrained(tiny_model, model_max_length=77, pad_token="<end>"),
        unet,
        diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        *(None, None),
        requires_safety_checker=False,
    ).save_pretrained(folder := tmp_path_factory.mktemp("pipeline"))
    return folder


def trained_layers(base, parts):
    pipeline, layers = diffusers.DiffusionPipeline.from_pretrained(base), {}
    for rank, name in enumerate(parts, 2):
        part = getattr(pipeline, name).requires_grad_(False)
        part.add_adapter(peft.LoraConfig(r=rank, target_modules=TARGETS[name]))
        layers[name] = peft.get_peft_model_state_dict(nudged(part))
    return layers


def as_diffusers(folder, layers):
    named = {f"{n}_lora_layers": convert_state_dict_to_diffusers(s) for n, s in layers.items()}
    diffusers.StableDiffusionPipeline.save_lora_weights(folder, **named)
    return folder / "pytorch_lora_weights.safetensors"


def as_kohya(folder, layers):
    tensors = {}
    for part, state in layers.items():
        for key, tensor in state.items():
            module, _, side = key.removesuffix(".weight").rpartition(".lora_")
            start = "lora_unet_" if part == "unet" else "lora_te_text_model_"
            name = start + module.removeprefix("text_model.").replace(".", "_")
            tensors[f"{name}.lora_{'down' if side == 'A' else 'up'}.weight"] = tensor
            tensors[f"{name}.alpha"] = torch.tensor(1.0)
    folder.mkdir()
    save_file(tensors, folder / "style.safetensors")
    return folder / "style.safetensors"


def load(path, base, **settings):
    quick = {"num_inference_steps": 2, "num_inference_runs": 1, "device": "cpu"}
    return load_one(path, [Layer("--set", {"model_id": str(base), **quick, **settings})])


@pytest.mark.slow
@pytest.mark.parametrize("parts", [["unet"], ["unet", "text_encoder"]])
@pytest.mark.parametrize("save", [as_diffusers, as_kohya])
def test_a_single_file_gives_the_latents_of_diffusers(suite, base, save, parts):
    file = save(suite / "lora", trained_layers(base, parts))
    experiment = load(file if save is as_kohya else file.parent, base)
    with set_up(experiment, ignore) as bench:
        request = bench.workload.evaluation_inputs(bench.requests)[0]
        ours = {arm.name: bench.workload.predict(arm.model, request) for arm in bench.arms}
    pipeline = diffusers.DiffusionPipeline.from_pretrained(base)
    pipeline.load_lora_weights(file.parent, weight_name=file.name)
    noise = torch.Generator().manual_seed(experiment.settings.seed)
    theirs = pipeline(request.payload, generator=noise, output_type="latent", **request.load.params)
    for arm, latents in ours.items():
        assert torch.allclose(latents, theirs[0].flatten(1), atol=1e-3) == (arm != "base")


def test_a_config_beside_the_file_gives_the_scale(suite, base):
    file = as_diffusers(suite / "lora", trained_layers(base, ["unet"]))
    peft.LoraConfig(r=2, lora_alpha=6, target_modules=TARGETS["unet"]).save_pretrained(file.parent)
    result = result_here(load(file.parent, base))
    assert (result.meta_info.adapter_weights, result.run_info.peft_config["lora_alpha"]) == (
        "trained",
        6,
    )
    assert result.generation_info.quality["adapter"].relative_difference > 0


def test_files_that_cannot_be_measured_are_named(suite, base, tiny_model):
    file = as_kohya(suite / "lora", trained_layers(base, ["unet"]))
    with pytest.raises(InputError, match=r"style\.safetensors: names no base.*--set model_id"):
        load_one(file)
    with pytest.raises(InputError, match="is a diffusion LoRA"):
        result_here(load(file, tiny_model, task="text-generation"))
    other = {
        "unet.nowhere.lora_A.weight": torch.ones(2, 4),
        "unet.nowhere.lora_B.weight": torch.ones(4, 2),
    }
    save_file(other, file.with_name("other.safetensors"))
    with pytest.raises(InputError, match="holds several LoRAs"):
        load(file.parent, base)
    with pytest.raises(InputError, match=r"other\.safetensors: diffusers .*Set model_id"):
        result_here(load(file.with_name("other.safetensors"), base))
