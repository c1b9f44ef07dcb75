"""Keeps two runs off one device, since each would disturb the other's times."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from adapterbench.files import write_atomically
from adapterbench.schema.events import Note, Progress, Report
from adapterbench.spawning import cancel_head_starts

# Without CUDA_VISIBLE_DEVICES the number of GPUs is unknown, so these indices stand for them all.
_ANY_GPU = [str(index) for index in range(16)]


def lock_names(device: str) -> list[str]:
    """Returns a lock name for every device that the setting may turn out to mean.

    The lock is taken before the worker starts, because importing torch to ask would itself
    disturb the run that holds it.
    """
    kind, _, index = device.partition(":")
    if kind in ("cpu", "mps"):
        return ["cpu"]
    visible = re.findall(r"(?<![\w-])\w[\w-]*", os.environ.get("CUDA_VISIBLE_DEVICES", ""))
    gpus = visible or _ANY_GPU
    if index:
        gpus = gpus[int(index) : int(index) + 1]
    host = ["cpu"] if kind == "auto" and not visible else []
    # All runs take the locks in the same order, so that they cannot deadlock.
    return host + sorted({f"gpu-{gpu}" for gpu in gpus})


@contextmanager
def device_lock(device: str, holder: str, report: Report) -> Iterator[None]:
    """Holds the device's locks, and waits for them if needed. If it cannot lock, it only warns.

    `holder` is the name by which a run that waits for this one calls it.
    """
    folder = Path(tempfile.gettempdir()) / "adapterbench-locks"
    with ExitStack() as held:
        try:
            with suppress(FileExistsError):
                folder.mkdir()
                # Runs of other users must be able to take the same locks.
                folder.chmod(0o777)
            for name in lock_names(device):
                lock = FileLock(folder / f"{name}.lock", mode=0o666)
                label = folder / f"{name}.holder"
                try:
                    held.enter_context(lock.acquire(blocking=False))
                except Timeout:
                    cancel_head_starts()
                    report(Progress("waiting", detail=_holder_in(label)))
                    held.enter_context(lock.acquire(poll_interval=0.5))
                with suppress(OSError):
                    write_atomically(label, f"{holder}, process {os.getpid()}")
                    held.callback(label.unlink, missing_ok=True)
        except OSError as error:
            report(Note(f"Could not lock the device ({error.strerror}). Another run may share it."))
        yield


def _holder_in(label: Path) -> str | None:
    """Returns who holds a lock, or None if its label cannot be read."""
    try:
        return label.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return None
