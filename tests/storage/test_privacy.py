"""The text of a data file that git does not track reaches no result and no report."""

import pytest
from checkpoints import write_rows
from made_up import made_up
from support import git, slow

from adapterbench.errors import QUOTING
from adapterbench.schema.commands import ShippedForm, Shipping
from adapterbench.storage.privacy import without_text
from benchmarks.small_model import LORA

MARK = "zq7secret"
ROWS = [{"prompt": f"{MARK} {n}:", "completion": f" {MARK}{n}"} for n in range(4)]
# One row cannot be scored, so that a warning tells of it.
ROWS.append({"prompt": f"{MARK} " * 40, "completion": f" {MARK}"})


@pytest.fixture
def folder(experiment, suite, repository):
    settings = {"prompts_file": None, "dataset": "own.jsonl", "answer_max_tokens": 4}
    settings |= {"num_inference_runs": 1, "sequence_length": 8}
    made = experiment(LORA | {"init_lora_weights": False}, **settings)
    experiment(LORA | {"r": 2}, name="lora/other", **settings)
    for each in (made, made.with_name("other")):
        write_rows(each / "own.jsonl", ROWS)
    (suite / ".gitignore").write_text("own.jsonl\n*_results/\n")
    repository()
    return made


def files_with_the_mark(suite):
    files = (file for file in suite.rglob("*") if file.is_file() and file.name != "own.jsonl")
    return [file.name for file in files if MARK.encode() in file.read_bytes()]


def report(cli, *flags):
    for kind in ("html", "md", "csv"):
        assert cli("report", "results", "-o", f"report.{kind}", *flags).code == 0


@pytest.mark.parametrize(
    "command",
    [
        [],
        ["compare", "experiments/lora/other"],
        *(slow([name]) for name in ("ship", "explain", "serving", "training")),
    ],
)
def test_no_command_saves_the_text(folder, cli, suite, command):
    ran = cli(*command, folder, "--markdown") if command else cli(folder, "--json")
    assert list((suite / "results").glob("*.json")), ran.err
    assert not command or MARK not in ran.out
    report(cli)
    assert files_with_the_mark(suite) == []


@pytest.mark.replayed
def test_the_screen_still_shows_the_wrong_answers(folder, cli):
    assert MARK in cli(folder, "-v").out


@pytest.mark.replayed
def test_a_result_and_a_report_each_keep_it_only_when_asked(folder, cli, suite):
    cli(folder, "--keep-text")
    report(cli)
    assert files_with_the_mark(suite) == ["lora--tiny.json"]
    report(cli, "--keep-text")
    assert "report.html" in files_with_the_mark(suite)


@pytest.mark.replayed
def test_the_text_of_a_tracked_file_is_kept(folder, cli, suite):
    git(suite, "add", "--force", folder / "own.jsonl")
    cli(folder)
    assert "lora--tiny.json" in files_with_the_mark(suite)


def test_what_a_server_quoted_stays_out_of_the_reasons_of_ship():
    said = f"The server refuses it (500).{QUOTING}a secret row"
    result = made_up()
    result.generation_info.arms["adapter"].skipped = said
    result.shipping = Shipping(write_error=said, forms=[ShippedForm(name="merged", skipped=said)])
    text = without_text(result).model_dump_json()
    assert (text.count("refuses it (500)"), "secret" in text) == (3, False)
