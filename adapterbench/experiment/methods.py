"""Which PEFT methods exist, and the one table of what sets some of them apart.

Nothing here imports PEFT, so the parent process can use it as well as the worker.
"""

import ast
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal


@dataclass(frozen=True)
class Quirks:
    """What a method needs or does that most methods do not."""

    required: dict[str, object] = field(default_factory=dict)
    """Fields that PEFT has no default for, each with an example."""
    start: dict[str, object] = field(default_factory=dict)
    """The fields that the command `new` writes, where PEFT's default does not fit a small Llama."""
    rank_may_be_zero: bool = False
    """r=0 means that another field sets the size."""
    rank_counts_blocks: bool = False
    """r must divide both sides of each weight that is adapted."""
    splits_weights: bool = False
    """The method splits weights by their singular values.

    PEFT would silently lower a rank that is too large.
    """
    starts_from_words: bool = False
    """It has no encoder, and PEFT skips its initialisation in inference mode."""
    patterns_are_a_record: bool = False
    """Its rank_pattern is a record of its training, by other names than the modules'."""
    task_ids: Literal["per row", "per beam"] | None = None
    """Whether each call must pass `task_ids`, and how many."""
    has_experts: bool = False
    """It routes between other adapters, and so can be neither merged nor mixed."""
    caveat: str | None = None
    """A note that the user is shown when the adapter is built."""


_TOKENS: dict[str, object] = {"num_virtual_tokens": 20}
QUIRKS: dict[str, Quirks] = {
    "ADALORA": Quirks(required={"total_step": 1000}, patterns_are_a_record=True),
    "ADAMSS": Quirks(splits_weights=True),
    "ADAPTION_PROMPT": Quirks(required={"adapter_len": 10, "adapter_layers": 2}),
    "C3A": Quirks(start={"block_size": 32}),
    "CARTRIDGE": Quirks(required=_TOKENS),
    "CPT": Quirks(starts_from_words=True),
    "MISS": Quirks(rank_counts_blocks=True),
    "MULTITASK_PROMPT_TUNING": Quirks(required=_TOKENS, starts_from_words=True, task_ids="per row"),
    "OFT": Quirks(rank_may_be_zero=True, rank_counts_blocks=True),
    "OSF": Quirks(splits_weights=True),
    "P_TUNING": Quirks(required=_TOKENS),
    # `generate` repeats its arguments for each beam, but Poly takes these before it does.
    "POLY": Quirks(task_ids="per beam"),
    "PREFIX_TUNING": Quirks(required=_TOKENS),
    "PROMPT_TUNING": Quirks(required=_TOKENS, starts_from_words=True),
    "SUPERTUNING": Quirks(rank_may_be_zero=True),
    "TRAINABLE_TOKENS": Quirks(required={"token_indices": [0, 1]}),
    "VBLORA": Quirks(start={"vector_length": 32}),
    "XLORA": Quirks(
        has_experts=True,
        caveat="PEFT runs XLORA twice a step and without a cache. The overhead includes both.",
    ),
}
LORA_VARIANTS: dict[str, dict[str, Any]] = {
    "DORA": {"use_dora": True},
    "RSLORA": {"use_rslora": True},
    "PISSA": {"init_lora_weights": "pissa"},
    "OLORA": {"init_lora_weights": "olora"},
    "QLORA": {"use_4bit": True},
}
"""Names that people use for a kind of LoRA, each with what `new` sets for it."""
INITS_THAT_SPLIT = ("pissa", "olora", "loftq")
"""The values of `init_lora_weights` that move a part of the base's weights into the adapter."""
INITS_THAT_NEED_DATA = ("corda", "eva", "lora_ga", "astra")
FIELDS_THAT_BAR_HOT_SWAP = ("modules_to_save", "use_dora")

FURTHER_METHODS: ContextVar[frozenset[str]] = ContextVar("further methods", default=frozenset())
"""The methods of other copies of PEFT, while experiments are read for those copies."""


def quirks_of(method: str | None) -> Quirks:
    return QUIRKS.get(method or "", Quirks())


@cache
def known_methods() -> frozenset[str]:
    """Returns the names of the methods that the installed PEFT has."""
    package = find_spec("peft")
    init_file = package.origin if package else None
    return methods_in(Path(str(init_file)).parent)


def methods_in(package: Path) -> frozenset[str]:
    """Returns the members of `peft.PeftType` in a copy of PEFT.

    They are read from its source, since importing PEFT imports torch.
    """
    try:
        source = (package / "utils" / "peft_types.py").read_bytes()
        classes = [n for n in ast.parse(source).body if isinstance(n, ast.ClassDef)]
    except (OSError, SyntaxError):
        return frozenset()
    members = (line for node in classes if node.name == "PeftType" for line in node.body)
    return frozenset(ast.unparse(m.targets[0]) for m in members if isinstance(m, ast.Assign))


def method_name(config: Mapping[str, Any]) -> str:
    """Returns the method's name as people say it. To PEFT, DoRA is only a kind of LoRA."""
    if config.get("use_dora"):
        return "DORA"
    return str(config.get("peft_type") or "none")
