"""`explain`: times the adapter beside its remedies, and only then looks inside it."""

from dataclasses import replace

from adapterbench.events import Report
from adapterbench.experiment import Experiment
from adapterbench.measure.bench import set_up
from adapterbench.measure.memory import measure_memory
from adapterbench.measure.quality import compare_outputs
from adapterbench.measure.timing import time_in_lockstep, warm_up
from adapterbench.studies.counting import count_work
from adapterbench.studies.profiling import profile_operators
from adapterbench.studies.remedies import build_remedies
from adapterbench.studies.sites import choose_sites
from adapterbench.studies.stopwatch import time_sites
from adapterbench.studies.trials import adapter_arm, plan_for


def explain(experiment: Experiment, report: Report) -> None:
    settings = experiment.settings
    with set_up(experiment, report, may_compile=False) as bench:
        everything = replace(bench, arms=[*bench.arms, *build_remedies(bench, report)])
        measure_memory(everything.arms, bench.requests, bench.device, report)
        warm_up(everything, settings.warmup_runs - 1, report)
        time_in_lockstep(everything, plan_for(everything), report)
        compare_outputs(everything, report)

        pair = replace(bench, arms=[bench.arms[0], adapter_arm(bench)])
        report(sites := choose_sites(pair))
        time_sites(pair, sites.names, report)
        steps = count_work(pair, sites.names, report)
        profile_operators(pair, sites.names, steps, report)
