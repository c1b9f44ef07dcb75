import pytest
import torch

import adapterbench
import utils
from utils import BenchmarkConfig, BenchmarkStatus


def test_run_saves_and_returns_a_result(experiment, repository, suite):
    folder = experiment()
    repository()
    result = adapterbench.run(folder, arms=("adapter", "control"), max_new_tokens=2)
    assert isinstance(result, utils.BenchmarkResult)
    assert result.run_info.status is BenchmarkStatus.SUCCESS
    assert result.generation_info["overall"]["generated_tokens"] == 2
    path = suite / "temporary_results" / "lora--tiny.json"
    assert adapterbench.load(path).to_dict() == result.to_dict()
    assert result.save() == path
    assert result.save("copy.json").read_text() == path.read_text()
    lines = []
    utils.log_results("mine", result, print_fn=lines.append)
    assert lines[0].startswith("mine on ")
    assert any(line.startswith("The control ") for line in lines)


def test_run_raises_for_bad_input(experiment):
    with pytest.raises(adapterbench.InputError, match=r'overrides: sed: unknown key.*"seed"'):
        adapterbench.run(experiment(), sed=1)


def test_config_round_trip_and_merge():
    config = BenchmarkConfig.from_dict({"seed": 3})
    config.merge_from_dict({"category_generation_params": {"short": {"max_new_tokens": 5}}})
    with pytest.raises(ValueError, match="dtype"):
        config.merge_from_dict({"seed": 4, "dtype": "none"})
    config.save("saved.json")
    assert BenchmarkConfig.from_json("saved.json") == config
    assert config.seed == 3
    assert config.to_dict()["category_generation_params"] == {"short": {"max_new_tokens": 5}}


def test_helpers(experiment, repository):
    name, config = utils.validate_experiment_path(str(experiment(seed=9)))
    assert (name, config.seed) == ("lora--tiny", 9)
    assert utils.get_peft_branch() is None
    repository()
    assert utils.get_peft_branch() == "main"
    tied = torch.nn.Sequential(*(torch.nn.Linear(512, 512, bias=False) for _ in range(2)))
    tied[1].weight = tied[0].weight
    assert utils.get_model_size_mb(tied) == 1
    ram, *accelerator = utils.get_memory_usage()
    assert ram > 50
    assert list(utils.init_accelerator()) == accelerator
    assert [status.value for status in BenchmarkStatus] == [
        "success",
        "failed",
        "cancelled",
        "running",
    ]
