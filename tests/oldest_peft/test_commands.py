"""Each command on the oldest PEFT that the package allows. `make test-oldest` runs these."""

from importlib.metadata import version

import peft
import pytest
from checkpoints import save_adapter
from support import ROOT, run_here

from benchmarks.small_model import DORA, LORA, PREFIX

BRIEFLY = ["--set=num_inference_runs=1", "--set=max_new_tokens=2", "--set=prompt_tokens=8"]
PROMPT = {"peft_type": "PROMPT_TUNING", "num_virtual_tokens": 4}


def test_this_is_the_oldest():
    assert f'"peft>={peft.__version__},' in (ROOT / "pyproject.toml").read_text()


def test_a_run_and_its_check(experiment, cli):
    folder = experiment(LORA | {"init_lora_weights": False})
    quality = run_here(folder).generation_info.quality
    assert (quality["adapter"].unchanged, quality["merged"].against_adapter.unchanged) == (
        False,
        True,
    )
    assert cli("check", folder).code == 0


def test_trained_adapters_load_and_compare(tiny_model, cli):
    task = {"task_type": "CAUSAL_LM"}
    configs = {
        "lora": peft.LoraConfig(**task),
        "prompt": peft.PromptTuningConfig(num_virtual_tokens=4, **task),
        "vblora": peft.VBLoRAConfig(vector_length=32, **task),
    }
    folders = [save_adapter(name, tiny_model, config, steps=1) for name, config in configs.items()]
    run = cli("compare", *folders, *BRIEFLY, "--json")
    assert (run.code, [c["error"] for c in run.json()["candidates"]]) == (0, [None] * 3)


def test_explain_skips_the_remedy_that_it_lacks(experiment):
    remedies = run_here(experiment(DORA), "explain").explanation.remedies
    assert ("0.19 or later" in remedies["dora_cached"].skipped, remedies["merged"].skipped) == (
        True,
        None,
    )


@pytest.mark.parametrize(("adapter", "merges"), [(LORA, True), (PROMPT, False)])
def test_serving(experiment, adapter, merges):
    served = run_here(experiment(adapter, adapter_counts=[1, 2]), "serving").serving
    operations = served.loaded[1].operations
    assert (bool(operations["load"].time), bool(operations["merge"].time)) == (True, merges)


@pytest.mark.skipif(version("transformers").startswith("5.17."), reason="this one reads a prefix")
def test_a_prefix_that_this_transformers_ignores_is_named(experiment):
    assert "the model never reads them" in "".join(run_here(experiment(PREFIX)).run_info.warnings)
