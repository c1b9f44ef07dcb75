import io

import pytest

from adapterbench.schema.events import Forecast, Progress
from adapterbench.views.progress import ProgressView
from adapterbench.views.text import console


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
