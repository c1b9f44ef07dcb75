"""Request rates against a queue whose waits are known, and against the real llama-server."""

import argparse
import json
import math
import os
from decimal import Decimal, localcontext
from statistics import stdev
from typing import Any

from scipy.optimize import brentq

from adapterbench.stats.change import Change
from adapterbench.views.text import change_text
from benchmarks.common import DEFAULT_EXPERIMENT, fresh_process, print_table
from benchmarks.queue_server import queue_server

SHORT: dict[str, Any] = {
    "engine": "llama.cpp",
    "prompt_tokens": 4,
    "max_new_tokens": 4,
    "arms": ["adapter"],
}


def measured(*options: str, command: str = "", **settings: Any) -> tuple[Any, float]:
    assigned = (f"--set={key}={json.dumps(value)}" for key, value in settings.items())
    words = [*filter(None, [command]), DEFAULT_EXPERIMENT, *options, *assigned, "--json"]
    found, seconds = fresh_process("run.py", *words)
    return found["results"][0] if "results" in found else found, seconds


def against(url: str, **settings: Any) -> Any:
    names = ["--endpoint", url, "--base-name=base", "--adapter-name=adapter"]
    settings = {"max_new_tokens": 2, "num_inference_runs": 1} | settings
    return measured(*names, arms=["adapter"], **settings)[0]


def mean_wait(rate: float, service: float) -> float:
    load = rate * service
    return load * service / (2 - 2 * load)


def unqueued(url: str, service: dict[str, float], rate: float = 10) -> dict[str, float]:
    """What a request takes without its wait: the service, HTTP, and waking both processes.

    Requests back to back would miss the last of those, so this is taken at a low rate.
    """
    rows = against(url, request_rate=rate, traffic_s=20)["concurrency"]
    taken = {row["arm"]: row["time_to_first_token"]["value"] for row in rows}
    found = {arm: taken[arm] - mean_wait(rate, own) for arm, own in service.items()}
    print("Without a wait, ms:", *(f"{arm} {1000 * each:.1f}" for arm, each in found.items()))
    return found


def waits(seconds: float = 170, rate: float = 50) -> None:
    """The base is at half of its capacity, and the adapter at 80%."""
    service = {"base": 0.5 / rate, "adapter": 0.8 / rate}
    with queue_server(**service) as (url, _):
        alone = unqueued(url, service, rate / 5)
        result = against(url, request_rate=rate, traffic_s=seconds)
    rows = []
    for row in result["concurrency"]:
        load = rate * (own := service[row["arm"]])
        wait, theory = row["time_to_first_token"]["value"] - alone[row["arm"]], mean_wait(rate, own)
        figures = [f"{1000 * wait:.2f}", f"{1000 * theory:.2f}", f"{wait / theory - 1:+.1%}"]
        rows.append([f"{load:.0%}", row["requests"], *figures])
    print_table(["Of capacity", "Requests", "Mean wait, ms", "Theory", "Error"], rows)


def slower_waits() -> None:
    """A millisecond of the client's is a smaller part of these."""
    waits(rate=20)


def share_that_waits_under(limit: float, rate: float, service: float) -> float:
    """Erlang's formula for Poisson arrivals and one fixed service time."""
    with localcontext(prec=60):
        steps = range(math.floor(limit / service) + 1)
        powers = [Decimal(rate) * (n * Decimal(service) - Decimal(limit)) for n in steps]
        terms = ((-x).exp() * x**n / math.factorial(n) for n, x in enumerate(powers))
        return (1 - rate * service) * float(sum(terms))


def _excess(rate: float, limit: float, service: float) -> float:
    return share_that_waits_under(limit, rate, service) - 0.9


