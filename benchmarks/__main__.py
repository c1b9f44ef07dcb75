"""Lists the benchmarks. It reads their docstrings as text, since importing them takes seconds."""

import ast
from pathlib import Path

BENCHMARKS = (
    "precision",
    "intervals",
    "speed",
    "regressions",
    "choosing",
    "marking",
    "shipping",
    "servers",
    "verifying",
    "traffic",
    "memory",
    "training",
    "methods",
    "gpu_check",
)


def summary(name: str) -> str:
    path = Path(__file__).with_name(name)
    file = path / "__main__.py" if path.is_dir() else path.with_suffix(".py")
    docstring = ast.get_docstring(ast.parse(file.read_text())) or ""
    return docstring.partition("\n")[0]


if __name__ == "__main__":
    for name in BENCHMARKS:
        print(f"{name:<12} {summary(name)}")
    print("\nRun one with: python -m benchmarks.NAME [CHECK...]. Its --help lists the checks.")
