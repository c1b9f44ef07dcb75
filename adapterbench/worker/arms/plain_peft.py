"""Loads an adapter as a user's own script would."""

from pathlib import Path
from typing import Any


def with_adapter(base: Any, folder: Path) -> Any:
    from peft import PeftModel

    return PeftModel.from_pretrained(base, str(folder))
