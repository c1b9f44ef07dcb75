"""The sections that a server adds to a result: under load, and the cost of enabling LoRA."""

from adapterbench.schema.sections import HasChange, Overhead, Section
from adapterbench.stats.change import Interval


class LoadFigure(HasChange):
    """The change is against the base under the same load."""

    value: float
    value_ci: Interval | None = None


class UnderLoad(Section):
    """One arm's figures under one load, which is either `clients` or a `request_rate`."""

    clients: int | None = None
    request_rate: float | None = None
    arm: str
    adapters: int
    rounds: int = 0
    requests: int | None = None
    ended: str | None = None
    """Why it has no figures."""
    time_to_first_token: LoadFigure | None = None
    time_to_first_token_p90: LoadFigure | None = None
    time_to_first_token_p99: LoadFigure | None = None
    time_between_tokens: LoadFigure | None = None
    time_between_tokens_p99: LoadFigure | None = None
    tokens_per_second: LoadFigure | None = None
    requests_per_second: LoadFigure | None = None
    within_target: float | None = None
    """The share of its requests that met `latency_target`."""


class HighestRate(Section):
    """The most requests a second at which an arm meets the latency target.

    The limit of its range is None where no rate that was tried was high enough.
    """

    arm: str
    adapters: int
    request_rate: float | None = None
    """None if the lowest rate tried missed the target."""
    is_least: bool = False
    """The target held at every rate that has a figure, so the highest lies above."""
    range: tuple[float, float | None]


class Enabling(Section):
    """What it costs a server to have LoRA on, and to use an adapter."""

    enabling: Overhead
    """The base in the server with LoRA on, against the base in one with LoRA off."""
    using: Overhead | None = None
    """The adapter against the base, in the same server."""
    total: Overhead | None = None
    control: Overhead | None = None
    """Of two servers with LoRA off."""
    between_processes_sd: float
    """The chance difference between two servers that the intervals allow for."""
