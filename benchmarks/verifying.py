"""Checks `verify` and runs in vLLM, against real servers.

It needs llama-server and vllm on PATH, and uses the labeller of experiments/lora/labeller-r8.
"""

import json
import random
import shlex
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

from huggingface_hub import snapshot_download
from safetensors.numpy import load_file, save_file

from adapterbench.engines.llama_cpp.conversion import Conversion
from adapterbench.engines.llama_cpp.server import LLAMA_SERVER
from adapterbench.engines.servers.client import Client
from adapterbench.engines.servers.process import started
from adapterbench.engines.vllm.server import VLLM
from adapterbench.experiment.loading import load_one
from adapterbench.settings.layers import Layer
from adapterbench.stats.change import Change
from adapterbench.views.text import change_text
from benchmarks import labelling
from benchmarks.harness import (
    DEFAULT_EXPERIMENT,
    DEFAULT_MODEL,
    ROOT,
    Finished,
    Table,
    count_holding,
    judged,
    main,
    overhead_text,
    product,
    scratch_suite,
    sd,
)
from benchmarks.small_labeller import write_rows

LABELLER = ROOT / "experiments" / "lora" / "labeller-r8"
_WEIGHTS = "adapter_model.safetensors"
_ROWS_OF_A_RUN = 12
_OTHER_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}: {{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)
_DAMAGED = {
    "weaker": ("90% of `lora_alpha`", "scale"),
    "partial": ("A third of the layers missing", "weights"),
    "idle": ("The adapter is not applied", "not_applied"),
}
"""The damaged copies of the labeller, each with its description and its right cause."""


def sound(runs: int = 10) -> None:
    """Verifies the labeller in three precisions. Each run has 12 rows of its own."""
    table = Table("Server", "Verified", "Distance", "Tolerance", aim="every run is verified")
    with scratch_suite() as folder:
        servers: dict[str, Callable[[], AbstractContextManager[Client]]] = {
            "vLLM, float32": lambda: _vllm(labelling.MODEL, "--dtype=float32"),
            "vLLM, bfloat16": lambda: _vllm(labelling.MODEL, "--dtype=bfloat16"),
            "llama.cpp, q8_0": lambda: _llama_cpp(folder, labelling.MODEL),
        }
        held_out = labelling.rows()[300:]
        for name, serving in servers.items():
            with serving() as client, ThreadPoolExecutor(2) as pool:
                jobs = []
                for run in range(runs):
                    rows = held_out[run * _ROWS_OF_A_RUN :][:_ROWS_OF_A_RUN]
                    data = write_rows(folder / f"{run}.jsonl", rows)
                    jobs.append(pool.submit(_verify, client, dataset=data, num_threads=1))
                found = [job.result().json for job in jobs]
            count = sum(each["verified"] is True for each in found)
            table.add(
                name,
                judged(f"{count} of {runs}", met=count == runs),
                _range_of([each["distance"] for each in found]),
                _range_of([each["tolerance"] for each in found]),
            )


def _range_of(values: Sequence[float | None]) -> str:
    known = [value for value in values if value is not None]
    return f"{min(known):.3f} to {max(known):.3f}" if known else "-"


def faults() -> None:
    """Serves the labeller wrongly in six ways, in vLLM (bfloat16) and in llama.cpp (q8_0)."""
    table = Table("Server", "Fault", "Cause", "Distance", "Tolerance", aim="each gets its cause")
    with scratch_suite() as folder:
        copies = _damaged_copies(folder)
        (template := folder / "other.jinja").write_text(_OTHER_TEMPLATE)
        wrong_bases = {
            "base": "The plain base for its Instruct one",
            "template": "Another chat template",
            "stop": "A lost end token",
        }

        def add(server: str, fault: str, cause: str, client: Client, name: str) -> None:
            found = _verify(client, name, num_threads=1).json
            cell = judged(found["cause"], met=found["cause"] == cause)
            table.add(server, fault, cell, found["distance"] or "-", found["tolerance"] or "-")

        def in_vllm() -> None:
            with _vllm(labelling.MODEL, adapters=copies) as client:
                for name, (fault, cause) in _DAMAGED.items():
                    add("vLLM", fault, cause, client, name)
                names = ["--base-name", labelling.MODEL, "--adapter-name", "partial"]
                ran = _at(client, LABELLER, *names, num_threads=1).json["results"][0]
                refused = "no overhead" if not ran["headline"] else "**an overhead**"
                table.add("vLLM", "A run with the missing layers", refused, "-", "-")
            servers = {
                "base": [DEFAULT_MODEL],
                "template": [labelling.MODEL, f"--chat-template={template}"],
                "stop": [str(_without_its_end_token(folder))],
            }
            for cause, arguments in servers.items():
                with _vllm(*arguments) as client:
                    add("vLLM", wrong_bases[cause], cause, client, "labeller")

        def in_llama_cpp() -> None:
            for name, (fault, cause) in _DAMAGED.items():
                adapter = _as_vllm_reads(copies[name])
                with _llama_cpp(folder, labelling.MODEL, adapter=adapter) as client:
                    add("llama.cpp", fault, cause, client, "labeller")
            servers = {
                "base": [DEFAULT_MODEL],
                "template": [labelling.MODEL, "--chat-template-file", str(template)],
                "stop": [labelling.MODEL, "--ignore-eos"],
            }
            for cause, arguments in servers.items():
                with _llama_cpp(folder, *arguments) as client:
                    add("llama.cpp", wrong_bases[cause], cause, client, "labeller")

        with ThreadPoolExecutor(2) as pool:
            for job in [pool.submit(in_vllm), pool.submit(in_llama_cpp)]:
                job.result()


def _damaged_copies(folder: Path) -> dict[str, Path]:
    """Returns copies of the labeller. In two, some tensors have a prefix that vLLM ignores."""
    copies = {name: Path(shutil.copytree(LABELLER, folder / name)) for name in _DAMAGED}
    _edit(copies["weaker"] / "adapter_config.json", lora_alpha=0.9 * 32)
    tensors = load_file(LABELLER / _WEIGHTS)
    for name, layers in (("partial", range(0, 30, 3)), ("idle", range(30))):
        renamed = {}
        for key, tensor in tensors.items():
            is_lost = int(key.split(".layers.")[1].partition(".")[0]) in layers
            renamed[key.replace(".layers.", ".wrapped.layers.") if is_lost else key] = tensor
        save_file(renamed, copies[name] / _WEIGHTS)
    return copies


def _as_vllm_reads(adapter: Path) -> Path:
    """Returns a copy in which the tensors with the wrong prefix are zeros under the right one."""
    copy = Path(shutil.copytree(adapter, adapter.with_name(f"{adapter.name}-zeroed")))
    tensors = {}
    for key, tensor in load_file(adapter / _WEIGHTS).items():
        tensors[key.replace(".wrapped", "")] = 0 * tensor if ".wrapped" in key else tensor
    save_file(tensors, copy / _WEIGHTS)
    return copy


def _without_its_end_token(folder: Path) -> Path:
    files = snapshot_download(labelling.MODEL, allow_patterns=["*.json", "model.safetensors"])
    copy = Path(shutil.copytree(files, folder / "endless"))
    for name in ("config.json", "generation_config.json"):
        _edit(copy / name, eos_token_id=0)
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        _edit(copy / name, eos_token="<|endoftext|>")
    return copy


def _edit(file: Path, **changes: Any) -> None:
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def overhead(seconds: float = 40.0) -> None:
    """Sets a run with engine=vllm against a script that times whole requests in a random order.

    It also times `verify` on that script's server, against a default run.
    """
    result = product(
        LABELLER,
        engine="vllm",
        arms=["adapter", "control"],
        prompt_tokens=32,
        time_budget_s=seconds,
        num_inference_runs=100,
        quality=False,
        lora_off=False,
    ).result
    ours, control = (result["headline"][arm] for arm in ("adapter", "control"))
    flags = result["meta_info"]["engine"]["flags"]
    with _vllm(labelling.MODEL, *flags) as client:
        plain = _by_whole_requests(client, 2 * seconds / 3)
        verifying_s = _verify(client).seconds
    default_s = product(DEFAULT_EXPERIMENT, seed=42).seconds
    (low, high), (plain_low, plain_high) = ours["overhead_ci_pct"], plain.interval or (0, 0)
    table = Table("", "Found", aim="intervals that overlap, zero, and at most 2 default runs")
    table.add("engine=vllm", overhead_text(ours))
    table.add(
        "Plain script", judged(change_text(plain), met=low <= plain_high and plain_low <= high)
    )
    holds_zero = count_holding(0, [control["overhead_ci_pct"]]) == 1
    table.add("Control", judged(overhead_text(control), met=holds_zero))
    took = f"{verifying_s:.0f} s, against {default_s:.0f} s"
    table.add("verify", judged(took, met=verifying_s <= 2 * default_s))
    print(f"\nThe flags were: {shlex.join(flags)}")


def _by_whole_requests(client: Client, seconds: float) -> Change:
    """Returns the adapter's overhead on requests of 32 tokens in and 4 out."""
    rng = random.Random(0)
    models = [labelling.MODEL, "labeller"]

    def request(model: str, prompt: list[int]) -> float:
        body = {"model": model, "prompt": prompt, "max_tokens": 4, "temperature": 0}
        began = time.perf_counter()
        client.ask("/v1/completions", body | {"ignore_eos": True, "cache_salt": str(rng.random())})
        return time.perf_counter() - began

    for model in models:
        request(model, list(range(100, 132)))
    overheads = []
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        prompt = rng.choices(range(100, 40_000), k=32)
        took = {model: request(model, prompt) for model in rng.sample(models, 2)}
        overheads.append(100 * (took["labeller"] / took[labelling.MODEL] - 1))
    mean, half = fmean(overheads), 2 * sd(overheads) / len(overheads) ** 0.5
    return Change(mean, (mean - half, mean + half))


@contextmanager
def _vllm(model: str, *flags: str, adapters: Mapping[str, Path] | None = None) -> Iterator[Client]:
    served = {"labeller": LABELLER, **(adapters or {})}
    command = ["vllm", "serve", model, "--enforce-eager", "--max-model-len=1024", "--enable-lora"]
    command += ["--max-lora-rank=8", "--max-loras=2", "--lora-target-modules", "q_proj", "v_proj"]
    command += [*flags, "--lora-modules", *(f"{name}={path}" for name, path in served.items())]
    with started(VLLM, command, ROOT, 300) as server:
        yield server.client


@contextmanager
def _llama_cpp(folder: Path, model: str, *flags: str, adapter: Path = LABELLER) -> Iterator[Client]:
    settings = Layer("benchmark", {"engine": "llama.cpp", "model_id": model, "dataset": None})
    conversion = Conversion(load_one(adapter, [settings]), lambda event: None)
    lora = conversion.adapter_files()["adapter"]
    assert lora
    shutil.copyfile(lora, folder / "labeller.gguf")
    command = ["llama-server", "--model", str(conversion.base_file()), "--lora", "labeller.gguf"]
    command += ["--threads", "1", "--ctx-size", "2048", "--offline", *flags]
    with started(LLAMA_SERVER, command, folder, 120) as server:
        yield server.client


def _verify(client: Client, name: str = "labeller", **settings: Any) -> Finished:
    # Any setting keeps the result out of results/.
    return _at(client, "verify", LABELLER, "--adapter-name", name, seed=42, **settings)


def _at(client: Client, *arguments: object, **settings: Any) -> Finished:
    """Runs the product against a server. With a temporary folder of its own, it waits for none."""
    flags = ["--endpoint", f"http://{client.address}", "--api-key-env=SERVER_KEY"]
    with scratch_suite() as own:
        environment = {"SERVER_KEY": client.key or "", "TMPDIR": str(own)}
        return product(*arguments, *flags, env=environment, **settings)


if __name__ == "__main__":
    main(sound, faults, overhead)
