"""What the system says of its processor."""

import os
import platform
import re
import subprocess
from contextlib import suppress
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")


def cpu_quota() -> float | None:
    """Returns the cores' worth of time that a container allows, if that is less than it shows."""
    version_1 = ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    for names in (("cpu.max",), version_1):
        # Where there is no limit, the quota is "max" or -1.
        with suppress(OSError, ValueError):
            quota, period = (int(n) for name in names for n in (CGROUP / name).read_text().split())
            if 0 < quota / period < usable_cores():
                return quota / period
    return None


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def cpu_cache_bytes() -> int:
    """Returns the size of the largest cache of a core, or 0 if the system does not say."""
    with suppress(OSError, ValueError):
        sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        return max(int(size.read_text().strip().removesuffix("K")) * 1024 for size in sizes)
    return 0


def cpu_model() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    name = output_of("sysctl", "-n", "machdep.cpu.brand_string").strip()
    return name or platform.processor() or platform.machine()


def output_of(*command: str) -> str:
    """Returns what a command prints, or an empty string if it fails."""
    try:
        return subprocess.run(
            command, capture_output=True, text=True, timeout=10, check=True
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return ""
