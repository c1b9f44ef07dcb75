"""An engine is one folder and one line."""

import json
import shutil
import subprocess
import sys

import pytest
from support import ROOT

from benchmarks.small_model import LORA

STATEMENT = """
from adapterbench.engines.servers import ServerEngine


class Toy(ServerEngine):
    job = f"{__name__}.job:measure"
    label = "a toy"


ENGINE = Toy()
"""
# A request takes 100 s, and a second more for each rank of the adapter.
JOB = """
from adapterbench.schema.generation import Prompt
from adapterbench.schema.events import Prompts
from adapterbench.worker.timing.loop import Lineup, time_arms
from adapterbench.worker.timing.rule import StoppingRule
from adapterbench.worker.timing.turns import Request


def measure(experiment, report):
    arms = [arm for arm in experiment.arms if not arm.skipped]
    ranks = {arm.name: arm.adapter.config["r"] if arm.adapter else 0 for arm in arms}

    def run(name, request):
        return {"prefill": 100 + ranks[name]}, "an answer"

    report(Prompts({"all": [Prompt(prompt="Hi")]}))
    lineup, rule = Lineup.in_blocks(experiment, arms, run, None), StoppingRule.of(experiment, 2)
    time_arms(lineup, {"all": [Request("all", 0, 1, "Hi")]}, rule, report)
"""


@pytest.mark.slow
def test_a_toy_engine_serves_a_run_and_compare(experiment, tmp_path):
    package = shutil.copytree(ROOT / "adapterbench", tmp_path / "checkout/adapterbench")
    for name in ("run.py", "default_benchmark_params.json"):
        shutil.copy(ROOT / name, package.parent)
    (package / "engines/toy").mkdir()
    (package / "engines/toy/__init__.py").write_text(STATEMENT)
    (package / "engines/toy/job.py").write_text(JOB)
    registry = package / "settings/config.py"
    registry.write_text(registry.read_text().replace("ENGINES = (", 'ENGINES = ("toy", '))

    def run(*arguments):
        command = [sys.executable, package.parent / "run.py", *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    small, large = (
        experiment(
            LORA | {"r": r},
            f"lora/r{r}",
            engine="toy",
            num_inference_runs=4,
            dtype="bf16",
            time_budget_s=None,
        )
        for r in (5, 26)
    )
    screen = " ".join(run(small).split())
    for words in ("(a toy)", "takes 5.0% longer", 'dtype: has no effect with the engine "toy"'):
        assert words in screen
    found = json.loads(run("compare", small, large, "--json"))
    assert (found["choice"], found["candidates"][1]["change_pct"]) == (
        "lora--r5",
        pytest.approx(20),
    )
