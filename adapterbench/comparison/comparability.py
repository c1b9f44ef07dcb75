"""Are two results comparable? They must share machine, base and work.

The adapter and the packages may differ, since their changes are what is judged.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

from adapterbench.experiment.adapter import NOT_OF_THE_ADAPTER
from adapterbench.experiment.layers import default_settings
from adapterbench.experiment.settings import BenchmarkConfig
from adapterbench.experiment.training import OF_TRAINING
from adapterbench.schema.generation import Prompt
from adapterbench.schema.result import Result
from adapterbench.schema.sections import Section

_HARDWARE = ("device", "accelerator_type", "num_accelerators", "cpu_model", "cpu_count")

NOT_THE_WORK = BenchmarkConfig.with_role("measuring", "of the adapter")
_NOT_COMPARED = (*NOT_THE_WORK, *BenchmarkConfig.with_role("resolved"))


class Mismatch(Section):
    kind: str
    key: str
    old: Any = None
    new: Any = None


@dataclass(frozen=True)
class Conditions:
    hardware: dict[str, Any]
    model: dict[str, Any]
    work: dict[str, Any]
    prompts: dict[str, tuple[list[str | None], bool]]
    """By category: those that were timed, and whether they are known to be all."""
    lengths: dict[str, int | None]
    """The tokens of each category's first prompt, which another tokenizer would change."""

    @classmethod
    def of(cls, result: Result) -> Self:
        run, meta, info = result.run_info, result.meta_info, result.generation_info
        apart = (*_NOT_COMPARED, *(() if result.training or result.fit else OF_TRAINING))
        cut_short = info.sampling and info.sampling.stopped_by == "time_budget_s"
        return cls(
            {key: getattr(run.hardware, key) for key in (*_HARDWARE, "num_threads")},
            {
                "model_id": meta.model_id,
                "model_revision": meta.model_revision,
                "base_dtypes": meta.base_dtypes,
                "attn_implementation": meta.attn_implementation,
            },
            {k: v for k, v in settings_of(result).items() if k not in apart},
            {
                name: (
                    [_input(sample) for sample in category.samples],
                    not cut_short or any(len(s.individual_runs) > 1 for s in category.samples),
                )
                for name, category in info.by_category.items()
            },
            {name: c.samples[0].prompt_tokens for name, c in info.by_category.items() if c.samples},
        )

    @property
    def key(self) -> str:
        """Like conditions have equal keys. Later prompts can still tell two such apart."""
        firsts = {name: texts[:1] for name, (texts, _) in self.prompts.items()}
        return json.dumps([self.hardware, self.model, self.work, firsts], sort_keys=True)

    def unlike(self, new: Self) -> list[Mismatch]:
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
    """A script that fills a result in by hand may record none."""
    return result.run_info.benchmark_config or default_settings()


def other_differences(old: Result, new: Result) -> list[Mismatch]:
    """What may explain a change, without making the two unlike."""
    found: list[Mismatch] = []
    sides = _explaining(old), _explaining(new)
    for kind, before in sides[0].items():
        after = sides[1][kind]
        if kind == "adapter" and before.get("peft_type") != after.get("peft_type"):
            before, after = ({"peft_type": side.get("peft_type")} for side in (before, after))
        if kind == "packages":
            # Where one side did not record a package, nothing is known to differ.
            both = [key for key in before if key in after]
            before, after = ({key: side[key] for key in both} for side in (before, after))
        found += _differences(kind, before, after)
    return found


def _explaining(result: Result) -> dict[str, dict[str, Any]]:
    run, meta, settings = result.run_info, result.meta_info, settings_of(result)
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
        # Another PEFT has other fields, most of them empty.
        if before != after and (before or after):
            yield Mismatch(kind=kind, key=key, old=before, new=after)


def _input(sample: Prompt) -> str | None:
    file = sample.image or sample.audio
    return f"[{file}] {sample.prompt or ''}".strip() if file else sample.prompt


def _same_prompts(*sides: tuple[list[str | None], bool]) -> bool:
    (fewer, complete), (more, _) = sorted(sides, key=lambda side: len(side[0]))
    return fewer == (more if complete else more[: len(fewer)])
