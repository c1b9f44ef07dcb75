import itertools
import socket
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import result_of, run_here, screen_of

from adapterbench import InputError
from adapterbench.engines.transformers.passes import measure, meters
from adapterbench.engines.transformers.passes.meters import Counters, open_meter
from adapterbench.experiment.loading import load_one
from adapterbench.schema.events import Measurements
from adapterbench.stats.energy import Window, energy_overhead, sound_part
from adapterbench.worker.devices import Device
from adapterbench.worker.timing.turns import StepCallbacks

QUICK = {"prompts": {"a": ["Hello"]}, "energy_rounds": 3, "energy_block_s": 1, "quality": False}


@pytest.fixture
def metered(experiment, monkeypatch):
    """A run on a machine whose clock moves 2 s in prefill and 1 s a later token.

    The adapter takes half as long again. `counters` gets the clock.
    """

    def run(counters, **params):
        now = [0.0]

        def clock():
            now[0] += 1e-7
            return now[0]

        class Ticking(StepCallbacks):
            def __init__(self, callbacks, factor):
                self.callbacks, self.factor = callbacks, factor

            def end_step(self, phase):
                now[0] += self.factor * (2 if phase == "prefill" else 1)
                self.callbacks.end_step(phase)

        def ticking(arm):
            factor = 1.5 if arm.name == "adapter" else 1
            return replace(
                arm, run=lambda m, r, callbacks: arm.run(m, r, Ticking(callbacks, factor))
            )

        def slow(method):
            def call(*arguments):
                now[0] += 4
                return method(*arguments)

            return call

        from adapterbench.engines.transformers.passes.bench import _build_arms
        from adapterbench.engines.transformers.tasks.generating import Generating
        from adapterbench.experiment.sources import Sources

        own = load_one(experiment(**QUICK | {"energy": "measure"} | params))
        monkeypatch.setattr(Sources, "prompts", slow(Sources.prompts))
        monkeypatch.setattr(Generating, "requests", slow(Generating.requests))
        bench = "adapterbench.engines.transformers.passes.bench"
        monkeypatch.setattr(f"{bench}._build_arms", lambda *a: list(map(ticking, _build_arms(*a))))
        monkeypatch.setattr(f"{bench}.open_meter", lambda _, d: Counters(d, counters(clock), clock))
        measure(own, (measured := Measurements()).add)
        return result_of(own, measured)

    return run


def denied():
    raise PermissionError("denied")


def test_counters_of_known_power(metered):
    watts = {"cpu": 30, "dram": 10}
    result = metered(
        lambda clock: {name: lambda own=own: own * clock() for name, own in watts.items()},
        num_beams=2,
        batch_size=3,
    )
    info, close = result.generation_info, lambda value: pytest.approx(value, rel=1e-3)
    base, adapter = info.energy.arms["base"], info.energy.arms["adapter"]
    assert (info.energy.source, info.energy.reason) == ("measured", None)
    assert (base.joules, base.kwh, adapter.joules) == close((200, 200 / 3.6e6, 300))
    assert [part.joules for part in base.by_component.values()] == close([150, 50])
    assert base.per_kwh == close(3 * 4 / base.kwh)
    assert adapter.overhead_ci_pct[0] < 50 == close(adapter.overhead_pct)
    assert info.energy.arms["merged"].verdict == "same"
    stages = {name: stage.energy for name, stage in info.stages.items()}
    assert (stages["prefill"].joules, stages["decode"].joules) == close((120, 180))
    assert stages["decode"].per_kwh * stages["decode"].kwh == close(3 * 2 * 3)
    assert (stages["load_dataset"].joules, stages["preprocess_dataset"].joules) == close((160, 160))
    assert (stages["load_model"].joules, "too brief" in stages["load_model"].reason) == (None, True)
    assert "estimate" not in screen_of(result)


@pytest.mark.parametrize(
    ("counter", "why"), [(lambda: 7.0, "stood still"), (denied, "Run as root")]
)
def test_a_frozen_or_unreadable_counter_gives_no_figure(metered, counter, why):
    result = metered(lambda clock: {"cpu": counter, "dram": clock})
    energy = result.generation_info.energy
    assert (energy.source, energy.arms, why in energy.reason) == (None, {}, True)
    assert all(stage.energy is None for stage in result.generation_info.stages.values())
    assert any(energy.reason in warning for warning in result.run_info.warnings)


