"""`ship` on a card."""

import gc
from pathlib import Path

import peft
import pytest
import torch
from chat_models import as_its_readme_says
from checkpoints import save_adapter
from fake_hub import QuietHandler, serving_as_the_hub

from adapterbench import load
from adapterbench.engines.llama_cpp.placement import ServerDevice
from adapterbench.engines.llama_cpp.server import LLAMA_SERVER, llama_server
from adapterbench.runner import supervisor
from benchmarks.small_labeller import LABEL_ROWS, plain_matches
from benchmarks.small_model import save_small_model

IN_TORCH = "--llama-server=none"


@pytest.fixture
def ship(cli, scoring):
    def run(folder, *flags):
        found = cli(
            "ship",
            folder,
            *scoring,
            "--set=answer_samples=3",
            "--set=quality_tokens=12",
            "--json",
            *flags,
        ).json()
        assert load(found["path"]).run_info.hardware.device == "cuda"
        return found | {"forms": {form["name"]: form for form in found["forms"]}}

    return run


@pytest.fixture
def requests_to_the_hub(monkeypatch, tmp_path):
    asked = []

    class Refusing(QuietHandler):
        def do_HEAD(self):
            asked.append(self.path)
            self.send_error(404)

        do_GET = do_HEAD

    with serving_as_the_hub(Refusing, monkeypatch, tmp_path / "hub"):
        yield asked


def marks_by_its_readme(folder):
    names = as_its_readme_says(Path(folder))
    assert names["model"].device.type == "cuda"
    return plain_matches(names["model"], names["tokenizer"], LABEL_ROWS[:6])


@pytest.mark.replayed
@pytest.mark.parametrize("form", ["merged", "merged-4bit"])
def test_a_written_form_loads_and_nothing_is_downloaded(
    ship, labellers, monkeypatch, requests_to_the_hub, form
):
    if form == "merged-4bit":
        # bitsandbytes looks for a kernel as it is imported, which only a fresh process shows.
        monkeypatch.setattr("adapterbench.commands.ship.writing.supervise", supervisor.supervise)
    found = ship(labellers / "good", IN_TORCH, "--write=out", f"--form={form}")
    assert (found["write_error"], found["forms"][form]["exact_match"]) == (None, 1)
    assert marks_by_its_readme("out") == [1] * 6
    assert requests_to_the_hub == []


@pytest.mark.llama_cpp
def test_the_gguf_forms_are_built_and_get_the_card_to_themselves(ship, labellers, monkeypatch):
    held, serve = [], ServerDevice.serve

    def noting_what_torch_holds(*arguments):
        held.append(torch.cuda.memory_allocated())
        return serve(*arguments)

    monkeypatch.setattr(ServerDevice, "serve", noting_what_torch_holds)
    gc.collect()
    before = torch.cuda.memory_allocated()
    named = ["--form=gguf-q8_0", "--form=gguf-q4_k_m"]
    found = ship(labellers / "good", "--write=out", *named)
    forms = found["forms"]
    assert found["write_error"] is None
    assert [forms[name]["exact_match"] for name in ("gguf-q8_0", "gguf-q4_k_m")] == [1, 1]
    assert forms["gguf-q8_0"]["shift"] < 0.01
    assert held[0] - before < 0.1 * forms["adapter"]["size_mb"] * 2**20
    with llama_server(
        LLAMA_SERVER.find(None), Path("out/model.gguf").resolve(), [], {}, 60
    ) as server:
        asked = {"prompt": "00 b:", "n_predict": 3, "temperature": 0}
        assert server.client.ask("/completion", asked)["content"] == " on"


@pytest.fixture
def large(suite):
    """A LoRA on every layer of a model whose weights outweigh its work, and the model's bytes."""
    shape = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 2}
    base = save_small_model(suite / "base", **shape)
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", r=1)
    save_adapter(suite / "adapter", base, config)
    return suite / "adapter", (base / "model.safetensors").stat().st_size


def test_a_form_that_fits_only_alone_is_scored_and_the_advice_names_the_rest(
    ship, leave_free, large
):
    folder, size = large
    leave_free(int(1.7 * size))
    found = ship(folder, IN_TORCH, "--set=device=cuda:0", "--write=out")
    merged = found["forms"]["merged"]
    assert (merged["fits_only_alone"], merged["overhead_pct"]) == (True, None), merged["skipped"]
    assert (merged["keeps_quality"], merged["size_mb"]) == (True, pytest.approx(size / 2**20, 0.01))
    assert merged["answer_loss"] == pytest.approx(found["forms"]["adapter"]["answer_loss"], 1e-4)
    assert (found["choice"], found["write_error"]) == ("merged", None)
    assert found["advice"].startswith("Ship merged, which keeps the adapter's quality.")
    assert "but not for the timing" in found["advice"]
    assert found["forms"]["merged-into-4bit"]["skipped"] == "it does not fit in memory, even alone"
    assert found["advice"].endswith("merged-into-4bit, gguf-q8_0, gguf-q4_k_m.")
