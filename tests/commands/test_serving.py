import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import run_here, screen_of, tick_in

import adapterbench
from adapterbench.commands.serving.analysis import break_even
from adapterbench.commands.serving.events import OPERATIONS
from adapterbench.engines.transformers.tasks.generating import Generating
from adapterbench.schema.causes import Duration, Merging
from adapterbench.worker.timing.in_process import InProcess
from benchmarks.small_model import DORA, LORA, PREFIX

IA3 = {"peft_type": "IA3"}
PROMPT = {"peft_type": "PROMPT_TUNING", "num_virtual_tokens": 5}


def skipped(figures):
    return {name: own.skipped for name, own in figures.operations.items() if own.skipped}


def test_lora_supports_everything_and_a_mixed_batch_equals_each_adapter_alone(
    experiment, repository, suite, cli
):
    folder = experiment()
    repository()
    done = cli("serving", folder, "--adapters", "3,1")
    assert done.code == 0, done.err
    assert "Its outputs equal those of each adapter alone" in done.out
    assert not (suite / "results").exists()
    result = adapterbench.load(suite / "temporary_results" / "lora--tiny.serving.json")
    assert [own.adapters for own in result.serving.loaded] == [1, 3]
    for own in result.serving.loaded:
        assert own.size_per_adapter_mb == round(4 * 8 * 448 / 2**20, 4)
        assert own.decode.overhead_ci_pct and own.accelerator_per_adapter_mb is None
        assert [len(own.operations[name].times) for name in OPERATIONS] == [6] * 5
    mixed = result.serving.mixed_batch
    assert (mixed.rows, mixed.adapters, mixed.category) == (8, 3, "short")
    assert mixed.against_alone.unchanged and mixed.against_alone.top1_agreement == 1
    assert not mixed.against_uniform.unchanged
    assert mixed.overhead_ci_pct and set(mixed.phases) == {"prefill", "decode"}


def test_a_batch_that_gives_rows_to_the_wrong_adapters_is_caught(experiment, monkeypatch):
    from adapterbench.commands.serving import mixing

    by_row = mixing._by_row
    monkeypatch.setattr(mixing, "_by_row", lambda request, names: by_row(request, names[::-1]))
    result = run_here(experiment(adapter_counts=[2], batch_size=2), "serving")
    assert result.serving.mixed_batch.against_alone.unchanged is False
    assert any("outputs differ from those of each" in w for w in result.run_info.warnings)


def test_a_tie_that_rounding_tips_is_no_difference(experiment, monkeypatch):
    """After the tie at the second token, the mixed batch goes on with another text."""
    by_sample = Generating.by_sample

    def tipped(workload, model, request):
        is_mixed = "adapter_names" in request.arguments
        samples = [logits.clone() for logits in by_sample(workload, model, request)]
        for logits in samples:
            logits[1, :2] = torch.tensor([8.0, 8.0625] if is_mixed else [8.0625, 8.0])
            logits[2:] *= -1 if is_mixed else 1
        return samples

    monkeypatch.setattr(Generating, "by_sample", tipped)
    result = run_here(experiment(adapter_counts=[2], batch_size=2, dtype="bfloat16"), "serving")
    against_alone = result.serving.mixed_batch.against_alone
    assert (against_alone.unchanged, against_alone.top1_agreement) == (True, 0.5)
    assert not any("outputs differ" in warning for warning in result.run_info.warnings)


