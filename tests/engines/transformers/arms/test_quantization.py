import pytest
import torch
from bitsandbytes.functional import _convert_weight_packed_for_cpu
from support import IDS, ignore, run_here
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from adapterbench.engines.transformers.passes.bench import set_up
from adapterbench.errors import InputError
from adapterbench.experiment.loading import load_one

# The tiny model: 2 blocks of 7 linear layers, and a float32 rest.
LINEAR, ROWS, LAYERS = 2 * 36_864, 2 * 512, 14
REST = 4 * (257 * 64 + 5 * 64 + 2 * 8)
BLOCKS = LINEAR // 64


@pytest.mark.parametrize(
    ("settings", "dtype", "size"),
    [
        ({"use_8bit": True}, "int8", LINEAR + 4 * ROWS),
        ({"use_4bit": True}, "nf4", LINEAR // 2 + 4 * BLOCKS + LAYERS * 16 * 4),
        ({"use_4bit": True, "bnb_4bit_quant_type": "fp4"}, "fp4", LINEAR // 2 + 4 * BLOCKS + 896),
        # A byte for each block, and for each layer a scale, an offset and two tables.
        (
            {"use_4bit": True, "bnb_4bit_use_double_quant": True},
            "nf4",
            LINEAR // 2 + BLOCKS + LAYERS * 4 * (1 + 1 + 16 + 256),
        ),
    ],
)
def test_a_quantized_base_has_the_same_parameters_in_fewer_bytes(experiment, settings, dtype, size):
    result = run_here(experiment(arms=["adapter", "merged", "unquantized"], **settings))
    meta, arms = result.meta_info, result.generation_info.arms
    assert dtype in meta.base_dtypes
    assert meta.parameters.base_params == LINEAR + 257 * 64 + 5 * 64
    assert meta.model_size.base_model_bytes == arms["base"].size_bytes == size + REST
    assert arms["adapter"].size_bytes == size + REST + meta.model_size.adapter_bytes
    assert arms["unquantized"].size_bytes == 4 * LINEAR + REST
    assert list(result.headline) == ["adapter", "merged", "unquantized"]
    assert result.generation_info.quality["unquantized"].kl_divergence > 0


def test_a_merge_that_breaks_the_quantized_layer_is_skipped(experiment):
    result = run_here(experiment({"peft_type": "PVERA"}, use_4bit=True))
    assert "cannot merge" in result.generation_info.arms["merged"].skipped
    assert "no quantized layer" not in "".join(result.run_info.warnings)


def test_a_method_that_knows_nothing_of_quantization_is_named(experiment):
    result = run_here(experiment({"peft_type": "HRA"}, use_8bit=True))
    assert "no quantized layer for HRA" in result.run_info.warnings[0]


def test_the_compute_dtype(experiment):
    folder = experiment(use_4bit=True, bnb_4bit_compute_dtype="bf16")
    with set_up(load_one(folder), ignore) as bench:
        assert bench.arms[0].model.model.layers[0].mlp.up_proj.compute_dtype == torch.bfloat16


def test_quantization_alone_needs_no_adapter(experiment):
    folder = experiment(use_4bit=True, arms=["unquantized"])
    (folder / "adapter_config.json").unlink()
    result = run_here(folder)
    assert list(result.headline) == ["unquantized"]
    assert result.meta_info.parameters.trainable_params is None
    (experiment() / "adapter_config.json").unlink()
    with pytest.raises(InputError, match=r"no adapter_config\.json\. Add one, set adapter_id"):
        load_one(folder)


def test_random_weights_can_be_quantized(experiment):
    assert "nf4" in run_here(experiment(use_4bit=True, random_weights=True)).meta_info.base_dtypes


def test_a_checkpoint_that_is_quantized_already(experiment, tiny_model, tmp_path):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = AutoModelForCausalLM.from_pretrained(tiny_model, quantization_config=config)
    model.save_pretrained(tmp_path / "4bit")
    for file in tiny_model.glob("tokenizer*"):
        (tmp_path / "4bit" / file.name).write_bytes(file.read_bytes())
    assert "nf4" in run_here(experiment(model=tmp_path / "4bit")).meta_info.base_dtypes
    with pytest.raises(InputError, match="is quantized already"):
        run_here(experiment(model=tmp_path / "4bit", use_4bit=True, arms=["unquantized"]))


def test_an_arm_that_repacks_its_weights_leaves_the_others_alone(experiment):
    """bitsandbytes does this on first use, on CPUs with AVX-512 BF16."""
    with set_up(load_one(experiment(use_4bit=True, arms=["control"])), ignore) as bench:
        base, control = (arm.model for arm in bench.arms)
        weight = base.model.layers[0].mlp.up_proj.weight
        weight.data, _ = _convert_weight_packed_for_cpu(weight.data, weight.quant_state)
        other = control.model.layers[0].mlp.up_proj.weight.quant_state
        assert not getattr(other, "packing_format_for_cpu", False)
        assert control(torch.tensor([IDS])).logits.isfinite().all()
