import io
import json
import os
import shutil
import subprocess
import sys

import pytest
from rich.console import Console
from support import DEFAULT_MODEL, ROOT, git, run_here, screen_of

from adapterbench import load
from adapterbench.experiment.loading import load_one
from adapterbench.schema.events import Failure, Progress
from adapterbench.views.document import Grid
from adapterbench.views.progress import ProgressView
from adapterbench.views.terminal import print_blocks
from adapterbench.views.text import console
from benchmarks.small_model import LORA

UNUSED_BY_A_RUN = {
    "altair",
    "bitsandbytes",
    "codecarbon",
    "datasets",
    "diffusers",
    "distributed",
    "zeus",
}


@pytest.mark.slow
@pytest.mark.real_workers
def test_the_real_default_model(cli, repository, suite):
    folder = shutil.copytree(
        ROOT / "experiments/lora/llama-r8", suite / "experiments/lora/llama-r8"
    )
    (folder / "prompts.json").write_text('{"short": ["The capital of France is"]}')
    params = {"prompts_file": "prompts.json", "max_new_tokens": 3, "num_inference_runs": 2}
    (folder / "benchmark_params.json").write_text(json.dumps(params | {"device": "cpu"}))
    commit = repository()
    run = cli("experiments/lora/llama-r8")
    assert run.code == 0, run.err
    for words in ("Its weights take 1.76 MiB. Peak RAM is", "results/lora--llama-r8.json"):
        assert words in run.said
    assert max(map(len, run.out.splitlines())) <= 80
    assert "s left" in run.err.partition(": timing")[0]
    assert all(line.startswith("lora--llama-r8: ") for line in run.err.splitlines())
    assert "\x1b" not in run.out + run.err
    result = load(suite / "results" / "lora--llama-r8.json")
    assert result.run_info.git.commit == commit
    for words in ("134,515,008 parameters", "460,800 parameters"):
        assert (words in run.out, words in screen_of(result)) == (False, True)
    assert len(result.meta_info.model_revision) == 40
    assert result.meta_info.package_info["peft-version"]
    assert result.run_info.hardware.cpu_model
    memory = result.generation_info.memory
    base_alone = next(log.ram_mb for log in memory.memory_logs if log.stage == "base_model_loaded")
    assert memory.process_peak_ram_memory_mb < 1.2 * base_alone


@pytest.mark.slow
def test_the_default_prompts_differ_in_length():
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    prompts = load_one(ROOT / "experiments/lora/llama-r8").prompts
    for category, tokens in {"short": 16, "medium": 128, "long": 512}.items():
        for text in prompts[category]:
            assert len(tokenizer(text).input_ids) == pytest.approx(tokens, rel=0.1)


def test_json_for_several_experiments_of_which_one_is_bad(experiment, cli):
    experiment(LORA | {"target_modules": ["typo"]}, name="lora/a")
    experiment(name="lora/b", use_8bit=True)
    run = cli("--json", "experiments", "--set", "seed=5")
    bad, good = run.json()["results"]
    assert (run.code, bad["run_info"]["status"], good["run_info"]["status"]) == (
        2,
        "failed",
        "success",
    )
    assert good["run_info"]["benchmark_config"]["seed"] == 5
    assert {"path": good["path"], "cached": False, **load(good["path"]).to_dict()} == good
    assert all(
        line.startswith(("lora--", "Error", "Saved")) for line in run.err.split("\n") if line
    )


@pytest.mark.replayed
def test_the_message_says_where_a_rescued_result_is(experiment, cli, suite):
    (suite / "temporary_results").write_text("a file in the way")
    run = cli(experiment())
    assert run.code == 1
    assert "could not be written" in run.err
    assert load(run.out.rpartition("Saved:")[2].strip()).run_info.status == "success"


