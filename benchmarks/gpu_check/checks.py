"""The checks. Each runs the product in the suite, and holds its figures against what is known."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from benchmarks.gpu_check.suite import Suite
from benchmarks.harness import overhead_text
from benchmarks.planted_peft import LORA_LAYER, commit_each, copy_peft, scaling_the_update


@dataclass(frozen=True)
class Finding:
    figures: str
    is_right: bool = True
    times_are_right: bool | None = None
    """What depends on the times, which is not judged on the pretend GPU."""


class LeftOut(Exception):
    """This machine lacks what a check needs."""


Check = Callable[[Suite], Finding]
CHECKS: list[Check] = []


def check(function: Check) -> Check:
    CHECKS.append(function)
    return function


@check
def control(suite: Suite) -> Finding:
    arm = _arms(suite.first)["control"]
    return Finding(_overhead(arm), times_are_right=_holds_zero(arm))


@check
def merged(suite: Suite) -> Finding:
    base, arm = _arms(suite.first)["base"], _arms(suite.first)["merged"]
    figures = f"{_overhead(arm)}; {base['counts']['decode']['flops']:,} FLOPs a token"
    return Finding(figures, arm["counts"] == base["counts"], times_are_right=_holds_zero(arm))


@check
def planted_costs(suite: Suite) -> Finding:
    found = suite.run("calibrate", time_budget_s=2 * suite.budget_s)
    each = (f"{cost['planted_pct']:+.1f}%: {_overhead(cost)}" for cost in found["checks"])
    return Finding("; ".join(each), times_are_right=found["passed"])


@check
def step_against_run_pairing(suite: Suite) -> Finding:
    step, run = _arms(suite.first)["adapter"], _arms(suite.run(pairing="run"))["adapter"]
    figures = f"by step {_overhead(step)}, by run {_overhead(run)}"
    return Finding(
        figures, times_are_right=_overlap(step["overhead_ci_pct"], run["overhead_ci_pct"])
    )


@check
def peaks_against_a_plain_script(suite: Suite) -> Finding:
    pairs = _ours_and_plain(suite, ours="peak_accelerator_memory_mb", plain="peak_mb")
    each = (f"{arm} {ours:,.0f} against {plain:,.0f} MiB" for arm, (ours, plain) in pairs.items())
    return Finding("; ".join(each), _all_within(0.03, pairs))


@check
def times_against_a_plain_script(suite: Suite) -> Finding:
    """Two processes time at different moments, so this finds only a large error."""
    pairs = _ours_and_plain(suite, ours="total_time", plain="seconds")
    each = (f"{arm} {1e3 * a:,.0f} against {1e3 * b:,.0f} ms" for arm, (a, b) in pairs.items())
    return Finding("; ".join(each), times_are_right=_all_within(0.2, pairs))


@check
def four_bits(suite: Suite) -> Finding:
    arms = _arms(suite.run(use_4bit=True, arms=["adapter", "unquantized"]))
    packed, whole = arms["base"], arms["unquantized"]
    flops, whole_flops = (arm["counts"]["decode"]["flops"] for arm in (packed, whole))
    figures = (
        f"{packed['size_mb']:,.0f} of {whole['size_mb']:,.0f} MiB, {flops:,} of {whole_flops:,} "
        f"FLOPs; the adapter {_overhead(arms['adapter'])}"
    )
    return Finding(figures, packed["size_mb"] < whole["size_mb"] and flops == whole_flops)


@check
def energy(suite: Suite) -> Finding:
    _require_a_card(suite, "has no energy counter")
    result = suite.run(energy="measure", energy_rounds=2, energy_block_s=2, arms=["adapter"])
    found = result["generation_info"]["energy"]
    if not found["source"]:
        return Finding(found["reason"], is_right=False)
    base, adapter = found["arms"]["base"]["joules"], found["arms"]["adapter"]["joules"]
    return Finding(f"a generation takes {base:.3g} J, and {adapter:.3g} J with the LoRA", base > 0)


@check
def answers(suite: Suite) -> Finding:
    result = suite.run_on_labels(suite.labellers / "good")
    return _marks_against_plain(suite, result)


@check
def measure(suite: Suite) -> Finding:
    return _marks_against_plain(suite, _plain_labeller(suite)["measured"])


@check
def compare_times(suite: Suite) -> Finding:
    dora = suite.command("compare", "experiments/lora", "experiments/dora")["candidates"][1]
    change = overhead_text(dora, "change")
    return Finding(f"DoRA against LoRA {change}", times_are_right=dora["verdict"] == "slower")


@check
def compare_answers(suite: Suite) -> Finding:
    found = suite.run_on_labels("compare", suite.labellers / "worse", suite.labellers / "good")
    each = (f"{one['name']} {one['exact_match']:.0%} right" for one in found["candidates"])
    return Finding(f"{', '.join(each)}; it chose {found['choice']}", found["choice"] == "good")


@check
def ship_merged(suite: Suite) -> Finding:
    return _written_against_measured(suite, "merged")


@check
def ship_in_four_bits(suite: Suite) -> Finding:
    return _written_against_measured(suite, "merged-4bit", dtype="bfloat16")


@check
def ship_as_gguf(suite: Suite) -> Finding:
    """A fresh llama-server answers from the written file before `ship` keeps it."""
    _require_llama_cpp()
    form = _shipped(suite, "gguf-q8_0")
    return Finding(f"written, and {form['exact_match']:.0%} right", form["exact_match"] == 1)


@check
def explain(suite: Suite) -> Finding:
    found = suite.run("explain")
    phases = found["explanation"]["phases"]
    bounds = ", ".join(f"{name} is bound by {phase['bound']}" for name, phase in phases.items())
    return Finding(f"{_overhead(_arms(found)['adapter'])}; {bounds}", is_right=bool(phases))


@check
def serving(suite: Suite) -> Finding:
    found = suite.run("serving", adapter_counts=[1, 4], time_budget_s=suite.budget_s / 2)["serving"]
    mixed = found["mixed_batch"]
    is_equal = mixed["against_alone"]["unchanged"]
    figures = f"a mixed batch {_overhead(mixed)}, with {'equal' if is_equal else 'other'} outputs"
    return Finding(figures, len(found["loaded"]) == 2 and is_equal)


@check
def versions(suite: Suite) -> Finding:
    same = suite.run("versions", f"--old={copy_peft(suite.top / 'same')}")["experiments"][0]
    figures = f"PEFT against itself {overhead_text(same, 'change')}"
    return Finding(figures, bool(same["outputs_equal"]), times_are_right=not same["regression"])


@check
def bisect(suite: Suite) -> Finding:
    history = copy_peft(suite.top / "history")
    good, bad = commit_each(history, [{LORA_LAYER: scaling_the_update(1.5)}])
    ends = [f"--repo={history}", f"--good={good}", f"--bad={bad}"]
    found = suite.run("bisect", *ends, "--by=output", model_id="shallow")
    return Finding(found["reason"] or "it named the planted commit", found["commit"] == bad)


@check
def training_and_fit(suite: Suite) -> Finding:
    return _fit_against_training(suite)


@check
def attention_in_float32(suite: Suite) -> Finding:
    length = 4 * suite.prompt_tokens
    return _fit_against_training(suite, model_id="shallow", dtype="float32", sequence_length=length)


@check
def qlora(suite: Suite) -> Finding:
    # Paged memory needs CUDA's own library.
    optimizer = "adamw" if suite.is_pretend else "paged_adamw_8bit"
    recipe = {"use_4bit": True, "dtype": "bfloat16", "optimizer": optimizer}
    return _fit_against_training(suite, model_id="shallow", **recipe)


@check
def llama_cpp(suite: Suite) -> Finding:
    _require_llama_cpp()
    base = {"model_id": str(suite.labellers / "base"), "random_weights": False}
    found = suite.run(engine="llama.cpp", arms=["control"], prompt_tokens=64, **base)
    arm, hardware = _arms(found)["control"], found["run_info"]["hardware"]
    figures = f"a control {_overhead(arm)} on {hardware['accelerator_type']}"
    return Finding(figures, hardware["num_accelerators"] <= 1, times_are_right=_holds_zero(arm))


@check
def static_cache(suite: Suite) -> Finding:
    _require_a_card(suite, "has no CUDA graphs")
    found = suite.run(model_id="shallow", cache_implementation="static", arms=["control"])
    arm = _arms(found)["control"]
    return Finding(f"a control {_overhead(arm)}", times_are_right=_holds_zero(arm))


@check
def torch_compile(suite: Suite) -> Finding:
    _require_a_card(suite, "has no Triton")
    arm = _arms(suite.run(model_id="shallow", torch_compile=True, arms=["adapter"]))["adapter"]
    graphs = arm["compile"]["graphs"]
    return Finding(f"{graphs} graphs; {_overhead(arm)}", graphs > 0)


def _require_a_card(suite: Suite, lack: str) -> None:
    if not suite.has_card:
        raise LeftOut(f"the pretend GPU {lack}" if suite.is_pretend else "there is no CUDA device")


def _require_llama_cpp() -> None:
    if not shutil.which("llama-server"):
        raise LeftOut("there is no llama-server on PATH")


@cache
def _plain_generation(suite: Suite) -> Any:
    if not suite.has_cuda:
        raise LeftOut("there is no CUDA device")
    return suite.plain("generation", suite.top / "model", suite.prompt_tokens, suite.new_tokens)


@cache
def _plain_labeller(suite: Suite) -> Any:
    return suite.plain("labeller", suite.labellers)


def _ours_and_plain(suite: Suite, ours: str, plain: str) -> dict[str, tuple[float, float]]:
    """Returns one figure by arm, from a run and from a plain script. Each has its own key."""
    by_arm = _plain_generation(suite)
    return {arm: (_arms(suite.first)[arm][ours], found[plain]) for arm, found in by_arm.items()}


def _all_within(share: float, pairs: dict[str, tuple[float, float]]) -> bool:
    return all(abs(ours / plain - 1) < share for ours, plain in pairs.values())


def _marks_against_plain(suite: Suite, result: Any) -> Finding:
    if error := result["run_info"]["error"]:
        raise RuntimeError(error)
    ours = result["generation_info"]["matches"]["correct"]["adapter"]
    plain = _plain_labeller(suite)["marks"]
    figures = f"{sum(ours)} of {len(ours)} right, and {sum(plain)} by a plain script"
    return Finding(figures, ours == plain and all(plain))


def _shipped(suite: Suite, name: str, **settings: Any) -> Any:
    """Writes a form into a folder of its name, and returns its figures."""
    flags = [f"--write={suite.top / name}", f"--form={name}"]
    found = suite.run_on_labels("ship", suite.labellers / "good", *flags, **settings)
    if found["write_error"]:
        raise RuntimeError(found["write_error"])
    return next(form for form in found["forms"] if form["name"] == name)


def _written_against_measured(suite: Suite, name: str, **settings: Any) -> Finding:
    measured = _shipped(suite, name, **settings)["exact_match"]
    marks = suite.plain("written", suite.top / name)
    loaded = sum(marks) / len(marks)
    figures = f"{measured:.0%} right as measured, and {loaded:.0%} by its README's lines"
    return Finding(figures, measured > 0.9 and abs(loaded - measured) < 1e-4)


def _fit_against_training(suite: Suite, **settings: Any) -> Finding:
    """The control must also weigh what the adapter does, which came first."""
    brief = {"time_budget_s": suite.budget_s / 2, "arms": ["control"]}
    arms = suite.run("training", **brief, **settings)["training"]["arms"]
    measured, control = arms["adapter"]["peak_memory_mb"], arms["control"]["peak_memory_mb"]
    parts = suite.run("fit", **settings)["training"]["parts"]
    tensors = sum(parts.values()) - parts.get("context", 0) - parts.get("allocator_reserve", 0)
    figures = f"fit says {tensors:,.0f} of {measured:,.0f} MiB; the control {control:,.0f}"
    return Finding(figures, abs(tensors / measured - 1) < 0.1 and abs(control - measured) < 8)


def _arms(result: Any) -> Any:
    return result["generation_info"]["arms"]


def _overhead(arm: Any) -> str:
    return overhead_text(arm)


def _holds_zero(arm: Any) -> bool:
    return _overlap(arm["overhead_ci_pct"], [0, 0])


def _overlap(one: Sequence[float] | None, other: Sequence[float] | None) -> bool:
    """A run that was too short for an interval shows nothing, and so does not pass."""
    if one is None or other is None:
        return False
    return max(one[0], other[0]) <= min(one[1], other[1])
