import io
import itertools
from dataclasses import replace

import numpy as np
import pytest
from support import synthetic

from adapterbench.experiment.loading import load_one
from adapterbench.runner.groups import joined
from adapterbench.schema.events import Forecast, Progress, Prompts, Timed
from adapterbench.stats.overhead import overall
from adapterbench.stats.samples import Generation
from adapterbench.views.progress import ProgressView
from adapterbench.views.text import change_text, console


@pytest.mark.parametrize(("round_s", "left"), [(10, "about 27 s left"), (175, "about 3 min left")])
def test_the_time_left_is_said_once_it_is_known(round_s, left):
    view = ProgressView(console(buffer := io.StringIO()), "x", plain=True, budget=22)
    for event in (
        Progress("load_model"),
        Progress("memory"),
        Forecast(round_s),
        Progress("memory", 5),
    ):
        view(event)
    assert buffer.getvalue().splitlines() == [
        "x: loading or downloading the model",
        "x: measuring memory",
        f"x: measuring memory, {left}",
    ]


def test_the_figure_is_shown_from_the_first_generation_on_and_narrows():
    buffer, clock = io.StringIO(), itertools.count(step=5).__next__
    view = ProgressView(
        console(buffer), "x", plain=True, clock=clock, followed={"adapter": "adapter"}
    )
    generations = synthetic(np.random.default_rng(0), 8, lambda _, times: 1.1 * times)
    view(Prompts({each.category: [] for each in generations}))
    for generation in generations:
        view(Timed(generation))
        view(Progress("timing"))
    first, *_, last = lines = buffer.getvalue().splitlines()
    assert (len(lines), first.endswith(", on 1 of 2 categories")) == (16, True)
    assert last == f"x: timing. So far {change_text(overall(generations, 'adapter').as_change())}"


def test_a_group_shows_the_figure_of_each_member(experiment, capsys):
    members = [load_one(experiment(name=f"lora/{name}")) for name in ("a", "b")]
    view = ProgressView.of(joined(members), plain=True)
    [generation, *_] = synthetic(np.random.default_rng(0), 1, lambda _, times: 1.1 * times)
    times = {
        phase: {"base": arms["base"]}
        | {f"{member.name}/adapter": arms["adapter"] for member in members}
        for phase, arms in generation.times.items()
    }
    view(Progress("timing"))
    view(Timed(replace(generation, times=times, waits={})))
    view(Progress("timing"))
    figure = change_text(overall([generation], "adapter").as_change())
    assert capsys.readouterr().err.splitlines() == [
        "lora--a and 1 more: timing",
        "lora--a and 1 more: timing. The overheads so far:",
        f"  lora--a: {figure}",
        f"  lora--b: {figure}",
    ]


def test_a_timing_without_the_base_shows_no_overhead():
    """`compare --training` is one."""
    view = ProgressView(console(buffer := io.StringIO()), "x", plain=True, followed={"a": "a"})
    steps = [[1.0, 1.1, 0.9]] * 4
    view(Timed(Generation("short", 0, 1, {"forward": {"a": steps, "b": steps}})))
    view(Progress("timing"))
    assert buffer.getvalue() == "x: timing\n"
