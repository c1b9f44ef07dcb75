import json
import shutil
import sys
from types import SimpleNamespace

import chat_models as chats
import pytest
from support import ROOT

FIXTURES = ROOT / "tests/fixtures/vllm"


@pytest.fixture
def vllm(tmp_path, suite, monkeypatch):
    """Puts `base`, `adapter` and `eval.jsonl` into the suite, and a replaying `vllm` on PATH.

    The weights are the very ones that the real vLLM ran.
    """
    for name in ("base", "adapter"):
        shutil.copytree(FIXTURES / name, suite / name)
    chats.write_chats(suite / "eval.jsonl")
    program = tmp_path / "bin/vllm"
    program.parent.mkdir()
    program.write_text(f'#!/bin/sh\nexec {sys.executable} {ROOT}/tests/replaying_vllm.py "$@"\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(program.parent), prepend=":")
    monkeypatch.setenv("VLLM_STARTS", str(log := tmp_path / "starts.jsonl"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    log.touch()
    return SimpleNamespace(
        replays=lambda recording: monkeypatch.setenv("VLLM_RECORDING", recording),
        starts=lambda: [json.loads(line) for line in log.read_text().splitlines()],
    )
