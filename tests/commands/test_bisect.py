"""`bisect` with real git. The times are made up, but for one search through real PEFT."""

import pytest
from made_up_peft import Worker, stub
from support import git

from benchmarks.planted_peft import LORA_LAYER, append, commit_each, copy_peft, scaling_the_update

SLOWER, BROKEN = {"__init__.py": "COST *= 1.05"}, {"__init__.py": "import missing"}


@pytest.fixture
def worker(monkeypatch):
    return Worker(monkeypatch)


@pytest.fixture
def repo(tmp_path):
    return stub(tmp_path / "repo")


@pytest.fixture
def bisect(cli, experiment, tmp_path):
    folder = experiment(prompts={"short": ["Hi there"]})

    def run(good, *options, bad="main"):
        return cli(
            "bisect", folder, "--repo", tmp_path / "repo", "--good", good, "--bad", bad, *options
        )

    return run


def history(repo, count, changes):
    return commit_each(repo, [changes.get(number, {}) for number in range(1, count + 1)])


@pytest.mark.parametrize(
    ("code", "by", "place"),
    [
        ("COST *= 1.05", "time", 1),
        ("COST /= 6", "time", 12),
        ("MIB += 9", "memory", 5),
        ("OUTPUT = 1", "output", 7),
    ],
)
def test_it_finds_the_commit_and_confirms_it(bisect, repo, worker, code, by, place):
    commits = history(repo, 12, {place: {"__init__.py": code}})
    state = git(repo, "for-each-ref"), git(repo, "status", "--branch", "--porcelain")
    run = bisect(commits[0], "--json")
    found = run.json()
    assert (run.code, found["commit"], found["by"]) == (0, commits[place], by)
    last = found["steps"][-1]
    assert (last["role"], last["against"]) == ("confirmation", commits[place - 1])
    assert len(worker.calls) <= 6 and f"{commits[place][:9]} (against its parent)" in run.err
    if by == "time":
        assert found["change_pct"] == pytest.approx(5 if place == 1 else -83, abs=3)
    assert state == (git(repo, "for-each-ref"), git(repo, "status", "--branch", "--porcelain"))


def test_the_ends_are_called_as_the_user_named_them(bisect, repo, worker):
    commits = history(repo, 2, {2: SLOWER})
    assert f"from {commits[0][:9]} to main" in bisect(commits[0]).said


def test_a_change_that_arrives_through_a_merge(bisect, repo, worker):
    commits = history(repo, 4, {})
    git(repo, "switch", "--detach", commits[1])
    append(repo, SLOWER)
    git(repo, "commit", "-am", "On the side")
    culprit = git(repo, "rev-parse", "HEAD")
    git(repo, "merge", "main", "-m", "Merge")
    git(repo, "update-ref", "refs/pull/1/head", "HEAD")
    git(repo, "switch", "main")
    run = bisect(commits[2], bad="refs/pull/1/head")
    assert f'Commit {culprit[:9]}, "On the side", changed the time: +' in run.out


@pytest.mark.parametrize(("place", "suspects"), [(2, [2]), (4, [5, 4, 3])])
def test_commits_that_do_not_import(bisect, repo, worker, place, suspects):
    """Commits 3 and 4 do not."""
    marks = {3: {"peft_model.py": "broken = True"}, 5: {"peft_model.py": "broken = False"}}
    check = (
        "exec(open(__file__.replace('__init__', 'peft_model')).read())\nif broken: import missing"
    )
    append(repo, {"peft_model.py": "broken = False", "__init__.py": check})
    commits = history(repo, 7, marks | {place: SLOWER})
    run = bisect(commits[0], "--json")
    found = run.json()
    assert [suspect["commit"] for suspect in found["range"]] == [commits[n] for n in suspects]
    assert (run.code, found["commit"]) == ((0, commits[2]) if place == 2 else (1, None))
    assert "does not import: No module named 'missing'" in run.err


def test_it_cannot_tell_where_the_ends_are_alike(bisect, repo, worker):
    run = bisect(history(repo, 4, {})[0], "--json")
    assert (run.code, run.json()["commit"], len(worker.calls)) == (1, None, 1)
    assert "the ends do not clearly differ" in run.json()["reason"]


def test_it_cannot_tell_where_the_change_is_spread(bisect, repo, worker):
    worker.noise["lora--tiny"] = 0.002
    run = bisect(history(repo, 11, dict.fromkeys(range(12), SLOWER))[0])
    assert (run.code, "spread over many commits. The range is 11 commits" in run.said) == (1, True)


def test_an_unsure_step_samples_longer(bisect, repo, worker):
    steps = {4: {"__init__.py": "COST = 1.12"}, 5: {"__init__.py": "COST = 1.3"}}
    found = bisect((commits := history(repo, 8, steps))[0], "--json").json()
    seconds = {
        step["commit"]: step["timed_s"] for step in found["steps"] if step["role"] == "search"
    }
    assert found["commit"] == commits[5]
    assert seconds[commits[4]] >= 2 * seconds[commits[6]]


def test_it_resumes_after_ctrl_c(bisect, repo, worker, tmp_path):
    commits = history(repo, 16, {11: SLOWER})
    worker.interrupt_at = 3
    stopped = bisect(commits[0])
    assert (stopped.code, "The range is 4 commits" in stopped.err) == (130, True)
    worker.interrupt_at = None
    found = bisect(commits[0], "--json").json()
    assert (found["commit"], len(found["steps"]), len(worker.calls)) == (commits[11], 6, 6)
    assert not list((tmp_path / "kept/bisect").iterdir())


def test_bad_ends(bisect, repo, worker):
    commits = history(repo, 2, {2: BROKEN})
    for good, bad, words in [
        ("mian", "main", '--good mian: "mian" is no git ref'),
        ("main", commits[0], "does not come after --good main"),
        (commits[0], "main", "--bad main: does not import"),
    ]:
        run = bisect(good, bad=bad)
        assert (run.code, words in run.err) == (2, True)


@pytest.mark.slow
def test_a_changed_output_in_real_peft(bisect, tmp_path):
    commits = history(copy_peft(tmp_path / "repo"), 2, {2: {LORA_LAYER: scaling_the_update(1.02)}})
    found = bisect(commits[0], "--by", "output", "--json").json()
    assert found["commit"] == commits[2]
    assert [step["outputs_equal"] for step in found["steps"]] == [False, True, False]


def test_a_bare_repository_without_a_config(bisect, repo, worker, tmp_path):
    commits = history(repo, 2, {1: SLOWER})
    repo.rename(tmp_path / "work")
    (tmp_path / "work/.git").rename(repo)
    (repo / "config").unlink()
    assert bisect(commits[0], "--json").json()["commit"] == commits[1]
