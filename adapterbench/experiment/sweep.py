"""`--sweep KEY=V1,V2`: a grid of overrides, and a name for each point of it."""

import itertools
import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from adapterbench.errors import InputError, show
from adapterbench.experiment.experiment import Experiment
from adapterbench.files import safe_name
from adapterbench.settings.layers import Layer, parse_assignments

MAX_POINTS = 1000
_TOKENS = re.compile(r'"(?:[^"\\]|\\.)*"|[\[\]{},]')
"""Matches a JSON string, a bracket, a brace or a comma."""


@dataclass(frozen=True)
class Point:
    """One combination of the swept values."""

    layers: Sequence[Layer] = ()
    values: dict[str, Any] = field(default_factory=dict)

    def name(self, experiment: str) -> str:
        exact = "".join(f"+{key}={plain(value)}" for key, value in self.values.items())
        return experiment + safe_name(exact)

    def mark(self, experiment: Experiment) -> Experiment:
        """Returns the experiment, renamed after this point and marked as part of a sweep."""
        if not self.values:
            return experiment
        return replace(
            experiment, name=self.name(experiment.name), sweep=(experiment.name, self.values)
        )


def plain(value: Any) -> str:
    """Returns a string as it is, and any other value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def parse_sweeps(sweeps: Sequence[str]) -> list[Point]:
    """Returns every combination of values.

    With no sweep, that is one point that changes nothing.
    """
    axes: dict[str, list[tuple[Layer, Any]]] = {}
    for sweep in sweeps:
        given, _, text = sweep.partition("=")
        key = ".".join(part.strip() for part in given.split("."))
        items = _split(text)
        if not all([*items, *key.split(".")]):
            raise InputError(
                f"--sweep {show(sweep)}: expected KEY=V1,V2, such as adapter.r=8,64, with no space."
            )
        if key in axes:
            raise InputError(f"--sweep: {key}: given twice. Put its values in one list.")
        layers = parse_assignments([f"{key}={item}" for item in items], "--sweep")
        distinct = {plain(_leaf(layer, key)): layer for layer in layers}
        axes[key] = [(layer, _leaf(layer, key)) for layer in distinct.values()]
    count = math.prod(map(len, axes.values()))
    if count > MAX_POINTS:
        raise InputError(f"--sweep: {count:,} combinations, and the limit is {MAX_POINTS:,}.")
    # The keys are sorted, so that the order of the options does not rename the results.
    keys = sorted(axes)
    points = []
    for chosen in itertools.product(*(axes[key] for key in keys)):
        values = {key: value for key, (_, value) in zip(keys, chosen, strict=True)}
        points.append(Point(layers=[layer for layer, _ in chosen], values=values))
    return points


def _split(text: str) -> list[str]:
    """Splits text at the commas that lie outside JSON's strings, lists and objects."""
    items = []
    depth = 0
    start = 0
    for token in _TOKENS.finditer(text):
        if token[0] in ("[", "{"):
            depth += 1
        elif token[0] in ("]", "}"):
            depth -= 1
        elif token[0] == "," and depth == 0:
            items.append(text[start : token.start()].strip())
            start = token.end()
    return [*items, text[start:].strip()]


def _leaf(layer: Layer, key: str) -> Any:
    """Returns the value that a layer holds under a dotted key."""
    value: Any = layer.values
    for part in key.split("."):
        value = value[part]
    return value
