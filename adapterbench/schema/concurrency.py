"""The section that the setting `concurrency` adds to a result."""

from adapterbench.schema.sections import Section
from adapterbench.stats.estimate import Interval


class LoadFigure(Section):
    """The change is against the base under the same load."""

    value: float
    value_ci: Interval | None = None
    change_pct: float | None = None
    change_ci_pct: Interval | None = None


class UnderLoad(Section):
    clients: int
    arm: str
    adapters: int
    rounds: int
    time_to_first_token: LoadFigure
    time_between_tokens: LoadFigure | None = None
    time_between_tokens_p99: LoadFigure | None = None
    tokens_per_second: LoadFigure
