"""Copies of the installed PEFT with a planted change, and histories of them."""

import shutil
import subprocess
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

LORA_LAYER = "tuners/lora/layer.py"
_AROUND_FORWARD = """

def _planted(self, x, *args, _forward=Linear.forward, **kwargs):
    result = _forward(self, x, *args, **kwargs)
{body}
    return result


Linear.forward = _planted
"""


def in_forward(*lines: str) -> str:
    """Returns code for LoRA's layer.py that runs these lines after each linear forward."""
    return _AROUND_FORWARD.format(body="\n".join(f"    {line}" for line in lines))


def spinning(seconds: float) -> str:
    return "from time import perf_counter" + in_forward(
        f"until = perf_counter() + {seconds}", "while perf_counter() < until: pass"
    )


def scaling_the_update(factor: float) -> str:
    """Returns code that scales what the adapter adds, and not the layer's whole output."""
    return in_forward(f"result = result + {factor - 1} * (result - self.base_layer(x))")


def copy_peft(checkout: Path, additions: dict[str, str] | None = None) -> Path:
    """Copies the installed PEFT, and appends the code in `additions` to the files it names."""
    installed = find_spec("peft")
    assert installed and installed.origin
    shutil.copytree(Path(installed.origin).parent, checkout / "src" / "peft")
    append(checkout, additions or {})
    return checkout


def append(checkout: Path, additions: dict[str, str]) -> None:
    for name, code in additions.items():
        with (checkout / "src" / "peft" / name).open("a") as file:
            file.write(f"\n{code}\n")


def git(folder: Path, *arguments: str) -> str:
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    command = ["git", *identity, "-c", "commit.gpgsign=false", *arguments]
    done = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True)
    return done.stdout.strip()


def commit_each(checkout: Path, changes: Sequence[dict[str, str]]) -> list[str]:
    """Commits the folder as it stands, and then each change. Every commit alters the package."""
    git(checkout, "init", "--initial-branch=main")
    (checkout / ".gitignore").write_text("__pycache__/\n")
    commits = []
    for number, additions in enumerate([{}, *changes]):
        append(checkout, {"peft_model.py": f"# Change {number}"})
        append(checkout, additions)
        git(checkout, "add", "-A")
        git(checkout, "commit", "-m", f"Change {number}")
        commits.append(git(checkout, "rev-parse", "HEAD"))
    return commits
