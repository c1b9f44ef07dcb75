"""The operating system's high-water mark of this process's RAM, in bytes."""

import re
import sys
from pathlib import Path

import psutil


def reset_mark() -> bool:
    """False where the system keeps no mark that can be reset."""
    try:
        Path("/proc/self/clear_refs").write_text("5")
        return mark() > 0
    except OSError:
        return False


def mark() -> int:
    found = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024 if found else 0


def peak_so_far() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return max(peak, psutil.Process().memory_info().rss)
