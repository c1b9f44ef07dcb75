"""The charts of `training`."""

from collections.abc import Iterator

from adapterbench.schema.result import Result
from adapterbench.views.document import Figure
from adapterbench.views.report.parts_chart import parts_chart


def charts(result: Result) -> Iterator[Figure]:
    arms = result.training.arms if result.training else {}
    times = {
        name: {phase: 1000 * figures.time for phase, figures in arm.phases.items()}
        for name, arm in arms.items()
        if arm.phases
    }
    if times:
        yield "Where does a step's time go?", "One optimizer step.", parts_chart(times, "ms")
    if sizes := {name: arm.memory for name, arm in arms.items() if arm.memory}:
        yield "What fills the memory?", "The peak of tensors.", parts_chart(sizes, "MiB")
