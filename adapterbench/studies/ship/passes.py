"""The worker of `ship`: times and scores the forms, as many at once as fit in memory."""

import gc
from collections.abc import Sequence
from dataclasses import replace

from adapterbench.experiment import Experiment
from adapterbench.experiment.arms import ArmSpec
from adapterbench.schema.messages import Event, Forecast, Note, Report
from adapterbench.studies.ship.gguf import measure_gguf_forms
from adapterbench.worker.passes import memory_and_warm_up
from adapterbench.worker.passes.answers import measure_answers
from adapterbench.worker.passes.bench import Bench, Loaded, set_up
from adapterbench.worker.passes.counts import count_steps
from adapterbench.worker.passes.isolation import load_and_weigh
from adapterbench.worker.passes.quality import compare_outputs
from adapterbench.worker.passes.timing import time_in_lockstep
from adapterbench.worker.tensors import count_parameters
from adapterbench.worker.workloads.interface import Workload

# The most memory that a form's own weights take, by its transform, and the most that building a
# form takes for a moment. All are multiples of the size of the unquantized base.
_HELD = {"cut_to_rank": 0.05, "as_lora": 0.05, "merged_unquantized": 1, "merged_dequantized": 1}
_HELD_IF_QUANTIZED = 0.5
_NEEDED_TO_BUILD = 2

_USABLE_SHARE_OF_FREE_MEMORY = 0.8
_FEW_PROMPTS = 3


def ship(experiment: Experiment, to_parent: Report) -> None:
    def report(event: Event) -> None:
        """Leaves out forecasts: timing is too small a part of this study to predict the wait."""
        if not isinstance(event, Forecast):
            to_parent(event)

    loaded, apart = load_and_weigh(experiment, report)
    base, adapter, *forms = experiment.arms
    groups = _groups(forms, loaded.workload)
    if len(groups) > 1:
        cause = "The forms do not fit in memory together"
        report(Note(f"{cause}, so they ran in {len(groups)} groups, each with the base."))
    for group in groups:
        _measure(replace(experiment, study_arms=[base, adapter, *group]), loaded, apart, report)
    if experiment.options["gguf"]:
        # This comes last, so the adapter may be merged into the base's own weights.
        gc.collect()
        loaded.workload.experiment = experiment
        with set_up(experiment, lambda event: None, only=adapter, loaded=loaded) as bench:
            measure_gguf_forms(bench, report)


def _measure(group: Experiment, loaded: Loaded, apart: Sequence[Event], report: Report) -> None:
    loaded.workload.experiment = group
    with set_up(group, report, loaded=loaded) as bench:
        memory_and_warm_up(bench, apart, report)
        count_steps(bench, report)
        time_in_lockstep(bench, report)
        compare_outputs(with_prompts_to_compare(bench), report)
        measure_answers(bench, report)


def with_prompts_to_compare(bench: Bench) -> Bench:
    """Returns the bench with only a few prompts, if there are answers to judge quality by.

    A few are enough to see whether an output moved.
    """
    if not bench.experiment.examples:
        return bench
    few = {name: inputs[:_FEW_PROMPTS] for name, inputs in bench.requests.items()}
    return replace(bench, requests=few)


def _groups(forms: Sequence[ArmSpec], workload: Workload) -> list[list[ArmSpec]]:
    """Splits the forms, in order, into groups that should fit in memory beside the base."""
    base = workload.model
    base_bytes = count_parameters(base.parameters()) * next(base.parameters()).element_size()
    usable_bytes = _USABLE_SHARE_OF_FREE_MEMORY * workload.device.free_bytes()
    room = usable_bytes / base_bytes - _NEEDED_TO_BUILD
    groups: list[list[ArmSpec]] = [[]]
    for form in forms:
        held = sum(_HELD.get(f.transform or "", _HELD_IF_QUANTIZED) for f in [*groups[-1], form])
        if groups[-1] and held > room:
            groups.append([])
        groups[-1].append(form)
    return groups
