"""Finds the names in an adapter's config that match nothing. PEFT says nothing of them."""

import re
from collections.abc import Iterator
from typing import Any

from torch import nn

from adapterbench.engines.transformers.arms.limits import matching
from adapterbench.errors import InputError, show, suggest
from adapterbench.experiment.adapter import MATCHED_LISTS, MODULE_PATTERNS, AdapterSpec
from adapterbench.schema.events import Note, Report

# PEFT saves a classifier's config with all of these, whichever the model has.
_HEADS = ("classifier", "pre_classifier", "score", "qa_outputs")


def unmatched_targets(spec: AdapterSpec, model: nn.Module, report: Report) -> Iterator[InputError]:
    """Yields an error for each name that matches nothing, or reports a note if that is harmless."""
    modules = [name for name, _ in model.named_modules() if name]
    parameters = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    for field in MATCHED_LISTS:
        kind = "parameter" if "parameters" in field else "module"
        names = parameters if kind == "parameter" else modules
        given = spec.config.get(field) or []
        # A lone string may be a regex, but an entry of a list is only ever the end of a name.
        if isinstance(given, str):
            entries = [given]
            unmatched = [] if matching(given, names) else [given]
        else:
            entries = given
            unmatched = [entry for entry in entries if not matching([entry], names)]
        if unmatched and field == "target_modules" and spec.method == "LORA":
            unmatched = [
                entry for entry in unmatched if entry not in _fused_expert_targets(given, model)
            ]
        if spec.weights and field == "modules_to_save":
            unmatched = [entry for entry in unmatched if entry not in _HEADS]
        if field == "exclude_modules":
            for entry in unmatched:
                report(Note(str(spec.error(field, _no_match(entry, kind, names)))))
        elif (
            unmatched
            and spec.weights
            and (len(unmatched) < len(entries) or field == "modules_to_save")
        ):
            # Loading the weights will show whether the other entries are all that they need.
            problem = (
                f"the base has no {kind} named {', '.join(sorted(unmatched))}, so none was trained."
            )
            report(Note(str(spec.error(field, problem))))
        else:
            yield from (spec.error(field, _no_match(entry, kind, names)) for entry in unmatched)
    if spec.quirks.patterns_are_a_record:
        return
    for field in MODULE_PATTERNS:
        for key in spec.config.get(field) or ():
            if not any(re.match(rf"(.*\.)?({key})$", name) for name in modules + parameters):
                report(Note(str(spec.error(field, f"{show(key)} matches no module. Remove it."))))


def _no_match(entry: str, kind: str, names: list[str]) -> str:
    """Returns the message for an entry that matches nothing, with a suggestion."""
    depth = 2 if kind == "parameter" else 1
    ends = sorted({".".join(name.split(".")[-depth:]) for name in names if not name[-1].isdigit()})
    hint = suggest(entry, ends, f"Its {kind}s are {', '.join(ends)}.")
    return f"{show(entry)} matches no {kind} of the base. {hint}"


def _fused_expert_targets(targets: str | list[str], model: Any) -> set[str]:
    """Returns the targets that are former names of experts.

    transformers 5 fused each layer's experts, and PEFT translates their former names.
    """
    from peft import LoraConfig

    entries = {targets} if isinstance(targets, str) else set(targets)
    probe: Any = LoraConfig(target_modules=targets)
    try:
        from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers

        convert_peft_config_for_transformers(probe, model, None)
    except ImportError:
        return set()
    except ValueError:
        # PEFT will say which name is lacking.
        return entries
    return entries - set(probe.target_modules) if probe.target_parameters else set()
