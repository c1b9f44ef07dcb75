"""What a check reports."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Findings:
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass
class ValidationResult(Findings):
    """How one experiment fits its base."""

    base_loaded: bool = False
    built: bool = False
    """Whether PEFT could build the adapter without the base's weights."""
    config: dict[str, Any] | None = None
    """As PEFT understood it, with its defaults filled in."""
