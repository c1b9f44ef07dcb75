"""Whoever edits the code that measures must decide whether stored results are still good."""

from support import ROOT

from adapterbench.storage.fingerprint import METHOD_VERSION
from adapterbench.storage.provenance import content_of

MEASURING = ("worker", "engines", "stats", "analysis")
DECIDED = ("2", "021a0cb8ab8b1231")


def test_the_methods_version_was_decided_for_this_code():
    now = METHOD_VERSION, content_of(ROOT / "adapterbench" / folder for folder in MEASURING)
    assert now == DECIDED, (
        "The measuring code has changed. If a figure would move, raise METHOD_VERSION in "
        "adapterbench/storage/fingerprint.py. Either way, then write the new pair into DECIDED."
    )
