"""A change that moves a figure makes stored results stale, so it must raise the method's version.

The recording is of a LoRA on SmolLM2-135M, beside a process that took a core in bursts.
"""

import json
from dataclasses import replace

import pytest
from support import ROOT

from adapterbench.stats.overhead import overall
from adapterbench.stats.samples import Generation
from adapterbench.storage.fingerprint import METHOD_VERSION

VIEWS = {
    "as recorded": lambda generations: generations,
    "one round": lambda generations: generations[:2],
    "without evidence": lambda generations: [replace(each, waits={}) for each in generations],
    "by whole runs": lambda generations: [replace(each, lockstep=False) for each in generations],
}
# By version and view: the overhead, and the two ends of its interval.
FIGURES = {
    "2": {
        "as recorded": (5.43315, 3.11712, 7.74918),
        "one round": (4.41217, 1.6239, 7.20044),
        "without evidence": (0.51431, -10.53615, 11.56478),
        "by whole runs": (5.43315, 2.89617, 7.97013),
    },
}


def recorded_generations():
    generations = []
    for line in (ROOT / "tests/fixtures/recorded-timing.jsonl").read_text().splitlines():
        fields = json.loads(line)
        for by_arm in fields["waits"].values():
            for arm, waits in by_arm.items():
                by_arm[arm] = {int(place): seconds for place, seconds in waits.items()}
        generations.append(Generation(**fields))
    return generations


@pytest.mark.parametrize("view", VIEWS)
def test_no_figure_moves_while_the_version_stays(view):
    estimate = overall(VIEWS[view](recorded_generations()), "adapter")
    expected = pytest.approx(FIGURES[METHOD_VERSION][view], abs=1e-4)
    assert (estimate.value, *estimate.interval()) == expected, (
        "A figure has moved. If that is meant, raise METHOD_VERSION in "
        "adapterbench/storage/fingerprint.py, and add the new version's figures here."
    )
