import pytest

from adapterbench.schema.generation import ArmResult, GenerationInfo
from adapterbench.schema.shipping import ShippedForm, Shipping
from adapterbench.studies.ship.advice import advise

PARTS = {"within_sd": 2, "degrees_of_freedom": 30, "between_sd": 0}


@pytest.mark.parametrize(
    ("quantized", "merged_keeps", "choice"),
    [(-2, True, "merged"), (-9, True, "merged-4bit"), (-2, False, "merged-4bit")],
)
def test_only_a_clear_gain_in_time_beats_merging(quantized, merged_keeps, choice):
    overheads = {"adapter": 10, "merged": 0, "merged-4bit": quantized}
    arms = {name: ArmResult(overhead_pct=p, interval_parts=PARTS) for name, p in overheads.items()}
    forms = [
        ShippedForm(name=name, overhead_pct=pct, against="base", size_mb=1, keeps_quality=True)
        for name, pct in overheads.items()
    ]
    forms[1].keeps_quality = merged_keeps
    advise(found := Shipping(forms=forms), GenerationInfo(arms=arms))
    assert found.choice == choice
