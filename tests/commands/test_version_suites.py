"""How `versions` spends its time and controls its alarms, on made-up times."""

from pathlib import Path

import numpy as np
import pytest
from made_up_peft import Worker, stub
from support import ignore

from adapterbench.commands.check.freshness import orphans
from adapterbench.commands.versions.affected import Differences
from adapterbench.commands.versions.command import plan
from adapterbench.commands.versions.suite import VersionSuite
from adapterbench.schema.events import Measurements, Timed
from adapterbench.stats.samples import Generation
from adapterbench.stats.stopping import TimingQuestion
from adapterbench.worker.timing.goals import Runs, UntilAnswered


@pytest.fixture
def worker(monkeypatch):
    return Worker(monkeypatch)


def test_the_budget_goes_to_what_is_still_unsure(experiment, worker, cli, tmp_path):
    for name in ("faster", "slower", "noisy"):
        experiment(name=name, time_budget_s=40)
    worker.noise["noisy"] = 0.3
    new = stub(tmp_path / "new", "COSTS = {'faster': 0.5, 'slower': 1.3}")
    run = cli("versions", "experiments", "--old", stub(tmp_path / "old"), "--new", new, "--json")
    faster, noisy, slower = changes = run.json()["experiments"]
    assert [(c["verdict"], c["regression"]) for c in changes] == [
        ("faster", False),
        ("unsure", False),
        ("slower", True),
    ]
    assert (faster["change_pct"], slower["change_pct"]) == pytest.approx((-50, 30), abs=4)
    assert faster["timed_s"] + slower["timed_s"] < 20 and 100 < noisy["timed_s"] < 130
    assert (run.code, [call.name for call in worker.calls[3:]]) == (1, ["noisy"])


@pytest.mark.slow
def test_false_alarms_are_controlled_for_the_whole_suite(experiment, worker, tmp_path):
    for index in range(15):
        experiment(name=f"lora/{index}", time_budget_s=8)
        worker.noise[f"lora--{index}"] = 0.06
    same = str(stub(tmp_path / "same"))
    suite, alarms = plan([], False, ["experiments"], same, same).options_as(VersionSuite), 0
    for _ in range(40):
        for run in suite.runs:
            run.measured = Measurements()
        suite.conduct(ignore, False)
        alarms += bool(suite.section().regressions)
    # With plain 95% intervals, about 12 of the 40 would.
    assert alarms <= 3


def test_ctrl_c_saves_what_is_done(experiment, worker, cli, tmp_path):
    experiment(name="a"), experiment(name="b")
    worker.interrupt_at, same = 1, stub(tmp_path / "same")
    run = cli("versions", "experiments", "--old", same, "--new", same, "--json")
    found = run.json()
    assert (run.code, len(found["experiments"]), found["not_run"]) == (130, 1, ["b"])
    assert "cancelled_results" in found["path"]


def test_it_is_routed_like_a_study(experiment, repository, worker, cli, tmp_path):
    folder, same = experiment(), stub(tmp_path / "same", "__version__ = '1.0'")
    repository()
    run = cli("versions", folder, "--old", same, "--new", same)
    assert "Saved:   results/lora--tiny+1.0-to-1.0.versions.json" in run.out
    assert list(orphans(Path.cwd(), [folder], {})) == []


def test_a_method_that_the_installed_peft_lacks_may_be_named(experiment, worker, cli, tmp_path):
    folder, new = experiment({"peft_type": "NOVEL"}), stub(tmp_path / "new")
    assert "is no method" in cli("versions", folder, "--old", new, "--new", new).err
    (new / "src/peft/utils").mkdir()
    (new / "src/peft/utils/peft_types.py").write_text("class PeftType:\n NOVEL = 'NOVEL'")
    assert cli("versions", folder, "--old", new, "--new", new).code == 0


@pytest.mark.parametrize(
    ("file", "text", "reached"),
    [
        ("shared.py", "N = 1\ndef f(): return 2", ["user"]),
        ("shared.py", "'Docs.'\nN = 1  # Note\ndef f(): return 1", ["user"]),
        ("shared.py", "N = 2\ndef f(): return 1", ["user", "lora"]),
        ("shared.py", "N = 1\ndef f(x=3): return 1", ["user", "lora"]),
        ("tuners/lora/dora.py", "N = 2\ndef f(): return 1", ["lora"]),
        ("tuners/lora/dora.py", "N = 1\ndef f(): return 2", []),
        ("unused.py", "N = 3", []),
    ],
)
def test_what_a_changed_file_reaches(tmp_path, file, text, reached):
    for side in ("old", "new"):
        (tmp_path / side / "tuners/lora").mkdir(parents=True)
        for name in ("shared.py", "tuners/lora/dora.py"):
            (tmp_path / side / name).write_text("N = 1\ndef f(): return 1")
    (tmp_path / "new" / file).write_text(text)
    differences = Differences.between(tmp_path / "old", tmp_path / "new")
    used = {"user": ["shared.py"], "lora": ["tuners/lora/layer.py"]}
    assert [name for name, files in used.items() if differences.affect(files)] == reached
    assert differences.affect(None)


def test_one_stall_in_a_first_prefill_ends_no_timing():
    rng, stop = np.random.default_rng(0), UntilAnswered(TimingQuestion([-1, 1]), Runs(100))

    def generation(stall):
        decode = {side: rng.normal(1, 0.01, (15, 1)).tolist() for side in ("old", "new")}
        return Generation(
            "short", 0, 1, {"prefill": {"old": [[2]], "new": [[2 + stall]]}, "decode": decode}
        )

    assert stop.rounds({"short": 1}, []) == {"short": 3}
    assert stop.rounds({"short": 1}, [Timed(generation(stall)) for stall in (9, 0, 0)])["short"] > 3
