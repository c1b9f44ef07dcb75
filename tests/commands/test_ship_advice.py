import pytest
from support import ignore

from adapterbench.answers.questions import Generated, Output
from adapterbench.commands.ship.advice import advise
from adapterbench.commands.ship.first_look import limit_of_the_look
from adapterbench.commands.ship.quality import keeps_quality
from adapterbench.engines.transformers.passes.answers import questions_of
from adapterbench.engines.transformers.passes.bench import load_base
from adapterbench.experiment.loading import load_one
from adapterbench.schema.commands import ShippedForm, Shipping
from adapterbench.schema.generation import ArmResult, GenerationInfo
from adapterbench.settings.layers import Layer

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


@pytest.mark.parametrize(
    ("adapter_pct", "merged_keeps", "start"),
    [
        (10, True, "Ship merged, which keeps"),
        (-10, True, "Ship adapter, the fastest form"),
        (10, False, "Ship adapter, the fastest form"),
    ],
)
def test_of_the_forms_without_a_time_only_merged_counts_as_fast(adapter_pct, merged_keeps, start):
    verdict = "slower" if adapter_pct > 0 else "faster"
    timed = ArmResult(overhead_pct=adapter_pct, interval_parts=PARTS, verdict=verdict)
    arms = {"adapter": timed, "merged": ArmResult(), "merged-8bit": ArmResult()}
    shared = {"against": "base", "size_mb": 1}
    forms = [
        ShippedForm(name="adapter", overhead_pct=adapter_pct, keeps_quality=True, **shared),
        ShippedForm(name="merged", fits_only_alone=True, keeps_quality=merged_keeps, **shared),
        ShippedForm(name="merged-8bit", fits_only_alone=True, keeps_quality=True, **shared),
        ShippedForm(name="merged-4bit", skipped="it does not fit in memory, even alone"),
    ]
    advise(found := Shipping(forms=forms), GenerationInfo(arms=arms))
    assert found.advice.startswith(start)
    assert found.advice.endswith(
        ". There was memory to score merged, merged-8bit, but not for the timing. "
        "This run could not try merged-4bit."
    )


@pytest.mark.parametrize(("other_pct", "choice"), [(11, "adapter"), (40, "rank-4")])
def test_equal_work_goes_by_the_least_shift_unless_the_times_differ(other_pct, choice):
    counts = {"decode": {"operators": 9, "flops": 9, "allocated_bytes": 9}}
    arms, forms = {}, []
    for name, pct, shift in [("adapter", other_pct, 0), ("rank-4", 10, 0.05)]:
        arms[name] = ArmResult(overhead_pct=pct, interval_parts=PARTS, counts=counts)
        sound = {"against": "base", "size_mb": 1, "keeps_quality": True}
        forms.append(ShippedForm(name=name, overhead_pct=pct, shift=shift, **sound))
    advise(found := Shipping(forms=forms), GenerationInfo(arms=arms))
    assert found.choice == choice


def test_a_form_that_was_never_scored_is_not_lost_and_not_advised():
    arms = {name: ArmResult(overhead_pct=0, interval_parts=PARTS) for name in ("adapter", "merged")}
    info = GenerationInfo(arms=arms, rows_to_score=48)
    forms = [ShippedForm(name=name, overhead_pct=0, against="base", size_mb=1) for name in arms]
    assert [keeps_quality(form, info, GenerationInfo()).as_json for form in forms] == [None, None]
    advise(found := Shipping(forms=forms), info)
    assert (found.choice, found.advice[:14]) == (None, "Could not tell")


@pytest.mark.parametrize(
    ("settings", "tokens", "limit"),
    [
        ({}, 3, 28),
        ({}, 100, None),
        ({"match": "contains"}, 3, None),
        ({"answer_max_tokens": 9}, 3, 9),
    ],
)
def test_the_first_look_cuts_only_outputs_far_longer_than_a_short_answer(
    labellers, settings, tokens, limit
):
    given = {"dataset": str(labellers / "eval.jsonl"), "match": "exact", **settings}
    experiment = load_one(labellers / "good", [Layer("test", given)])
    questions = questions_of(load_base(experiment, ignore).workload, 0, ignore)
    outputs = Generated("adapter", questions, [Output("a", tokens)] * len(questions))
    assert limit_of_the_look(experiment, outputs) == limit


def test_a_smallest_form_that_is_slow_is_called_so():
    merged = ShippedForm(name="merged", against="base", size_mb=9, keeps_quality=True)
    slow = {"against": "gguf-q8_0", "overhead_pct": 390, "overhead_ci_pct": (360, 420)}
    small = ShippedForm(
        name="gguf-q4_k_m", engine="llama.cpp", size_mb=1, keeps_quality=True, **slow
    )
    found = Shipping(forms=[merged, small])
    advise(found, GenerationInfo(arms={"adapter": ArmResult(), "merged": ArmResult()}))
    assert found.advice.endswith("That one takes 390% longer than gguf-q8_0.")
