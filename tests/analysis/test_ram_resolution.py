import pytest
from made_up import made_up
from support import result_of, screen_of

from adapterbench.analysis.memory import memory_over_base
from adapterbench.commands.diff.regressions import ruling_on
from adapterbench.experiment.loading import load_one
from adapterbench.schema.events import Measurements, Peak
from adapterbench.schema.generation import MemoryLog


def with_peaks(base, adapter, weights=2):
    """In MiB, over a loaded base of 1,000."""
    result = made_up(rank=4 * weights)
    info = result.generation_info
    info.arms["base"].peak_ram_memory_mb, info.arms["adapter"].peak_ram_memory_mb = base, adapter
    info.memory.ram_resolution_mb = 30
    info.memory.memory_logs = [MemoryLog(stage="base_model_loaded", ram_mb=1000)]
    return result


@pytest.mark.parametrize(
    ("base", "adapter", "weights", "claim", "resolution"),
    [
        (1020, 1045, 2, "about the base's", 30),
        (1020, 1060, 2, "40 more than the base's", 30),
        (1160, 1302, 2, "about the base's", 150),
        (1300, 1160, 2, "about the base's", 150),
        (1160, 1502, 2, "342 more than the base's", 250),
        (1160, 1302, 140, "142 more than the base's", 81),
    ],
)
def test_a_long_prompt_hides_a_larger_difference_in_ram(base, adapter, weights, claim, resolution):
    screen = screen_of(with_peaks(base, adapter, weights))
    assert f"Peak RAM is {adapter:,} MiB, {claim}." in screen
    assert f"RAM is good to about {resolution} MiB" in screen


def test_weights_that_were_mapped_but_unread_are_no_part_of_the_work():
    result = with_peaks(5020, 5120)
    result.meta_info.model_size.base_model_size_mb = 4000
    result.generation_info.memory.memory_logs.append(MemoryLog(stage="start", ram_mb=1000))
    assert "100 more than the base's" in screen_of(result)


@pytest.mark.parametrize(
    ("old", "new", "count"), [(1100, 1400, 1), (1600, 2100, 0), (1600, 2400, 1)]
)
def test_a_rise_in_ram_that_may_be_chance_is_no_regression(old, new, count):
    ruling = ruling_on(with_peaks(old, old), with_peaks(old, new), "adapter", [])
    assert len(ruling.failures) == count


def test_a_quantized_base_states_its_wider_resolution(experiment):
    loaded, measured = load_one(experiment(use_4bit=True)), Measurements()
    for arm, ram in (("base", 772), ("adapter", 802)):
        measured.add(Peak(arm, "short", ram, ram, None, None, alone=True))
    found = memory_over_base(result_of(loaded, measured), "adapter")
    assert (found.extra, found.resolution, found.is_clear) == (30, 96, False)
