"""What a run on this machine would record of it, learnt without loading a model."""

from collections.abc import Iterable
from dataclasses import dataclass

from adapterbench.runner.lock import device_lock
from adapterbench.runner.supervisor import supervise
from adapterbench.schema.result import BenchmarkResult, Hardware
from adapterbench.storage.fingerprint import measuring_packages
from adapterbench.storage.provenance import describe_packages

Choice = tuple[str, int | None]
"""The settings `device` and `num_threads`."""

_TIMEOUT_S = 300
# A run records the GPUs that its model landed on, which may be fewer than there are.
_MAY_DIFFER = {"ram_mb", "num_accelerators", "accelerator_memory_mb"}


@dataclass(frozen=True)
class Machine:
    hardware: Hardware
    packages: dict[str, str | None]

    def could_have_made(self, result: BenchmarkResult) -> bool:
        own, other = self.hardware, result.run_info.hardware
        return (
            own.model_dump(exclude=_MAY_DIFFER) == other.model_dump(exclude=_MAY_DIFFER)
            and (other.num_accelerators or 0) <= (own.num_accelerators or 0)
            and measuring_packages(result.meta_info.package_info)
            == measuring_packages(self.packages)
        )


def describe_machine(choice: Choice) -> Iterable[Machine]:
    """Nothing, if the machine lacks the device."""
    events: list[object] = []
    # Importing torch would disturb a run that is being timed.
    with device_lock(choice[0], events.append):
        supervise(
            "adapterbench.worker.devices:report_hardware", choice, events.append, False, _TIMEOUT_S
        )
    return [Machine(e, describe_packages()) for e in events if isinstance(e, Hardware)]
