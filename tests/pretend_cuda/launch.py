"""Runs Python with a pretend GPU, as in `python tests/pretend_cuda/launch.py run.py calibrate`.

The device is built on first use, into build/. $PRETEND_MIB sets the free memory of a card,
$PRETEND_CARDS their number, and $PRETEND_KERNEL_US the time for which each kernel keeps one busy.

Where it cannot be built, Python runs without it and finds the reason in $NO_PRETEND_CUDA. With
$REQUIRE_PRETEND_CUDA set, that is an error.
"""

import hashlib
import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).resolve().parent
SOURCE = HERE / "device.cpp"
BUILD = HERE.parents[1] / "build"
TORCH = Path(find_spec("torch").origin).parent
COMPILER = os.environ.get("CXX", "g++")


def why_unavailable():
    if sys.platform != "linux":
        return "the pretend GPU is built on Linux only"
    if any((TORCH / "lib").glob("libc10_*")):
        return "the pretend GPU needs a CPU build of torch"
    if not shutil.which(COMPILER):
        return f"the pretend GPU needs a C++ compiler, and there is no {COMPILER} on PATH"
    return None


def built_library():
    inputs = SOURCE.read_bytes() + f"{TORCH} {version('torch')}".encode()
    library = BUILD / f"pretend-cuda-{hashlib.sha256(inputs).hexdigest()[:12]}.so"
    if not library.exists():
        BUILD.mkdir(exist_ok=True)
        draft = library.with_suffix(f".{os.getpid()}")
        compiling = ["-std=c++20", "-O1", "-shared", "-fPIC", "-w", f"-I{TORCH}/include"]
        linking = [f"-L{TORCH}/lib", f"-Wl,-rpath,{TORCH}/lib", "-ltorch_cpu", "-lc10"]
        subprocess.run([COMPILER, *compiling, SOURCE, *linking, "-o", draft], check=True)
        draft.replace(library)
    return library


def main():
    reason = why_unavailable()
    if reason and os.environ.get("REQUIRE_PRETEND_CUDA"):
        sys.exit(f"Error: {reason}.")
    if reason:
        os.environ["NO_PRETEND_CUDA"] = reason
    else:
        os.environ["PRETEND_CUDA_LIBRARY"] = str(built_library())
        paths = [str(HERE), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])


if __name__ == "__main__":
    main()
