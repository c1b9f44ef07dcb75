"""Plants a cost in every v_proj of the default experiment's adapter, and asks `explain` for it."""

import argparse
import time
from dataclasses import replace
from statistics import fmean

from adapterbench.commands.explain.attribution import Attribution, by_type
from adapterbench.commands.explain.events import ATTRIBUTION, whole_and_inside
from adapterbench.commands.explain.instrumentation import choose_modules
from adapterbench.commands.explain.passes import time_modules
from adapterbench.engines.transformers.passes.bench import set_up
from adapterbench.engines.transformers.passes.timing import warm_up
from adapterbench.experiment.loading import load_one
from adapterbench.schema.events import Measurements
from adapterbench.settings.layers import Layer
from adapterbench.stats.samples import BASE, DECODE, PREFILL
from benchmarks.common import DEFAULT_EXPERIMENT, print_table

TARGET = "v_proj"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--microseconds", type=float, default=100, help="For each call.")
    parser.add_argument("--budget", type=float, default=140, help="Half of it is spent.")
    options = parser.parse_args()

    def spin(*_: object) -> None:
        until = time.perf_counter() + options.microseconds / 1e6
        while time.perf_counter() < until:
            pass

    given = Layer("benchmark", {"arms": ["adapter"], "time_budget_s": options.budget})
    measured = Measurements()
    with set_up(load_one(DEFAULT_EXPERIMENT, [given]), measured.add) as bench:
        clean, names = bench.subject, choose_modules(bench).names
        # The clean adapter gets a hook too, since a hook has a cost of its own.
        arms = {"adapter": lambda *_: None, "planted": spin}
        for name, hook in arms.items():
            arm = replace(clean.copy(), spec=replace(clean.spec, name=name))
            for path, module in arm.model.named_modules():
                if path.endswith(TARGET):
                    module.register_forward_hook(hook)
            bench = replace(bench, arms=[*(a for a in bench.arms if a.name != name), arm])
        warm_up(bench, 1, measured.add)
        time_modules(bench, names, measured.add)

    passes, rows = whole_and_inside(measured.timed(ATTRIBUTION)), []
    for phase in (PREFILL, DECODE):
        before, after = (Attribution(*passes, [phase], arm) for arm in arms)
        steps = len(passes[0][0].times[phase][BASE])
        for kind, modules in by_type(names).items():
            seconds = steps * len(modules) * options.microseconds / 1e6 * (kind == TARGET)
            planted = fmean(100 * seconds / base for base in after.base_times().values())
            old, new = before.part(modules), after.part(modules)
            assert old and new
            found = new.value - old.value
            error = f"{found / planted - 1:+.0%}" if planted else ""
            rows.append([phase, kind, *(f"{v:.2f}" for v in (old.value, planted, found)), error])
    print_table(["Phase", "Type", "LoRA's own", "Planted", "Found", "Error"], rows)


if __name__ == "__main__":
    main()
