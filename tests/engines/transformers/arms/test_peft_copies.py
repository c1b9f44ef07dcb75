"""Each copy of PEFT runs only its own code. These copies are stubs, which import at once."""

import sys
from importlib import import_module

import peft as installed
import pytest
import torch
import transformers

from adapterbench.engines.transformers.arms.peft_copies import PeftCopies

PATCHING = """
import functools, torch, transformers.activations as activations
from transformers.models.llama.modeling_llama import LlamaMLP

@functools.wraps(LlamaMLP.forward)
def forward(self): return "a"

LlamaMLP.forward = forward
LlamaMLP.added = property(forward)
torch.nn.functional.celu = functools.partial(forward, None)
activations.ACT2CLS["planted"] = forward
"""


@pytest.fixture
def stub(tmp_path):
    def write(name, init="", **modules):
        (package := tmp_path / name / "peft").mkdir(parents=True)
        for module, code in {"__init__": f"NAME = {name!r}\n{init}", **modules}.items():
            (package / f"{module}.py").write_text(code)
        return str(package.parent)

    return write


def import_both(copies, *folders):
    found = []
    for folder in folders:
        with copies.using(folder):
            found.append(import_module("peft"))
    return found


def test_a_late_import_gives_the_active_copy(stub):
    init, late = "def ask():\n from peft.late import NAME\n return NAME", "from . import NAME"
    a, b = stub("a", init, late=late, only_a=""), stub("b", init, late=late)
    with PeftCopies() as copies:
        first, second = import_both(copies, a, b)
        for folder, copy, name in [(a, first, "a"), (b, second, "b")] * 2:
            copies.activate(folder)
            assert copy.ask() == name
        copies.activate(a)
        import_module("peft.only_a")
        copies.activate(b)
        for absent in ("peft.only_a", "peft.tuners"):
            with pytest.raises(ModuleNotFoundError):
                import_module(absent)
    assert (sys.modules["peft"], "peft.late" in sys.modules) == (installed, False)


def test_patches_stand_only_while_their_copy_is_active(stub):
    from transformers.activations import ACT2CLS
    from transformers.models.llama.modeling_llama import LlamaMLP

    def state():
        added = vars(LlamaMLP).get("added")
        return LlamaMLP.forward, added, torch.nn.functional.celu, ACT2CLS.get("planted")

    a, b, clean = stub("a", PATCHING), stub("b"), state()
    with PeftCopies() as copies:
        import_both(copies, a, b)
        for _ in range(2):
            assert state() == clean
            copies.activate(a)
            assert all(now is not was for now, was in zip(state(), clean, strict=True))
            assert (LlamaMLP.forward(None), torch.nn.functional.celu()) == ("a", "a")
            copies.activate(b)
        copies.activate(a)
    assert state() == clean


def test_a_module_that_one_copy_imports_first(stub, tmp_path, monkeypatch):
    """It patches that module, which also imports one of PEFT's classes."""
    (tmp_path / "unseen.py").write_text("from peft import Model\ndef work(): return 'plain'")
    monkeypatch.setattr(transformers, "__path__", [*transformers.__path__, str(tmp_path)])
    patch = "import transformers.unseen as unseen\nunseen.work = lambda: 'a'"
    a, b = stub("a", f"class Model: pass\n{patch}"), stub("b", "class Model: pass")
    with PeftCopies() as copies:
        first, second = import_both(copies, a, b)
        unseen = sys.modules.pop("transformers.unseen")
        assert (unseen.work(), unseen.Model) == ("plain", second.Model)
        copies.activate(a)
        assert (unseen.work(), unseen.Model) == ("a", first.Model)
