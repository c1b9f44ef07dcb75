"""An experiment with the files that it needs, for a machine that cannot see its folder."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from adapterbench.experiment import Experiment
from adapterbench.experiment.adapter import AdapterSpec
from adapterbench.storage.fingerprint import model_files

MAX_MODEL_BYTES = 2**30
# A Trainer's checkpoint also holds the optimizer's state, which is larger than all of these.
_BESIDE_WEIGHTS = (".json", ".model", ".txt", ".jinja")


@dataclass(frozen=True)
class JobBundle:
    """The settings, the adapter's config and the prompts travel inside the `Experiment`."""

    experiment: Experiment
    folders: dict[Path, dict[str, bytes]]

    @classmethod
    def of(cls, experiment: Experiment) -> Self:
        folders: dict[Path, list[Path]] = {}
        base, files = Path(experiment.model), model_files(experiment)
        small = sum(file.stat().st_size for file in files) <= MAX_MODEL_BYTES
        if files and small and base.resolve().is_relative_to(experiment.root.resolve()):
            folders[base] = files
        for weights in _weights(experiment.adapter):
            beside = (f for f in weights.parent.iterdir() if f.suffix in _BESIDE_WEIGHTS)
            folders.setdefault(weights.parent, []).extend([weights, *filter(Path.is_file, beside)])
        return cls(
            experiment,
            {
                folder: {str(file.relative_to(folder)): file.read_bytes() for file in paths}
                for folder, paths in folders.items()
            },
        )

    def unpack(self, scratch: Path) -> tuple[Experiment, dict[Path, Path]]:
        """The experiment as it is there, and where each of its folders went."""
        moved = {folder: scratch / f"folder-{n:03}" for n, folder in enumerate(self.folders)}
        for folder, files in self.folders.items():
            for name, content in files.items():
                (moved[folder] / name).parent.mkdir(parents=True, exist_ok=True)
                (moved[folder] / name).write_bytes(content)

        def relocated(spec: AdapterSpec) -> AdapterSpec:
            weights = spec.weights and moved[spec.weights.parent] / spec.weights.name
            return replace(spec, weights=weights, experts=tuple(map(relocated, spec.experts)))

        sent = self.experiment
        model = str(moved.get(Path(sent.model), sent.model))
        return replace(sent, model=model, adapter=sent.adapter and relocated(sent.adapter)), moved


def _weights(spec: AdapterSpec | None) -> Iterator[Path]:
    for each in (spec, *spec.experts) if spec else ():
        if each.weights:
            yield each.weights
