"""For each task's shipped experiment: a control, and a copy with a cost planted inside one part."""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from adapterbench.analysis.figures import generation_info
from adapterbench.engines.transformers.arms import Arm
from adapterbench.engines.transformers.passes.bench import set_up
from adapterbench.engines.transformers.passes.timing import time_in_lockstep, time_once
from adapterbench.experiment.arms import ArmSpec
from adapterbench.experiment.loading import load_one
from adapterbench.schema.events import Measurements
from adapterbench.settings.layers import Layer
from adapterbench.stats.samples import BASE
from adapterbench.views.text import change_text
from adapterbench.worker.timing.turns import Request, StepCallbacks
from benchmarks.common import ROOT, print_table

SHARE = 0.1
PARTS = {
    "smolvlm-r8": ("model.vision_model.post_layernorm", "vision"),
    "small-diffusion-r8": ("conv_out", "denoising"),
    "flan-t5-r8": ("encoder.final_layer_norm", "encoder"),
    "whisper-r8": ("model.encoder.layer_norm", "encoder"),
    "distilbert-r8": ("embeddings", "forward"),
}


def plant_inside(control: Arm, module: str, delay: Callable[[Request], None]) -> Arm:
    """The cost lies in the model itself, and so knows nothing of how phases are marked."""

    def run(model: Any, request: Request, callbacks: StepCallbacks) -> Any:
        with model.get_submodule(module).register_forward_hook(lambda *_: delay(request)):
            return control.run(model, request, callbacks)

    return replace(control, spec=ArmSpec("planted"), run=run)


def measure(name: str, budget: float) -> list[list[str]]:
    module, phase = PARTS[name]
    short = {"arms": ["control"], "time_budget_s": budget, "num_inference_runs": 100}
    short |= {"max_new_tokens": 4, "batch_sizes": None}
    experiment = load_one(ROOT / "experiments" / "lora" / name, [Layer("benchmark", short)])
    measured, costs = Measurements(), dict[str, float]()

    def spin(request: Request) -> None:
        until = time.perf_counter() + costs[request.category]
        while time.perf_counter() < until:
            pass

    with set_up(experiment, measured.add) as bench:
        for category, group in bench.requests.items():
            steps = time_once(replace(bench, arms=bench.arms[:1]), group[0])[0].times[phase][BASE]
            costs[category] = SHARE * sum(map(sum, steps)) / len(steps)
        bench = replace(bench, arms=[*bench.arms, plant_inside(bench.arms[0], module, spin)])
        time_in_lockstep(bench, measured.add)
    specs = [arm.spec for arm in bench.arms]
    arms = generation_info(replace(experiment, study_arms=specs), measured).arms
    bases = {
        category: figures.phases[phase] for category, figures in arms[BASE].by_category.items()
    }
    planted = [100 * costs[c] * (base.steps or 0) / (base.time or 1) for c, base in bases.items()]
    control = change_text(arms["control"].overhead)
    return [
        [
            *((experiment.settings.task, control) if not index else ("", "")),
            part,
            f"{sum(planted) / len(planted):+.1f}%" if part == phase else "0",
            change_text(found.overhead),
        ]
        for index, (part, found) in enumerate(arms["planted"].phases.items())
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(PARTS))
    parser.add_argument("--budget", type=float, default=30, help="Seconds of timing for each.")
    parser.add_argument("--runs", type=int, default=1)
    options = parser.parse_args()
    rows = (row for name in options.names * options.runs for row in measure(name, options.budget))
    print_table(["Task", "Control", "Phase", "Planted", "Found"], rows)


if __name__ == "__main__":
    main()