def test_a_table_that_is_too_wide_goes_on_below():
    screen = console(file := io.StringIO())
    print_blocks(screen, [Grid.of([{"Name": "first"} | dict.fromkeys("ABCDEF", "x" * 20)])])
    lines = file.getvalue().splitlines()
    assert max(map(len, lines)) <= 80
    assert [line.split()[0] for line in lines if line] == ["Name", "first"] * 2
    assert file.getvalue().count("x" * 20) == 6


def test_names_from_a_stranger_stay_plain_text(experiment):
    text = screen_of(run_here(experiment(prompts={"[red]a\x1b[2J": ["Hi"]})))
    assert "[red]a?[2J" in text


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_is_one_line_on_a_terminal_and_sparse_in_a_pipe(monkeypatch, terminal):
    monkeypatch.setenv("TERM", "xterm")
    screen = Console(file=io.StringIO(), force_terminal=terminal)
    with ProgressView(screen, "name", plain=False, clock=iter(range(30)).__next__) as view:
        for left in range(30, 0, -1):
            view(Progress("timing", left))
    text = screen.file.getvalue()
    assert ("\x1b" in text) is terminal
    assert text.count("s left") >= 30 if terminal else text.count("s left") == 2


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_elsewhere_it_runs_and_imports_only_what_it_uses(
    experiment, suite, tmp_path, source
):
    copy, site = tmp_path / "copy", tmp_path / "site"
    shutil.copytree(ROOT / "adapterbench", copy / "adapterbench", ignore=lambda *_: ["__pycache__"])
    for name in ("pyproject.toml", "README.md", "LICENSE", "default_benchmark_params.json"):
        shutil.copy(ROOT / name, copy)
    git(copy, "init")
    git(copy, "add", "-A")
    git(copy, "commit", "-m", "Start")

    def pip(*arguments):
        offline = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
        subprocess.run([sys.executable, "-m", "pip", *arguments, *offline], check=True)

    if source == "wheel":
        pip("wheel", copy, "--wheel-dir", tmp_path)
    package = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{copy.as_uri()}"
    pip("install", package, "--target", site)
    folder = experiment().rename(tmp_path / "mine")
    shutil.rmtree(suite / "experiments")
    command = [site / "bin" / "adapterbench", folder]
    # Both install the same files. So the second is stopped at once, and still saves a result.
    flags, status = (["-v"], 0) if source == "wheel" else (["--set=timeout_s=0.01"], 1)
    environment = os.environ | {"PYTHONPATH": str(site), "PYTHONPROFILEIMPORTTIME": "1"}
    done = subprocess.run([*command, *flags], env=environment, capture_output=True, text=True)
    assert done.returncode == status
    modules = (line.rpartition("|")[2].strip() for line in done.stderr.splitlines())
    imported = {module.partition(".")[0] for module in modules if "." in module}
    assert ("peft" in imported, imported & UNUSED_BY_A_RUN) == (source == "wheel", set())
    commit = load(suite / "temporary_results" / "mine.json").meta_info.package_info
    expected = git(copy, "rev-parse", "HEAD") if source == "git" else None
    assert commit["adapterbench-commit-hash"] == expected


@pytest.mark.parametrize(
    ("command", "setting", "warning"),
    [
        (["fit"], "adapter_counts=[20]", "adapter_counts: has no effect on fit."),
        (["serving"], "quality=true", "quality: has no effect on serving."),
        (["explain"], "energy=estimate", "energy: has no effect on explain."),
        ([], "adapter_counts=[20]", "adapter_counts: has no effect on a run."),
        ([], "bnb_4bit_quant_type=fp4", "bnb_4bit_quant_type: has no effect without use_4bit."),
    ],
)
def test_a_setting_that_the_command_does_not_use_is_named(
    experiment, cli, monkeypatch, command, setting, warning
):
    monkeypatch.setattr("adapterbench.runner.supervise", lambda *_: Failure("not needed"))
    assert f"Warning: --set: {warning}" in cli(*command, experiment(), "--set", setting).err
