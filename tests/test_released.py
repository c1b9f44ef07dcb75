"""What was released keeps working: the calls of the manual, and the stored files, of version 1."""

import json
import tarfile

import pytest
from support import ROOT, holds, screen_of

import adapterbench
import utils
from adapterbench.errors import InputError
from adapterbench.experiment.loading import load_one
from adapterbench.experiment.suite import find_experiments
from adapterbench.jsonfile import read_object
from adapterbench.schema.generation import ArmResult
from adapterbench.settings.layers import merge

RESULT = {
    "path",
    "cached",
    "schema_version",
    "headline",
    "run_info",
    "generation_info",
    "meta_info",
}
ARM_CHANGE = {
    *("old_pct", "old_ci_pct", "new_pct", "new_ci_pct", "change_points", "change_ci_points"),
    *("verdict", "regression", "figures"),
}
SHARED = ["--json", "-v"]
TRUSTING = [*SHARED, "--trust-remote-code"]


@pytest.mark.parametrize(
    ("release", "results", "experiments", "method"),
    [("4c51cad", 63, 58, "0"), ("593a0dc", 64, 59, "1"), ("b73c325", 67, 62, "2")],
)
def test_every_released_result_and_experiment_opens_whole(
    suite, cli, release, results, experiments, method
):
    with tarfile.open(ROOT / f"tests/fixtures/v1/suite-{release}.tar.xz") as archive:
        archive.extractall(suite, filter="data")
    files, folders = sorted(suite.glob("results/*.json")), find_experiments(["experiments"])
    assert (len(files), len(folders)) == (results, experiments)
    for file in files:
        result = adapterbench.load(file)
        assert holds(result.to_dict(), json.loads(file.read_text())), file
        assert "Base:" in screen_of(result)
        assert result.meta_info.package_info["adapterbench-method"] == method
        for arm, figure in result.headline.items():
            if figure.overhead_ci_pct is None:
                assert result.generation_info.arms.get(arm, ArmResult()).estimate is None, file
                continue
            # The first two releases widened one side for stalls.
            low, high = figure.overhead_ci_pct
            half = min(figure.overhead_pct - low, high - figure.overhead_pct)
            assert result.generation_info.arms.get(
                arm, ArmResult()
            ).estimate.half_width() == pytest.approx(half, abs=0.1)
    for folder in folders:
        experiment = load_one(folder)
        assert holds(experiment.adapter.config, read_object(folder / "adapter_config.json"))
        if (params := folder / "benchmark_params.json").exists():
            assert holds(experiment.settings.to_dict(), merge({}, read_object(params))), folder
    assert cli("report", "-o", "r.md", "--json").json()["results"] == results
    changes = cli("diff", "results", "results", "--json").json()["experiments"]
    assert [change["status"] for change in changes] == ["unchanged"] * experiments


def test_the_released_commands_and_their_keys(experiment, repository, cli, suite, tiny_model):
    folder = experiment(num_inference_runs=3)
    repository()

    def printed(*arguments, codes=(0,)):
        run = cli(*arguments)
        assert run.code in codes, run.err
        return run.json()

    [first] = printed(folder, "--force", *TRUSTING)["results"]
    assert first.keys() >= RESULT
    swept = printed("--changed", "HEAD", "--set", "seed=1", "--sweep", "adapter.r=2,4", *SHARED)
    assert swept == {"results": [], "refused": {}}
    second = printed(folder, "--set", "seed=1", "--sweep", "adapter.r=2", *SHARED)["results"][0]

    found = printed("diff", first["path"], second["path"], "--threshold", "900", *SHARED)
    assert found.keys() >= {"old", "new", "threshold", "regressions", "comparisons", "skipped"}
    [change] = found["experiments"]
    assert change.keys() >= {
        "name",
        "status",
        "regression",
        "error",
        "old_file",
        "new_file",
        "unlike",
    }
    assert change["differs"][0].keys() == {"kind", "key", "old", "new"}
    assert change["arms"]["adapter"].keys() >= ARM_CHANGE
    assert cli("diff", "results", "results", "--markdown").out.startswith("###")
    for flag in ("--output", "-o"):
        assert printed("report", flag, "r.csv", *SHARED) == {
            "path": "r.csv",
            "results": 1,
            "skipped": [],
        }

    made = printed("new", "lora/b", "r=2", f"model_id={tiny_model}", *TRUSTING)
    assert made.keys() == {"folder", "files", "warnings"}
    checked = printed("check", "--changed", "main", *TRUSTING)
    assert checked.keys() == {"errors", "warnings", "checked", "not_built"}

    [explained] = printed("explain", folder, "--set", "seed=1", *TRUSTING)["results"]
    assert explained["explanation"]["remedies"].keys() == {"merged", "base_dtype", "compiled"}
    assert "--compile" in cli("explain", "--help").out
    [served] = printed("--adapters", "1,2", "serving", folder, *TRUSTING)["results"]
    assert [row["adapters"] for row in served["serving"]["loaded"]] == [1, 2]
    calibrated = printed("calibrate", folder, "--set", "seed=1", *TRUSTING, codes=(0, 1))
    assert calibrated.keys() >= {
        *("passed", "error", "smallest_detectable_pct", "advice", "generations", "model_id"),
        "hardware",
    }
    assert calibrated["checks"][0].keys() >= {"name", "planted_pct", "passed", "overhead_pct"}
    assert printed("nowhere", *SHARED, codes=(2,)).keys() == {"error"}
    assert printed("calibrate", folder, "--set", "device=cuda:99", "--json", codes=(2,)).keys() == {
        "error"
    }


@pytest.mark.replayed
def test_the_released_names(experiment):
    """tests/test_api.py tries each of them."""
    assert {"run", "load", "InputError"} <= set(adapterbench.__all__)
    assert issubclass(InputError, ValueError)
    assert set(utils.__all__) >= {
        *("BenchmarkStatus", "BenchmarkConfig", "BenchmarkResult", "validate_experiment_path"),
        *("get_peft_branch", "get_model_size_mb", "get_memory_usage", "init_accelerator"),
        "log_results",
    }
    result = adapterbench.run(path=experiment(), max_new_tokens=2)
    again = adapterbench.load(path=result.save(path=None))
    assert again.generation_info.arms["adapter"].overhead_ci_pct
    assert again.generation_info["overall"]["inference_overhead_pct"] is not None
