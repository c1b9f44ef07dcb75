import platform
import subprocess
import sys

import pytest

FAULTS = """
import resource, sys
from adapterbench.worker.process import settle_allocator

def step():
    return len([bytearray(b"x") * 2**20 for _ in range(20)])

if sys.argv[1:]:
    settle_allocator()
step(), step()
before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
step()
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators have other rules")
def test_a_settled_allocator_reuses_freed_activations():
    plain, settled = (
        int(subprocess.check_output([sys.executable, "-c", FAULTS, *settle]))
        for settle in ([], ["settle"])
    )
    assert settled < plain / 10
