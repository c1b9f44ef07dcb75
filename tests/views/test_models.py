"""Every command draws the one table of models."""

import pytest
from support import ROOT, screen_of

import adapterbench
from adapterbench.views import models
from adapterbench.views.text import rough

STORED = [
    "lora--llama-r8",
    "lora--labeller-r8.ship",
    "dora--llama-r8.explain",
    "lora--llama-r8.serving",
]


@pytest.fixture
def new_column(monkeypatch):
    cells = models._cells
    monkeypatch.setattr(models, "_cells", lambda row: cells(row) | {"Trial": f"of {row.name}"})


@pytest.mark.parametrize("name", STORED)
def test_a_new_column_shows_on_the_screen_and_in_markdown(name, new_column, cli, suite):
    file = ROOT / "results" / f"{name}.json"
    assert "Trial" in screen_of(adapterbench.load(file))
    assert cli("report", file, "-o", "r.md").code == 0
    assert "| Trial |" in (suite / "r.md").read_text()


def test_the_screen_shows_the_speeds_only_with_verbose():
    result = adapterbench.load(ROOT / "results/lora--labeller-r8.ship.json")
    assert "Tokens/s" in screen_of(result)
    assert "Tokens/s" not in str(result)


def test_a_large_rate_is_written_out():
    assert [rough(value) for value in (0.012345, 99.94, 1234.5)] == ["0.0123", "99.9", "1,234"]