def test_a_frozen_side_counter_is_left_out_and_one_token_has_no_decode(metered):
    info = metered(
        lambda clock: {"cpu": clock, "dram": lambda: 0}, max_new_tokens=1
    ).generation_info
    assert list(info.energy.arms["base"].by_component) == ["cpu"]
    assert "dram counter stood still" in info.energy.reason
    assert "decode" not in info.stages


readings = st.floats(allow_infinity=True) | st.sampled_from([0.0, 5.0, 9.0, -262143.0, 262143.0])


@given(st.lists(st.tuples(readings, readings, readings, readings), min_size=1, max_size=6))
def test_whatever_the_counters_say_nothing_kept_is_negative_or_zero(values):
    rounds = [
        {"base": Window(1, {"cpu": a, "dram": b}), "arm": Window(1, {"cpu": c, "dram": d})}
        for a, b, c, d in values
    ]
    components, kept = sound_part(rounds)
    for one, block, name in itertools.product(kept, ("base", "arm"), components):
        assert 0 < one[block].joules[name] < 1e5


def test_the_energy_interval_holds():
    rng, held = np.random.default_rng(0), 0
    for _ in range(300):
        joules = np.exp(rng.normal(0, 0.1, (5, 1)) + rng.normal(0, 0.05, (5, 2))) * [100, 110]
        rounds = [{"base": Window(1, {"cpu": a}), "arm": Window(1, {"cpu": b})} for a, b in joules]
        low, high = energy_overhead(rounds, "arm", "base", ["cpu"]).interval()
        held += low < 10 < high
    assert held >= 0.92 * 300


def test_zeus_reads_rapl_files(tmp_path, monkeypatch):
    from zeus.device import cpu
    from zeus.device.cpu import rapl

    package = tmp_path / "rapl/intel-rapl:0"
    for folder, name in ((package, "package-0"), (package / "intel-rapl:0:0", "dram")):
        folder.mkdir(parents=True)
        for file, text in {"name": name, "energy_uj": 10**6, "max_energy_range_uj": 10**12}.items():
            (folder / file).write_text(str(text))
    monkeypatch.setattr(rapl, "RAPL_DIR", str(package.parent))
    monkeypatch.setattr(rapl, "rapl_is_available", lambda: True)
    monkeypatch.setattr(rapl.RAPLFile, "wraparound_tracker", Unwrapped())
    monkeypatch.setattr(cpu, "_cpus", rapl.RAPLCPUs())
    with open_meter("measure", Device()).window() as window:
        (package / "energy_uj").write_text(str(6 * 10**6))
    assert window.joules == {"cpu": 5, "dram": 0}


class Unwrapped:
    """In place of the process that watches the counter."""

    def get_num_wraparounds(self):
        return 0


def test_measuring_for_real_gives_figures_or_a_reason(experiment):
    energy = run_here(
        experiment(**QUICK, energy="measure", arms=["adapter"])
    ).generation_info.energy
    assert energy.arms["base"].joules > 0 if energy.source else "estimate" in energy.reason


@pytest.mark.slow
def test_an_estimate_is_labelled_and_attempts_no_connection(experiment, monkeypatch, suite, cli):
    attempts = []

    def refuse(*arguments, **_):
        attempts.append(arguments)
        raise OSError

    for owner, name in (
        (socket.socket, "connect"),
        (socket.socket, "connect_ex"),
        (socket, "getaddrinfo"),
    ):
        monkeypatch.setattr(owner, name, refuse)
    config = "[codecarbon]\nemissions_endpoint=http://127.0.0.1:9\nelectricitymaps_api_token=a\n"
    (suite / ".codecarbon.config").write_text(config)
    options = QUICK | {"energy": "estimate", "energy_rounds": 2, "arms": ["adapter"]}
    result = run_here(experiment(**options))
    energy = result.generation_info.energy
    assert (attempts, energy.source, energy.arms["adapter"].joules > 0) == ([], "estimated", True)
    assert not list(suite.glob("*.csv"))
    assert "Joules a run, estimated" in screen_of(result)
    result.save("new/a.json")
    (suite / "old").mkdir()
    assert "Joules, estimated" in cli("diff", "old", "new").out
    for name, label in (("r.md", "Energy, estimated"), ("r.csv", "estimated_joules")):
        cli("report", "new", "-o", name)
        assert label in (suite / name).read_text()


@pytest.mark.parametrize("mode", ["measure", "estimate"])
def test_a_missing_extra_names_its_command(monkeypatch, mode):
    monkeypatch.setattr(meters, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"pip install '\.\[energy\]'"):
        open_meter(mode, Device())
