"""The manual is held to the product: its commands run, its links lead somewhere."""

import json
import re
import shlex
import shutil

import pytest
from support import QUICK, ROOT

from adapterbench.cli import parser_of
from adapterbench.commands import COMMANDS, DOORS, command_named, run
from adapterbench.settings.config import BenchmarkConfig
from schemas.reference import pages

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
GUIDES = sorted(ROOT.glob("docs/guides/*.md"))
# A command with one of these needs a server, a download or the reader's file, and is only parsed.
NEEDS_MORE = (
    "--endpoint|engine=|--cluster|--old|--repo|whisper|smolvlm|safetensors|dataset=eval|HEAD~1"
    "|llama-3b"
)


def commands_in(page):
    blocks = re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    lines = "".join(blocks).replace("\\\n", " ").splitlines()
    calls = (re.match(r"(?:python run\.py|adapterbench) (.*)", line) for line in lines)
    return [call[1] for call in calls if call and "--help" not in call[1]]


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_no_link_is_dead(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_in(target), link


def test_every_command_of_the_manual_has_known_options_and_settings():
    calls = [shlex.split(call, comments=True) for page in PAGES for call in commands_in(page)]
    assert len(calls) > 30
    for first, *others in calls:
        is_named = first in COMMANDS
        parser = parser_of(command_named(first) if is_named else run.command)
        given = parser.make_context("x", others if is_named else [first, *others]).params
        for assignment in [*(given.get("assignments") or ()), *(given.get("sweeps") or ())]:
            assert re.split("[.=]", assignment)[0] in (*BenchmarkConfig.model_fields, "adapter")


@pytest.mark.parametrize("page", pages(), ids=lambda page: page.stem)
def test_the_reference_is_current(page):
    assert page.read_text() == pages()[page], "Run `make schemas`."


def test_the_help_lists_every_command_behind_a_door(cli):
    assert sorted(name for names in DOORS.values() for name in names) == sorted(COMMANDS)
    assert re.search(r"To ship your checkpoint:\s+compare PATH", cli("--help").out)


def test_the_usage_line_names_the_arguments_as_the_reference_does(cli):
    assert "new METHOD/NAME [KEY=VALUE...] [OPTIONS]\n" in cli("new", "--help").out


@pytest.fixture
def small_clone(suite, tiny_model, labellers, repository):
    """The repository's experiments on a tiny model, with a tiny labeller in place of the real."""
    for method in ("lora/llama-r8", "ia3", "dora", "qlora"):
        shutil.copytree(ROOT / "experiments" / method, suite / "experiments" / method)
    labeller = shutil.copytree(labellers / "good", suite / "experiments/lora/labeller-r8")
    shutil.copy(labellers / "eval.jsonl", labeller)
    own = {"dataset": {"name": "eval.jsonl", "num_samples": 1}}
    (labeller / "benchmark_params.json").write_text(json.dumps(own))
    (suite / "prompts.json").write_text(json.dumps({"short": ["Hi there"]}))
    defaults = QUICK | {"model_id": str(tiny_model), "prompts_file": "prompts.json"}
    defaults |= {"sequence_length": 8, "adapter_counts": [1, 2], "energy_rounds": 2}
    (suite / "default_benchmark_params.json").write_text(json.dumps(defaults))
    repository()


@pytest.mark.slow
@pytest.mark.parametrize(
    "guide",
    [page for page in GUIDES if any(not re.search(NEEDS_MORE, c) for c in commands_in(page))],
    ids=lambda page: page.stem,
)
def test_a_guide_can_be_followed(guide, small_clone, cli, suite):
    for name, code in re.findall(r"```python\n# (\S+)\n(.*?)```", guide.read_text(), re.DOTALL):
        (suite / name).write_text(code)
    if guide.stem == "compare-stored-results":
        cli("experiments/ia3")
    for call in commands_in(guide):
        if re.search(NEEDS_MORE, call):
            continue
        ran = cli(*shlex.split(call))
        # On a model this small, a planted cost may be lost in the noise.
        assert ran.code in ((0, 1) if call == "calibrate" else (0,)), f"{call}: {ran.err}"
