"""Checks request rates against a mock queue whose waits are known, and on a real llama-server."""

import math
import os
from decimal import Decimal, localcontext
from typing import Any

from scipy.optimize import brentq

from benchmarks.harness import (
    DEFAULT_EXPERIMENT,
    Table,
    error_text,
    judged,
    main,
    overhead_text,
    product,
    repeats,
)
from benchmarks.queue_server import queue_server

SHORT_REQUESTS: dict[str, Any] = {
    "engine": "llama.cpp",
    "prompt_tokens": 4,
    "max_new_tokens": 4,
    "arms": ["adapter"],
}


def waits(seconds: float = 170.0, rates: tuple[float, ...] = (50.0, 20.0)) -> None:
    """Sets mean waits against theory, with the base at 50% of capacity and the adapter at 80%."""
    for rate in rates:
        service_s = {"base": 0.5 / rate, "adapter": 0.8 / rate}
        with queue_server(**service_s) as (url, _):
            unqueued = _time_without_a_wait(url, service_s, rate=rate / 5)
            result = _send_traffic(url, request_rate=rate, traffic_s=seconds)
        headings = ["Of capacity", "Service, ms", "Requests", "Mean wait, ms", "Theory", "Error"]
        table = Table(*headings, aim="within 10%")
        for row in result["concurrency"]:
            service = service_s[row["arm"]]
            wait = row["time_to_first_token"]["value"] - unqueued[row["arm"]]
            theory = _mean_wait(rate, service)
            table.add(
                f"{rate * service:.0%}",
                f"{1000 * service:.0f}",
                row["requests"],
                f"{1000 * wait:.2f}",
                f"{1000 * theory:.2f}",
                error_text(wait, theory, within=0.1),
            )


def highest(seconds: float = 15.0) -> None:
    """Sets the highest rate at which 90% of first tokens take under 45 ms against theory."""
    service_s, target_s = {"base": 0.010, "adapter": 0.0125}, 0.045
    with queue_server(**service_s) as (url, _):
        unqueued = _time_without_a_wait(url, service_s, rate=10)
        result = _send_traffic(
            url,
            request_rate=[40, 60, 80, 120],
            traffic_s=seconds,
            latency_target={"first_token_ms": 1000 * target_s},
        )
    table = Table("Arm", "Highest rate", "Range", "Theory", "Error", aim="within 10%")
    for found in result["highest_rates"]:
        arm, rate = found["arm"], found["request_rate"]
        theory = _highest_rate(wait_limit=target_s - unqueued[arm], service=service_s[arm])
        error = error_text(rate, theory, within=0.1) if rate else judged("no rate", met=False)
        table.add(arm, rate, found["range"], f"{theory:.1f}", error)


def planted(runs: int = 5) -> None:
    """Looks for an adapter that takes 10% longer. At 30% of capacity, the queue makes it 12.9%."""
    table = Table("Seed", "Change in the time to the first token")
    with queue_server(base=0.030, adapter=0.033) as (url, _):
        for seed in repeats(runs):
            result = _send_traffic(url, request_rate=10, traffic_s=5, seed=seed)
            found = result["concurrency"][1]["time_to_first_token"]
            table.add(seed, overhead_text(found, "change"))


def client(seconds: float = 5.0) -> None:
    """Finds the rates that the client keeps up on one core, with the mock on another."""
    headings = ["Tokens", "Rate", "Arm", "Requests a second", "First token, s", "Its p99"]
    table = Table(*headings, aim="200 requests a second")
    keys = ("requests_per_second", "time_to_first_token", "time_to_first_token_p99")
    cores = os.sched_getaffinity(0)
    with queue_server(base=0.001, adapter=0.001) as (url, pid):
        os.sched_setaffinity(pid, {max(cores)})
        os.sched_setaffinity(0, {min(cores)})
        for tokens in (2, 16):
            result = _send_traffic(
                url, request_rate=[100, 200], traffic_s=seconds, max_new_tokens=tokens
            )
            for row in result["concurrency"]:
                if row["ended"]:
                    figures = [judged(row["ended"], met=False)]
                else:
                    figures = [row[key]["value"] for key in keys]
                table.add(tokens, row["request_rate"], row["arm"], *figures)
    os.sched_setaffinity(0, cores)


def sweeps(runs: int = 3) -> None:
    """Finds the highest rates of the real llama-server, with another schedule in each run."""
    aim = "under 5 minutes, and ranges that overlap"
    table = Table("Wall, s", "Base", "One adapter", "Mix of 20", "LoRA off", aim=aim)
    for seed in repeats(runs):
        done = product(
            DEFAULT_EXPERIMENT,
            **SHORT_REQUESTS,
            request_rate=[1.5, 3, 6],
            traffic_s=10,
            latency_target={"first_token_ms": 1000, "between_tokens_ms": 200},
            mixed_adapters=20,
            time_budget_s=6,
            seed=seed,
        )
        rates = [f"{each['request_rate']} {each['range']}" for each in done.result["highest_rates"]]
        table.add(judged(f"{done.seconds:.0f}", met=done.seconds < 300), *rates)


def _send_traffic(url: str, **settings: Any) -> Any:
    """Returns the result of a run against the mock."""
    endpoint = ["--endpoint", url, "--base-name=base", "--adapter-name=adapter"]
    brief: dict[str, Any] = {"arms": ["adapter"], "max_new_tokens": 2, "num_inference_runs": 1}
    return product(DEFAULT_EXPERIMENT, *endpoint, **(brief | settings)).result


def _time_without_a_wait(url: str, service_s: dict[str, float], rate: float) -> dict[str, float]:
    """Returns each arm's seconds for the service, for HTTP, and for waking both processes.

    Requests back to back would miss the waking, so this is taken at a low rate.
    """
    rows = _send_traffic(url, request_rate=rate, traffic_s=20)["concurrency"]
    taken = {row["arm"]: row["time_to_first_token"]["value"] for row in rows}
    found = {arm: taken[arm] - _mean_wait(rate, service) for arm, service in service_s.items()}
    print("Without a wait, ms:", *(f"{arm} {1000 * each:.1f}" for arm, each in found.items()))
    return found


def _mean_wait(rate: float, service: float) -> float:
    """Returns the mean wait in theory, for Poisson arrivals and one fixed service time."""
    load = rate * service
    return load * service / (2 - 2 * load)


def _highest_rate(wait_limit: float, service: float) -> float:
    """Returns the rate at which, in theory, 90% of the requests wait less than the limit."""

    def excess(rate: float) -> float:
        return _share_that_waits_under(wait_limit, rate, service) - 0.9

    return float(brentq(excess, 1, 0.99 / service))


def _share_that_waits_under(limit: float, rate: float, service: float) -> float:
    """Applies Erlang's formula for Poisson arrivals and one fixed service time."""
    with localcontext(prec=60):
        steps = range(math.floor(limit / service) + 1)
        powers = [Decimal(rate) * (n * Decimal(service) - Decimal(limit)) for n in steps]
        terms = ((-x).exp() * x**n / math.factorial(n) for n, x in enumerate(powers))
        return (1 - rate * service) * float(sum(terms))


if __name__ == "__main__":
    main(waits, highest, planted, client, sweeps)