def highest(seconds: float = 15) -> None:
    service, target, rows = {"base": 0.010, "adapter": 0.0125}, 0.045, []
    with queue_server(**service) as (url, _):
        alone = unqueued(url, service)
        settings = {"traffic_s": seconds, "latency_target": {"first_token_ms": 1000 * target}}
        result = against(url, request_rate=[40, 60, 80, 120], **settings)
    for found in result["highest_rates"]:
        own = service[found["arm"]]
        theory = brentq(_excess, 1, 0.99 / own, args=(target - alone[found["arm"]], own))
        error = f"{found['request_rate'] / theory - 1:+.1%}"
        rows.append([found["arm"], found["request_rate"], found["range"], f"{theory:.1f}", error])
    print_table(["Arm", "Highest rate", "Range", "Theory", "Error"], rows)


def planted(runs: int = 5) -> None:
    """The adapter takes 10% longer. At 30% of capacity, the queue makes that 12.9%."""
    with queue_server(base=0.030, adapter=0.033) as (url, _):
        for seed in range(runs):
            result = against(url, request_rate=10, traffic_s=5, seed=seed)
            found = result["concurrency"][1]["time_to_first_token"]
            print(change_text(Change(found["change_pct"], found["change_ci_pct"])), flush=True)


def client() -> None:
    """The client has one core, and the server another."""
    cores = os.sched_getaffinity(0)
    with queue_server(base=0.001, adapter=0.001) as (url, pid):
        os.sched_setaffinity(pid, {max(cores)})
        os.sched_setaffinity(0, {min(cores)})
        for tokens in (2, 16):
            result = against(url, request_rate=[100, 200], traffic_s=5, max_new_tokens=tokens)
            for row in result["concurrency"]:
                keys = ("requests_per_second", "time_to_first_token", "time_to_first_token_p99")
                figures = row["ended"] or {key: row[key]["value"] for key in keys}
                print(f"{tokens} tokens:", row["request_rate"], row["arm"], figures)
    os.sched_setaffinity(0, cores)


def sweeps(runs: int = 3) -> None:
    """Each has another schedule."""
    target = {"first_token_ms": 1000, "between_tokens_ms": 200}
    print_table(["Wall, s", "Base", "One adapter", "Mix of 20", "LoRA off"], [])
    for seed in range(runs):
        result, seconds = measured(
            **SHORT,
            request_rate=[1.5, 3, 6],
            traffic_s=10,
            latency_target=target,
            mixed_adapters=20,
            time_budget_s=6,
            seed=seed,
        )
        cells = (f"{each['request_rate']} {each['range']}" for each in result["highest_rates"])
        print(f"| {seconds:.0f} | {' | '.join(cells)} |", flush=True)


def control(runs: int = 10) -> None:
    """Each run starts two servers with LoRA off, and one with it on."""
    print_table(["Control", "Enabling"], [])
    controls = []
    for _ in range(runs):
        found = measured(**SHORT, time_budget_s=6)[0]["enabling_lora"]
        controls.append(found["control"])
        parts = (found["control"], found["enabling"])
        cells = (
            change_text(Change(part["overhead_pct"], part["overhead_ci_pct"])) for part in parts
        )
        print(f"| {' | '.join(cells)} |", flush=True)
    held = sum(low <= 0 <= high for low, high in (each["overhead_ci_pct"] for each in controls))
    scatter = stdev(each["overhead_pct"] for each in controls)
    print(f"The control held zero in {held} of {runs}, with an SD of {scatter:.2f}.")


def fit() -> None:
    brief: dict[str, Any] = {"adapter_counts": [1, 20], "prompt_tokens": 8, "max_new_tokens": 2}
    one, many = measured(command="serving", **brief, num_inference_runs=1)[0]["serving"]["loaded"]
    loaded = one["size_per_adapter_mb"] + 19 * many["size_per_adapter_mb"]
    found = measured("--adapters=20", command="fit", **brief)[0]["inference"]["parts"]
    planned = one["size_per_adapter_mb"] + found["further_adapters"]
    print(f"20 adapters: {planned:.2f} MiB by fit, and {loaded:.2f} loaded by serving.")


def main() -> None:
    every = (waits, slower_waits, highest, planted, client, sweeps, control, fit)
    checks: dict[str, Any] = {check.__name__: check for check in every}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="+", choices=checks)
    for name in parser.parse_args().checks:
        checks[name]()


if __name__ == "__main__":
    main()
