"""llama.cpp on GPUs. The cards are faked, since its CPU build is the one at hand."""

import os
import shutil
import sys
from unittest.mock import Mock

import pytest

from adapterbench.engines.llama_cpp.placement import Gpu, ServerDevice, gpus_wanted
from adapterbench.engines.llama_cpp.server import LlamaServer
from adapterbench.experiment.loading import load_one

# The real server on the CPU, which leaves a file that names its card for as long as it lives.
SERVER = """
import os, sys
from pathlib import Path

here, words = Path(__file__).parent, sys.argv[1:]
servers = [f.read_text() for f in here.glob("*.pid") if Path("/proc", f.stem).exists()]
if Path(__file__).name == "nvidia-smi":
    print(*(f"GPU-{{card}}" for card in [*servers, *{strangers}]), sep="\\n")
elif words == ["--list-devices"]:
    for card, free in {{"CUDA0": 9000, "CUDA1": 9500}}.items():
        print(f"  {{card}}: Card (24000 MiB, {{free - 1500 * servers.count(card)}} MiB free)")
else:
    place = words.index("--device") + 1
    (here / f"{{os.getpid()}}.pid").write_text(words[place])
    words[place] = "none"
    os.execv({real!r}, [{real!r}, *words])
"""


@pytest.fixture
def two_cards(tmp_path, monkeypatch):
    """Puts a llama-server with two cards on PATH, on which `strangers` compute too."""

    def install(strangers):
        (folder := tmp_path / "bin").mkdir()
        code = SERVER.format(real=shutil.which("llama-server"), strangers=strangers)
        for name in ("llama-server", "nvidia-smi"):
            (folder / name).write_text(f"#!{sys.executable} -I\n{code}")
            (folder / name).chmod(0o755)
        monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
        return folder

    return install


@pytest.mark.llama_cpp
@pytest.mark.parametrize(("stranger", "is_warned"), [("CUDA0", False), ("CUDA1", True)])
def test_a_run_warns_of_another_process_on_its_card(
    experiment, cli, two_cards, stranger, is_warned
):
    two_cards([stranger])
    folder = experiment(engine="llama.cpp", device="auto", prompts={"a": ["Hi"]})
    [result] = cli(folder, "--json").json()["results"]
    shared = [text for text in result["run_info"]["warnings"] if "used the same GPU" in text]
    assert (result["run_info"]["hardware"]["device"], bool(shared)) == ("cuda", is_warned)
    assert all(text.startswith("1 other process") for text in shared)


@pytest.mark.llama_cpp
def test_the_forms_of_ship_share_one_card_and_have_peaks_there(labellers, scoring, cli, two_cards):
    folder = two_cards(["CUDA1"])
    flags = ["--set=device=auto", "--set=answer_samples=3", "--memory=1.5", "--json"]
    found = cli("ship", labellers / "good", *scoring, *flags).json()
    served = [form for form in found["forms"] if form["name"].startswith("gguf")]
    assert [(f["peak_accelerator_memory_mb"], f["fits"]) for f in served] == [(1500, True)] * 2
    assert [file.read_text() for file in folder.glob("*.pid")] == ["CUDA1"] * 2
    assert any("1 other process" in warning for warning in found["warnings"])


@pytest.mark.parametrize(("gib", "cards"), [(4, "CUDA1"), (10, "CUDA1,CUDA0")])
def test_it_gets_the_fewest_cards_and_all_layers(experiment, two_cards, gib, cards):
    program = str(two_cards([]) / "llama-server")
    loaded = load_one(experiment(engine="llama.cpp", device="auto"))
    device = ServerDevice(loaded, program, gpus_wanted(loaded, program), gib * 2**30)
    hardware, options = device.describe(), device.options()
    assert [options[key] for key in ("device", "gpu-layers", "fit")] == [cards, "all", "off"]
    assert (hardware.device, hardware.num_accelerators) == ("cuda", cards.count("CUDA"))


@pytest.mark.parametrize(
    ("device", "chosen"), [("cuda:1", ["CUDA1"]), ("cuda", ["CUDA10", "CUDA1"])]
)
def test_a_card_is_chosen_by_its_whole_number(experiment, monkeypatch, device, chosen):
    listed = [Gpu("CUDA1", "Card", 10), Gpu("CUDA10", "Card", 20), Gpu("Vulkan1", "Card", 30)]
    monkeypatch.setattr("adapterbench.engines.llama_cpp.placement.gpus_of", lambda program: listed)
    loaded = load_one(experiment(engine="llama.cpp", device=device))
    assert [gpu.id for gpu in gpus_wanted(loaded, "llama-server")] == chosen


@pytest.mark.parametrize("on_gpu", [False, True])
def test_it_captures_no_graph_inside_a_turn(on_gpu):
    replies = {"/props": {"default_generation_settings": {"n_ctx": 64}}, "/lora-adapters": []}
    client = Mock(ask=replies.get)
    assert LlamaServer(client, 0, os.getpid(), on_gpu).takes_turns is not on_gpu
