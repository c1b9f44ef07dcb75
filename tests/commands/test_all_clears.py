"""`diff` must not pass what got worse, or what it could not look at."""

import os
import re
import subprocess
import sys

import pytest
from made_up import made_up, save
from support import ROOT, run_here

from adapterbench import load
from adapterbench.schema.generation import ArmResult
from adapterbench.stats import estimate
from adapterbench.stats.estimate import Allowance, Estimate
from benchmarks.small_model import LORA, PREFIX

ACTIVE = LORA | {"init_lora_weights": False}


def reasons(cli, old, new):
    new.run_info.timestamp = "2030-01-01"
    run = cli("diff", old.save("old.json"), new.save("new.json"), "--threshold", "1e6", "--json")
    found = [why for arm in run.json()["experiments"][0]["arms"].values() for why in arm["reasons"]]
    assert run.code == bool(found)
    assert all(why in cli("diff", "old.json", "new.json").said for why in found)
    return found


def raising(layer, *_, **__):
    raise ValueError("planted")


def garbage(layer, *_, **__):
    layer.get_base_layer().weight.data.normal_(0, 5)


@pytest.mark.parametrize(
    ("merge", "words"), [(raising, "no longer runs"), (garbage, "no longer gives the output")]
)
@pytest.mark.parametrize("adapter", [LORA, ACTIVE])
def test_a_broken_merge_is_a_regression(
    experiment, cli, recorded, monkeypatch, adapter, merge, words
):
    from peft.tuners.lora import Linear

    old = recorded(folder := experiment(adapter))
    monkeypatch.setattr(Linear, "merge", merge)
    [reason] = reasons(cli, old, run_here(folder))
    assert words in reason


@pytest.mark.parametrize("adapter", [LORA, ACTIVE])
def test_a_second_run_is_no_regression(experiment, cli, recorded, adapter):
    folder = experiment(adapter)
    assert reasons(cli, recorded(folder), run_here(folder)) == []


def test_other_outputs_are_a_regression_only_for_the_same_weights(experiment, cli, monkeypatch):
    from peft.tuners.lora import Linear

    old = run_here(experiment(ACTIVE, arms=["adapter"]))
    assert (
        reasons(cli, old, run_here(experiment(ACTIVE | {"lora_alpha": 900}, arms=["adapter"])))
        == []
    )
    forward = Linear.forward
    monkeypatch.setattr(Linear, "forward", lambda *args: 3 * forward(*args))
    [reason] = reasons(cli, old, run_here(experiment(ACTIVE, arms=["adapter"])))
    assert "output changed for the same weights" in reason


@pytest.mark.parametrize(
    ("dtype", "factor", "count"),
    [("float32", 1.001, 0), ("float32", 1.01, 1), ("bfloat16", 1.04, 0), ("bfloat16", 1.07, 1)],
)
def test_an_output_may_move_by_what_other_kernels_would_do(
    experiment, cli, recorded, dtype, factor, count
):
    folder = experiment(ACTIVE)
    old, new = recorded(folder), recorded(folder)
    old.meta_info.base_dtypes = new.meta_info.base_dtypes = [dtype]
    new.generation_info.quality["adapter"].perplexity *= factor
    assert ["output changed" in why for why in reasons(cli, old, new)] == [True] * count


def test_a_method_that_cannot_merge_has_not_broken(experiment, cli, recorded):
    assert reasons(cli, recorded(experiment()), recorded(experiment(PREFIX))) == []


@pytest.mark.parametrize(("factor", "count"), [(1.1, 0), (10, 1)])
def test_a_large_rise_in_memory_is_a_regression(cli, factor, count):
    new = made_up(day=2)
    new.generation_info.arms["adapter"].peak_ram_memory_mb *= factor
    assert len(reasons(cli, made_up(), new)) == count


@pytest.mark.parametrize(
    "damage",
    [
        lambda t: f"<<<<<<< HEAD\n{t}",
        lambda t: t[:500],
        lambda t: t.replace('version": 1', 'version": 9', 1),
    ],
)
def test_a_damaged_file_is_named_in_the_headline(cli, suite, damage):
    save("old", made_up("a"), made_up("b"))
    save("new", made_up("a", day=2), made_up("b", day=2))
    (suite / "new/b.json").write_text(damage((suite / "new/b.json").read_text()))
    run = cli("diff", "old", "new")
    assert (run.code, "removed" in run.out) == (2, False)
    assert "No all-clear: new/b.json cannot be read" in run.out.splitlines()[1]


@pytest.mark.parametrize(
    ("new", "code"),
    [([{}, {}], 0), ([{}], 1), ([{}, {"cpu": "Other"}], 1), ([{"day": 1}, {"day": 1}], 1)],
)
def test_strict_fails_unless_everything_was_compared(cli, new, code):
    save("old", made_up("a"), made_up("b"))
    save(
        "new",
        *(made_up(name, **{"day": 2} | change) for name, change in zip("ab", new, strict=False)),
    )
    assert (cli("diff", "old", "new").code, cli("diff", "old", "new", "--strict").code) == (0, code)


def test_a_slower_base_shows_beside_the_fall_in_overhead(cli):
    slowed = made_up(overhead=2, day=2)
    for arm in slowed.generation_info.arms.values():
        arm.total_time *= 2
    run = cli("diff", made_up(overhead=10).save("old.json"), slowed.save("new.json"))
    assert re.search(r"faster.* 2\d{4} to 5\d{4}", run.said)
    assert "are overheads" in run.out and "The base's own time changed" in run.out


@pytest.mark.parametrize("form", [[], ["--json"]])
@pytest.mark.parametrize(("overhead", "code"), [(5, 0), (50, 1)])
def test_a_closed_pipe_leaves_the_status_alone(overhead, code, form):
    sides = save("old", made_up()), save("new", made_up(overhead=overhead, day=2))
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, ROOT / "run.py", "diff", *sides, *form]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (code, b"")


def test_an_older_result_keeps_its_interval_whatever_is_assumed_now(monkeypatch):
    defaults = [
        Allowance(5, 0.5) if d is estimate.ASSUMED else d for d in Estimate.__init__.__defaults__
    ]
    monkeypatch.setattr(Estimate.__init__, "__defaults__", tuple(defaults))
    result = load(ROOT / "tests/fixtures/v1/result.json")
    for name, stored in result.headline.items():
        assert result.generation_info.arms.get(
            name, ArmResult()
        ).estimate.interval() == pytest.approx(stored.overhead_ci_pct, abs=0.002)


def change_with(cli, **parts):
    old, new = made_up(overhead=5), made_up(overhead=8, day=2)
    for key, value in parts.items():
        setattr(old.generation_info.arms["adapter"].interval_parts, key, value)
    run = cli("diff", old.save("old.json"), new.save("new.json"), "--json")
    return run.json()["experiments"][0]["arms"]["adapter"]


@pytest.mark.parametrize("parts", [{"between_sd": 2}, {"within_sd": 2}])
def test_every_part_of_an_interval_reaches_the_diff(cli, parts):
    assert change_with(cli)["regression"]
    assert not change_with(cli, **parts)["regression"]
