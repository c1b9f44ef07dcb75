"""Are two results comparable? They must share machine, base and work.

The adapter and the packages may differ, since their changes are what is judged.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from adapterbench.experiment.adapter import NOT_OF_THE_ADAPTER
from adapterbench.experiment.training import OF_TRAINING
from adapterbench.schema.generation import Prompt
from adapterbench.schema.result import Result
from adapterbench.schema.sections import Section
from adapterbench.settings.config import BenchmarkConfig
from adapterbench.settings.layers import default_settings
from adapterbench.storage.privacy import hash_of

_HARDWARE = ("device", "accelerator_type", "num_accelerators", "cpu_model", "cpu_count")

NOT_THE_WORK = BenchmarkConfig.with_role("measuring", "of the adapter")
"""The settings that may differ between comparable results."""
_NOT_COMPARED = (*NOT_THE_WORK, *BenchmarkConfig.with_role("resolved"))


_FOLLOWS_THE_RUN = re.compile(
    r"--(max-lora|lora-target|max-model-len|gpu-memory|revision|tokenizer |generation-config)"
)


class Mismatch(Section):
    kind: str
    key: str
    old: Any = None
    new: Any = None


@dataclass(frozen=True)
class Conditions:
    """What two results must have in common to be comparable."""

    hardware: dict[str, Any]
    model: dict[str, Any]
    work: dict[str, Any]
    """The settings that change the work which is timed."""
    prompts: dict[str, tuple[list[str | None], bool]]
    """For each category, a hash of each prompt that was timed, and whether those are all."""
    lengths: dict[str, int | None]
    """The tokens of each category's first prompt, which another tokenizer would change."""

    @classmethod
    def of(cls, result: Result) -> Self:
        run = result.run_info
        meta = result.meta_info
        info = result.generation_info
        ignored = list(_NOT_COMPARED)
        if not (result.training or result.fit):
            ignored.extend(OF_TRAINING)
        cut_short = info.sampling and info.sampling.stopped_by in ("time_budget_s", "need")
        prompts = {}
        for name, category in info.by_category.items():
            # A prompt is repeated only once all have been timed.
            has_repeats = any(len(sample.individual_runs) > 1 for sample in category.samples)
            texts = [_prompt_label(sample) for sample in category.samples]
            prompts[name] = (texts, not cut_short or has_repeats)
        return cls(
            hardware={key: getattr(run.hardware, key) for key in (*_HARDWARE, "num_threads")},
            model={
                "model_id": meta.model_id,
                "model_revision": meta.model_revision,
                "base_dtypes": meta.base_dtypes,
                "attn_implementation": meta.attn_implementation,
                "server_flags": _flags_of_the_work(meta.engine.flags if meta.engine else None),
            },
            work={key: value for key, value in settings_of(result).items() if key not in ignored},
            prompts=prompts,
            lengths={
                name: category.samples[0].prompt_tokens
                for name, category in info.by_category.items()
                if category.samples
            },
        )

    @property
    def key(self) -> str:
        """A key that comparable conditions share.

        It covers only each category's first prompt, so later prompts can still tell two apart.
        """
        firsts = {name: texts[:1] for name, (texts, _) in self.prompts.items()}
        return json.dumps([self.hardware, self.model, self.work, firsts], sort_keys=True)

    def unlike(self, new: Self) -> list[Mismatch]:
        """Returns the differences that make `new` not comparable with these conditions."""
        found = [
            *_differences("hardware", self.hardware, new.hardware),
            *_differences("model", self.model, new.model),
            *_differences("settings", self.work, new.work),
        ]
        if self.prompts.keys() != new.prompts.keys() or not all(
            _same_prompts(timed, new.prompts[name]) for name, timed in self.prompts.items()
        ):
            found.append(Mismatch(kind="prompts", key="prompts"))
        elif self.lengths != new.lengths:
            found.append(
                Mismatch(kind="model", key="prompt_tokens", old=self.lengths, new=new.lengths)
            )
        return found


def settings_of(result: Result) -> Mapping[str, Any]:
    """Returns the settings, or the defaults for a result that a script filled in without any."""
    return result.run_info.benchmark_config or default_settings()


def _flags_of_the_work(words: Sequence[str] | None) -> str | None:
    """Returns a server's flags, without those that follow from the adapter or the free memory."""
    flags = re.split(r" (?=--)", " ".join(words or ()))
    return " ".join(flag for flag in flags if not _FOLLOWS_THE_RUN.match(flag)) or None


def other_differences(old: Result, new: Result) -> list[Mismatch]:
    """Returns the differences that may explain a change, but leave two results comparable."""
    found: list[Mismatch] = []
    old_facts = _explanatory_facts(old)
    new_facts = _explanatory_facts(new)
    for kind, before in old_facts.items():
        after = new_facts[kind]
        if kind == "adapter" and before.get("peft_type") != after.get("peft_type"):
            before = {"peft_type": before.get("peft_type")}
            after = {"peft_type": after.get("peft_type")}
        if kind == "packages":
            # Where one side did not record a package, nothing is known to differ.
            both = [key for key in before if key in after]
            before = {key: before[key] for key in both}
            after = {key: after[key] for key in both}
        found += _differences(kind, before, after)
    return found


def _explanatory_facts(result: Result) -> dict[str, dict[str, Any]]:
    run = result.run_info
    meta = result.meta_info
    settings = settings_of(result)
    adapter = {k: v for k, v in (run.peft_config or {}).items() if k not in NOT_OF_THE_ADAPTER}
    packages = {key.removesuffix("-version"): value for key, value in meta.package_info.items()}
    for key in ("adapterbench-commit-hash", "adapterbench-content-hash"):
        packages.pop(key, None)
    if meta.engine:
        packages[meta.engine.name] = meta.engine.version
    return {
        "adapter": adapter | {"weights": meta.adapter_weights},
        "settings": {key: settings.get(key) for key in NOT_THE_WORK},
        "packages": packages
        | {"python": meta.system_info.get("python"), "cuda": run.hardware.cuda_version},
    }


def _differences(kind: str, old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[Mismatch]:
    for key in dict.fromkeys([*old, *new]):
        before, after = old.get(key), new.get(key)
        # Versions of PEFT differ in their fields, most of which are empty.
        if before != after and (before or after):
            yield Mismatch(kind=kind, key=key, old=before, new=after)


def _prompt_label(sample: Prompt) -> str | None:
    file = sample.image or sample.audio
    return f"[{file}] {hash_of(sample)}" if file else hash_of(sample)


def _same_prompts(*sides: tuple[list[str | None], bool]) -> bool:
    """Returns whether two runs had the same prompts. One that was cut short may lack the last."""
    (fewer, complete), (more, _) = sorted(sides, key=lambda side: len(side[0]))
    return fewer == (more if complete else more[: len(fewer)])
