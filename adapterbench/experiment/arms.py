"""An arm is one of the models under comparison. Here it is data; the worker builds it."""

from dataclasses import dataclass, replace
from typing import Any, Self

from adapterbench.experiment.adapter import AdapterSpec
from adapterbench.settings.config import BenchmarkConfig
from adapterbench.settings.forms import Transform, form_named

ADAPTER = "adapter"
FULL = "full"
"""The arm that trains all the weights of the base, with no adapter."""
LORA_OFF, LORA_OFF_AGAIN = "lora-off", "lora-off-again"
"""The arms that run the base in servers of their own, which have no adapter."""
NEED_AN_ADAPTER = (ADAPTER, "merged")


@dataclass(frozen=True)
class ArmSpec:
    name: str
    adapter: AdapterSpec | None = None
    autocast_adapter_dtype: bool = True
    transform: Transform | None = None
    arguments: tuple[int, ...] = ()
    """The arguments of the transform."""
    compiled: bool = False
    peft: str | None = None
    """The folder that holds the copy of PEFT that builds and runs it, if not the installed one."""
    form_of: str | None = None
    """The arm that this is another form of, and whose output it should keep."""
    optional: bool = False
    """If it cannot be built or run, it is skipped and the other arms go on."""
    deferred: bool = False
    """Whether its study builds it, once the other arms are ready."""
    skipped: str | None = None
    """Why it will not run, where that is known beforehand."""
    member: str | None = None
    """The experiment that it belongs to, where several of a suite are timed together."""

    @property
    def own_name(self) -> str:
        """The arm's name within its own experiment, without the member's prefix."""
        return self.name.removeprefix(f"{self.member}/") if self.member else self.name

    def in_form(self, name: str, **changes: Any) -> Self:
        """Returns an arm that is this one in another form, such as merged."""
        return replace(self, name=name, form_of=self.name, **changes)


def needs_an_adapter(name: str) -> bool:
    return name in NEED_AN_ADAPTER or form_named(name) is not None


def preset(
    name: str, settings: BenchmarkConfig, adapter: AdapterSpec | None, why_no_forms: str | None
) -> ArmSpec:
    """Returns the arm that a name in the setting `arms` stands for.

    "control" is a second copy of the base, so it differs from "base" only in its name.
    """
    plain = ArmSpec(
        name,
        adapter=None,
        autocast_adapter_dtype=settings.autocast_adapter_dtype,
        compiled=settings.torch_compile,
    )
    if not needs_an_adapter(name):
        return replace(plain, transform="unquantized") if name == "unquantized" else plain
    skipped = None if adapter else "there is no adapter"
    adapted = replace(plain, name=ADAPTER, adapter=adapter, skipped=skipped)
    if name == ADAPTER:
        return adapted
    skipped = why_no_forms or skipped
    if form := form_named(name):
        return adapted.in_form(name, **form._asdict(), optional=True, skipped=skipped)
    return adapted.in_form(name, transform="merged", skipped=skipped)
