"""`compare` runs the passes of an ordinary run, once it is sure of equal work."""

from adapterbench.errors import InputError
from adapterbench.experiment import Experiment
from adapterbench.schema.messages import Event, Report, Skipped
from adapterbench.worker.passes import run_passes
from adapterbench.worker.passes.bench import set_up
from adapterbench.worker.passes.isolation import load_and_weigh
from adapterbench.worker.passes.training import measure_training


def compare(experiment: Experiment, report: Report) -> None:
    if experiment.settings.served:
        from adapterbench.worker.passes.served import measure_in_server

        measure_in_server(experiment, report)
        return
    if experiment.trains:
        measure_training(experiment, report)
        return
    reasons = [arm.skipped for arm in experiment.arms if arm.skipped]

    def noting_failures(event: Event) -> None:
        if isinstance(event, Skipped):
            reasons.append(event.skipped)
        report(event)

    loaded, apart = load_and_weigh(experiment, report)
    with set_up(experiment, noting_failures, loaded=loaded) as bench:
        if len(bench.arms) == 1:
            raise InputError("\n".join(["No candidate could be built.", *dict.fromkeys(reasons)]))
        for arm in bench.arms:
            if arm.spec.adapter and not bench.workload.reads_alike(arm.spec.adapter):
                raise InputError(
                    f"The candidates do different work: the tokenizer or chat template of "
                    f"{arm.name} gives the prompts other tokens than another's. Compare them apart."
                )
        run_passes(bench, apart, report)
