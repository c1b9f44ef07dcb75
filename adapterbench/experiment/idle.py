"""Warns of idle settings: those that were given for this command, and have no effect on it.

A folder may hold settings for several commands, so only the command line's are named.
"""

from collections.abc import Iterator, Sequence

from adapterbench.experiment.engine import engine_of
from adapterbench.experiment.experiment import Experiment

ENERGY = ("energy_rounds", "energy_block_s")
ANSWERS = ("answer_samples", "match", "answer_pattern", "answer_max_tokens")
QUALITY = ("quality", "quality_tokens", *ANSWERS, "general_text")
_NEEDS = {
    **dict.fromkeys(
        ["bnb_4bit_quant_type", "bnb_4bit_use_double_quant", "bnb_4bit_compute_dtype"], "use_4bit"
    ),
    **dict.fromkeys(ENERGY, "energy"),
    "quality_tokens": "quality",
    "general_text": "quality",
    **dict.fromkeys(ANSWERS, "dataset"),
    "mixed_adapters": "concurrency or request_rate",
    "traffic_s": "request_rate",
    "popularity_skew": "request_rate",
}
"""For each setting, the setting that must be on for it to have an effect."""


def idle_on_the_command_line(
    experiment: Experiment, by_the_command: Sequence[str]
) -> Iterator[str]:
    """Yields a warning for each setting on the command line that has no effect.

    `by_the_command` lists the settings that this command never uses.
    """
    given = {
        key: layer for layer in experiment.layers if layer.folder is None for key in layer.values
    }
    command = "a run" if experiment.command == "run" else experiment.command
    for key, layer in given.items():
        if key in by_the_command:
            yield f"{layer.source}: {key}: has no effect on {command}."
        elif (
            key in _NEEDS
            and key not in engine_of(experiment).idle
            and _is_off(experiment, _NEEDS[key])
        ):
            yield f"{layer.source}: {key}: has no effect without {_NEEDS[key]}."


def _is_off(experiment: Experiment, keys: str) -> bool:
    """Checks whether every setting in `keys`, a text such as "a or b", is off."""
    values = (getattr(experiment.settings, key) for key in keys.split(" or "))
    return all(value in (None, False, "off") for value in values)