@pytest.mark.parametrize(
    ("adapter", "unsupported", "mixing"),
    [
        (IA3, {"hot_swap"}, "cannot mix IA3"),
        (PROMPT, {"hot_swap", "merge", "unmerge"}, "cannot mix PROMPT_TUNING"),
        (PREFIX, {"hot_swap", "merge", "unmerge"}, "cannot mix PREFIX_TUNING"),
        (DORA, {"hot_swap"}, "cannot mix DoRA"),
    ],
)
def test_what_a_method_lacks_is_skipped_with_the_reason(experiment, adapter, unsupported, mixing):
    result = run_here(experiment(adapter, adapter_counts=[1, 3]), "serving")
    one, three = result.serving.loaded
    assert one.size_per_adapter_mb == three.size_per_adapter_mb > 0
    assert three.decode.overhead_ci_pct and three.operations["switch"].time_ci
    assert set(skipped(three)) == unsupported
    assert all(own.time is None for own in three.operations.values() if own.skipped)
    screen = screen_of(result)
    assert mixing in screen and all(reason in screen for reason in skipped(three).values())


def test_adapters_that_rewrite_the_base_cannot_share_it(experiment):
    folder = experiment(LORA | {"init_lora_weights": "pissa"}, adapter_counts=[1, 2])
    one, two = run_here(folder, "serving").serving.loaded
    assert "rewrites weights that all adapters would share" in two.skipped
    assert set(skipped(one)) == {"load"}


def test_a_quantized_base_is_left_as_it_was(experiment):
    found = run_here(experiment(use_4bit=True, adapter_counts=[2]), "serving").serving
    assert found.loaded[0].operations["unmerge"].time and found.mixed_batch.against_alone.unchanged


@pytest.mark.parametrize("batch", [1, 2])
def test_merging_pays_from_its_cost_over_the_saving(experiment, monkeypatch, batch):
    from peft import PeftModel

    from adapterbench.engines.transformers.passes import bench

    clock, tick = tick_in()
    tick(merging := torch.nn.Identity(), 20.1)
    for name in ("merge_adapter", "unmerge_adapter"):
        real = getattr(PeftModel, name)
        monkeypatch.setattr(PeftModel, name, lambda model, real=real: merging(real(model)))
    monkeypatch.setattr(bench, "SHORTEST_TURN_S", 0)
    monkeypatch.setattr(bench, "InProcess", lambda _: InProcess(clock=clock))
    build_arms = bench._build_arms

    def with_costs(*arguments):
        arms = build_arms(*arguments)
        for name, module in (pair for arm in arms for pair in arm.model.named_modules()):
            if seconds := 8 if name.endswith("lm_head") else name.endswith("A.default") * 0.5:
                tick(module, seconds)
        return arms

    monkeypatch.setattr(bench, "_build_arms", with_costs)
    folder = experiment(adapter_counts=[1], batch_size=batch)
    found = run_here(folder, "serving").serving
    assert found.loaded[0].decode.overhead_pct == pytest.approx(25, abs=0.01)
    assert found.merging.saved_time == pytest.approx(2 / batch, rel=1e-4)
    assert found.loaded[0].merge_pays_from.volume == 10 * batch + 1
    assert found.loaded[0].merge_and_unmerge_pay_from.volume == 20 * batch + 1
    assert found.mixed_batch.skipped == "it takes two or more loaded adapters"


@given(st.floats(1e-4, 10), st.floats(-0.01, 0.01), st.floats(1e-6, 0.01))
def test_a_break_even_lies_within_its_range_and_is_open_where_nothing_may_be_saved(
    cost, saved, doubt
):
    saved = round(saved, 6)
    merge = Duration(time=cost, time_ci=(cost / 2, cost * 2))
    merging = Merging(saved_time=saved, saved_time_ci=(saved - doubt, saved + doubt))
    found = break_even([merge], merging)
    assert (found is None) == (saved <= 0)
    if found:
        assert 1 <= found.low <= found.volume <= (found.high or found.volume)
        assert (found.high is None) == (saved <= doubt)


@pytest.mark.parametrize("counts", ["0", "1,many", "", "5000", "-1"])
def test_bad_counts_name_the_flag(experiment, cli, counts):
    done = cli("serving", experiment(), f"--adapters={counts}")
    assert done.code == 2 and "--adapters: adapter_counts" in done.err
