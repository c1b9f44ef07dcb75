"""Brings a stored result up to date as it is loaded, so that no reader need know its age.

These steps only add keys. What a result has stored stays as it is.
"""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

from scipy.special import stdtrit

from adapterbench.files import digest
from adapterbench.schema.generation import ArmResult, GenerationInfo, Phase
from adapterbench.schema.result import Result
from adapterbench.schema.sections import IntervalParts
from adapterbench.settings.layers import default_settings
from adapterbench.settings.values import DatasetSettings
from adapterbench.stats.estimate import Allowance, Estimate, pooled_freedom
from adapterbench.stats.samples import DECODE, PREFILL
from adapterbench.storage.fingerprint import METHOD


def _from_unversioned(document: dict[str, Any], path: Path) -> None:
    """Lifts a file of PEFT's text generation benchmark to version 1.

    That benchmark writes a subset of version 1, and only the file's name names the experiment.
    """
    document["run_info"].setdefault("experiment_name", path.stem)
    # Nothing says where it was measured, so saving it must never route it to results/.
    document["run_info"].setdefault("overridden", True)


MIGRATIONS: dict[int, Callable[[dict[str, Any], Path], None]] = {0: _from_unversioned}
"""Each entry lifts a document, in place, from its version to the next."""


def complete(result: Result) -> None:
    """Fills in the keys that the format has gained within its version."""
    run = result.run_info
    packages = result.meta_info.package_info
    if run.benchmark_config is not None:
        _add_newer_settings(run.benchmark_config)
    if run.overridden_settings is None:
        given = (run.benchmark_config or {}).items() if run.overridden else ()
        run.overridden_settings = [k for k, v in given if v != default_settings().get(k)]
    if run.fingerprint:
        packages.setdefault(METHOD, "1" if run.identity else "0")
    _add_row_hashes(result)
    for arm in result.generation_info.arms.values():
        for figures in (arm, *arm.by_category.values()):
            for name in (PREFILL, DECODE):
                if phase := figures[name]:
                    figures.phases.setdefault(name, Phase(**dict(phase)))
        if arm.interval_parts is None:
            arm.interval_parts = _parts_from_intervals(arm, result.generation_info)


def _add_row_hashes(result: Result) -> None:
    """Names the rows of a result that has one hash for all, so that only its equal shares any."""
    answers, matches = result.generation_info.answers, result.generation_info.matches
    if answers and answers.rows is None:
        inputs = digest([(result.run_info.identity or {}).get("inputs"), answers.tokens])
        answers.rows = [f"{inputs}-{place}" for place in range(len(answers.tokens))]
    if matches and matches.rows is None:
        count = len(next(iter(matches.correct.values()), ()))
        matches.rows = [f"{matches.examples}-{place}" for place in range(count)]


def _add_newer_settings(settings: dict[str, Any]) -> None:
    """Gives each setting that is newer than the result its default, which is what it ran with."""
    for key, default in default_settings().items():
        settings.setdefault(key, deepcopy(default))
    dataset = settings["dataset"]
    if isinstance(dataset, dict):
        for key, field in DatasetSettings.model_fields.items():
            if not field.is_required():
                dataset.setdefault(key, deepcopy(field.default))


def _parts_from_intervals(arm: ArmResult, info: GenerationInfo) -> IntervalParts | None:
    """Recovers the parts of an arm's interval, for a result that stored only the intervals.

    The categories' intervals give the degrees of freedom of the whole.
    """
    if arm.overhead_pct is None or arm.overhead_ci_pct is None:
        return None
    parts = []
    for name, category in info.by_category.items():
        figures = arm.by_category.get(name)
        if figures and figures.overhead_pct is not None and figures.overhead_ci_pct:
            generations = sum(len(sample.individual_runs) for sample in category.samples)
            # This is how the method that made these results counted degrees of freedom.
            freedom = min(generations, 20) - 1 if generations > 1 else 4
            parts.append(_from_interval(figures.overhead_pct, figures.overhead_ci_pct[1], freedom))
    whole = _from_interval(arm.overhead_pct, arm.overhead_ci_pct[1], pooled_freedom(parts))
    return IntervalParts.of(whole)


def _from_interval(value: float, high: float, freedom: float) -> Estimate:
    """Returns the estimate whose 95% interval ends at `high`.

    It uses the allowance that such intervals were made with, whatever is assumed today.
    """
    noiseless = Estimate(
        value,
        variance=0.0,
        degrees_of_freedom=freedom,
        allowance=Allowance(points=0.15, share=0.03),
    )
    within = max((high - value) ** 2 - (noiseless.half_width() or 0.0) ** 2, 0.0)
    return replace(noiseless, variance=float(within / stdtrit(freedom, 0.975) ** 2))
