import pytest
from made_up import made_up

from adapterbench.schema.generation import ArmResult, Quality, StepCounts
from adapterbench.schema.sections import OutputDifference
from adapterbench.stats.change import Change, judge
from adapterbench.views.findings import about_arm, next_step

CHANCE = "It runs the same operators as the base, so that difference is probably chance."


def with_merged(low, high, operators):
    """A slow adapter on a base of 100 operators, and its merged arm."""
    result = made_up(overhead=10)
    result.run_info.folder = "experiments/lora/a"
    arms = result.generation_info.arms
    arms["base"].counts = {"decode": StepCounts(operators=100)}
    arms["merged"] = ArmResult(
        variant_of="adapter",
        counts={"decode": StepCounts(operators=operators)},
        overhead_pct=(low + high) / 2,
        overhead_ci_pct=(low, high),
        verdict=judge(Change((low + high) / 2, (low, high))),
    )
    result.generation_info.quality = {
        "merged": Quality(against_adapter=OutputDifference(unchanged=True))
    }
    return result


@pytest.mark.parametrize(
    ("low", "high", "operators", "words", "by_chance", "advice"),
    [
        (-0.5, 0.5, 100, "is as fast as the base", False, "merge_and_unload"),
        (-4, 4, 100, "does the same work as the base", False, "merge_and_unload"),
        (-3.5, -0.1, 100, "does the same work as the base: -1.8%", True, "merge_and_unload"),
        (0.1, 3.5, 100, "does the same work as the base: +1.8%", True, "merge_and_unload"),
        (25, 35, 100, "30.0% longer", False, "adapterbench explain experiments/lora/a"),
        (-9, -5, 90, "7.0% less time", False, "merge_and_unload"),
        (-4, 4, 120, "too noisy to tell", False, "adapterbench explain experiments/lora/a"),
        (5, 9, 120, "7.0% longer", False, "adapterbench explain experiments/lora/a"),
    ],
)
def test_merging_is_advised_where_it_costs_nothing(low, high, operators, words, by_chance, advice):
    result = with_merged(low, high, operators)
    first, *others = about_arm("merged", result)
    assert words in first
    assert others == [CHANCE] * by_chance
    assert advice in next_step(result)


def test_a_merge_that_changes_the_output_is_not_advised():
    result = with_merged(-0.5, 0.5, 100)
    changed = Quality(against_adapter=OutputDifference(unchanged=False))
    result.generation_info.quality = {"merged": changed}
    assert "adapterbench explain" in next_step(result)


def test_a_merge_whose_output_was_not_compared_is_not_advised():
    result = with_merged(-0.5, 0.5, 100)
    result.generation_info.quality = None
    assert "To check the answers first: adapterbench ship" in next_step(result)
