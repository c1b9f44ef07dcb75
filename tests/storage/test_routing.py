import errno
import json
import tempfile

import pytest
from support import git

from adapterbench import load
from adapterbench.errors import InputError
from adapterbench.experiment.loading import load_one
from adapterbench.files import write_atomically
from adapterbench.runner import run_experiment
from adapterbench.settings.layers import parse_assignments
from adapterbench.storage.provenance import git_state, package_version
from adapterbench.storage.reading import read_result

STATUS = {"succeed": "success", "fail": "failed", "cancel": "cancelled"}
ON_MAIN = {"succeed": "results", "fail": "cancelled_results", "cancel": "cancelled_results"}
ELSEWHERE = ON_MAIN | {"succeed": "temporary_results", "fail": "temporary_results"}


def run(folder, job, *assignments):
    return run_experiment(load_one(folder, parse_assignments(assignments)), job=f"jobs:{job}")


@pytest.mark.parametrize("job", STATUS)
@pytest.mark.parametrize("place", ["main", "branch", "detached", "no git", "--set"])
def test_routing_table(experiment, repository, suite, place, job):
    folder = experiment()
    if place != "no git":
        repository()
    if place in ("branch", "detached"):
        git(suite, "switch", *(["-c", "idea"] if place == "branch" else ["--detach"]))
    outcome = run(folder, job, *["seed=1"] * (place == "--set"))
    expected = suite / (ON_MAIN if place == "main" else ELSEWHERE)[job] / "lora--tiny.json"
    assert list(suite.glob("*results/*")) == [expected] == [outcome.path]
    saved = load(expected)
    assert saved.run_info.status == STATUS[job]
    assert saved.run_info.git.branch == {"main": "main", "--set": "main", "branch": "idea"}.get(
        place
    )
    assert saved.to_dict() == outcome.result.to_dict()


@pytest.mark.parametrize("job", ["fail", "cancel"])
def test_a_bad_run_leaves_the_good_result(experiment, repository, job):
    folder = experiment()
    repository()
    good = run(folder, "succeed").path
    before = good.read_bytes()
    assert run(folder, job).path != good
    assert good.read_bytes() == before


def test_untracked_folders_keep_earlier_files(experiment, suite):
    folder = experiment()
    for job in ("succeed", "succeed", "fail"):
        run(folder, job)
    statuses = {p.name: load(p).run_info.status for p in (suite / "temporary_results").iterdir()}
    assert statuses.pop("lora--tiny.json") == "failed"
    assert list(statuses.values()) == ["success", "success"]


def test_the_branch_is_read_at_the_start_and_dirt_does_not_route(experiment, repository, suite):
    folder = experiment()
    commit = repository()
    (suite / "notes.txt").write_text("new")
    outcome = run(folder, "switch_branch")
    assert outcome.path.parent.name == "results"
    assert dict(outcome.result.run_info.git) == {"branch": "main", "commit": commit, "dirty": True}


def test_results_do_not_make_a_suite_dirty(repository, suite):
    repository()
    for name in ("results", "temporary_results", "cancelled_results"):
        write_atomically(suite / name / "a.json", "{}")
    assert git_state(suite).dirty is False


def test_a_repository_with_no_commit_has_a_branch(suite):
    git(suite, "init", "--initial-branch=main")
    assert dict(git_state(suite)) == {"branch": "main", "commit": None, "dirty": False}


def test_the_suite_of_the_experiment_applies_not_the_working_directory(
    experiment, repository, suite, tmp_path, monkeypatch
):
    folder = experiment()
    repository()
    monkeypatch.chdir(tmp_path)
    assert run(folder, "succeed").path == suite / "results" / "lora--tiny.json"


def test_an_unwritable_result_is_rescued(experiment, repository, suite):
    folder = experiment()
    repository()
    (suite / "results").write_text("a file in the way")
    (suite / "temporary_results").write_text("and another")
    outcome = run(folder, "succeed")
    assert str(outcome.path.parent) == tempfile.gettempdir()
    assert "results" in outcome.save_error
    assert load(outcome.path).run_info.status == "success"


def test_a_write_that_fails_leaves_the_old_file(suite, monkeypatch):
    path = suite / "a.json"
    write_atomically(path, "old")

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        write_atomically(path, "new")
    assert [(p.name, p.read_text()) for p in suite.iterdir()] == [("a.json", "old")]


def test_the_commit_of_a_package_from_a_git_url(suite, monkeypatch):
    info = suite / "fromurl-1.2.dist-info"
    write_atomically(info / "METADATA", "Name: fromurl\nVersion: 1.2\n")
    source = {"url": "https://example.com/a.git", "vcs_info": {"vcs": "git", "commit_id": "abc"}}
    write_atomically(info / "direct_url.json", json.dumps(source))
    monkeypatch.syspath_prepend(suite)
    assert package_version("fromurl") == ("1.2", "abc")
    assert package_version("never_installed") == (None, None)


def test_only_a_tracked_package_is_a_checkout(repository, suite, monkeypatch):
    write_atomically(suite / "tracked" / "__init__.py", "")
    commit = repository()
    write_atomically(suite / "stray" / "__init__.py", "")
    monkeypatch.syspath_prepend(suite)
    assert (package_version("tracked")[1], package_version("stray")[1]) == (commit, None)


@pytest.mark.parametrize("theirs", ['{"run_info": {}, "train_info": {"status": "success"}}', "[1]"])
def test_another_tools_file_is_never_replaced(experiment, repository, suite, theirs):
    folder, file = experiment(), suite / "results/lora--tiny.json"
    file.parent.mkdir()
    file.write_text(theirs)
    repository()
    outcome = run_experiment(load_one(folder), job="jobs:succeed")
    assert (file.read_text(), outcome.path.parent.name) == (theirs, "temporary_results")
    assert outcome.save_error == f"{file}: another tool's file is there"
    with pytest.raises(InputError, match="not a result"):
        read_result(file)


def test_a_full_disk_leaves_no_empty_copy_and_replaces_nothing(
    experiment, repository, suite, monkeypatch
):
    def full(source, target, **_):
        target.touch()
        raise OSError(errno.ENOSPC, "No space left on device", str(target))

    folder = experiment()
    repository()
    earlier = run_experiment(load_one(folder), job="jobs:succeed").path
    text = earlier.read_text()
    monkeypatch.setattr("shutil.copy2", full)
    outcome = run_experiment(load_one(folder), job="jobs:succeed")
    assert (earlier.read_text(), "No space left" in outcome.save_error) == (text, True)
    assert list(suite.glob("temporary_results/*")) == [outcome.path]
