"""An experiment with the files that it needs, for a machine that cannot see its folder."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from adapterbench.experiment import Experiment
from adapterbench.experiment.adapter import AdapterSpec
from adapterbench.storage.fingerprint import model_files

MAX_MODEL_BYTES = 2**30
# Only these files go with the weights, since a Trainer's checkpoint also holds the optimizer's
# state, which is larger than all of them.
_COMPANION_SUFFIXES = (".json", ".model", ".txt", ".jinja")


@dataclass(frozen=True)
class JobBundle:
    """An experiment, and the contents of its model and weight files by folder.

    The settings, the adapter's config and the prompts travel inside the `Experiment`.
    """

    experiment: Experiment
    folders: dict[Path, dict[str, bytes]]

    @classmethod
    def of(cls, experiment: Experiment) -> Self:
        folders: dict[Path, list[Path]] = {}
        base = Path(experiment.model)
        files = model_files(experiment)
        small = sum(file.stat().st_size for file in files) <= MAX_MODEL_BYTES
        if files and small and base.resolve().is_relative_to(experiment.root.resolve()):
            folders[base] = files
        for weights in _weights(experiment.adapter):
            beside = (f for f in weights.parent.iterdir() if f.suffix in _COMPANION_SUFFIXES)
            folders.setdefault(weights.parent, []).extend([weights, *filter(Path.is_file, beside)])
        return cls(
            experiment,
            {
                folder: {str(file.relative_to(folder)): file.read_bytes() for file in paths}
                for folder, paths in folders.items()
            },
        )

    def unpack(self, scratch: Path) -> tuple[Experiment, dict[Path, Path]]:
        """Writes the files under `scratch`.

        Returns the experiment with its paths changed to match, and the new place of each folder.
        """
        moved = {folder: scratch / f"folder-{n:03}" for n, folder in enumerate(self.folders)}
        for folder, files in self.folders.items():
            for name, content in files.items():
                (moved[folder] / name).parent.mkdir(parents=True, exist_ok=True)
                (moved[folder] / name).write_bytes(content)

        def relocated(spec: AdapterSpec) -> AdapterSpec:
            weights = moved[spec.weights.parent] / spec.weights.name if spec.weights else None
            return replace(spec, weights=weights, experts=tuple(map(relocated, spec.experts)))

        sent = self.experiment
        model = str(moved.get(Path(sent.model), sent.model))
        adapter = relocated(sent.adapter) if sent.adapter else None
        return replace(sent, model=model, adapter=adapter), moved


def _weights(spec: AdapterSpec | None) -> Iterator[Path]:
    """Yields the weight files of an adapter and of its experts."""
    if not spec:
        return
    for each in (spec, *spec.experts):
        if each.weights:
            yield each.weights
