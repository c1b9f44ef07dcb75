"""What a server does under load, and what enabling LoRA costs, for the screen and the page."""

from collections.abc import Iterator, Sequence

from adapterbench.experiment.arms import ADAPTER, LORA_OFF
from adapterbench.schema.concurrency import Enabling, HighestRate, LoadFigure, UnderLoad
from adapterbench.schema.result import Result
from adapterbench.settings.values import LatencyTarget
from adapterbench.stats.samples import BASE
from adapterbench.storage.comparability import settings_of
from adapterbench.views.document import Block, Grid, Paragraph
from adapterbench.views.text import MISSING, change_text, milliseconds, number, overhead_text, rough

# The column heading of each figure of `UnderLoad`.
FIGURES = {
    "time_to_first_token": "First token",
    "time_to_first_token_p90": "First, p90",
    "time_to_first_token_p99": "First, p99",
    "time_between_tokens": "Between tokens",
    "time_between_tokens_p99": "Between, p99",
    "tokens_per_second": "Tokens/s",
    "requests_per_second": "Achieved/s",
}
# The figures that are shown for a number of clients, and for a rate of requests.
WITH_CLIENTS = (
    "time_to_first_token",
    "time_between_tokens",
    "time_between_tokens_p99",
    "tokens_per_second",
)
AT_A_RATE = (
    "time_to_first_token",
    "time_to_first_token_p90",
    "time_between_tokens",
    "time_between_tokens_p99",
)
_MEANS = ("time_to_first_token", "time_between_tokens")
_SPOKEN = {BASE: "the base", ADAPTER: "one adapter", LORA_OFF: "LoRA off"}


def target_of(result: Result) -> LatencyTarget | None:
    given = settings_of(result).get("latency_target")
    return LatencyTarget.model_construct(**given) if given else None


def answers(result: Result) -> Iterator[Paragraph]:
    """Yields the main findings: the highest rates on target, and what enabling LoRA costs."""
    if result.highest_rates and (target := target_of(result)):
        *others, last = map(_highest, result.highest_rates)
        rates = f"{', '.join(others)} and {last}" if others else last
        yield Paragraph(f"Requests a second that hold the target: {rates}.", "bold")
        yield Paragraph(f"  {_target(target)}", tight=True)
    if result.enabling_lora:
        first, *rest = _enabling(result.enabling_lora)
        yield Paragraph(first, "bold")
        yield from (Paragraph(f"  {text}", tight=True) for text in rest)


def tables(rows: Sequence[UnderLoad], detailed: bool) -> Iterator[Block]:
    if with_clients := [row for row in rows if row.clients]:
        about = "Under load: the base's figures, and each model's change with its 95% interval."
        yield Paragraph(about)
        yield _by_clients(with_clients)
    at_a_rate = [row for row in rows if row.request_rate and not row.ended]
    if at_a_rate:
        yield Paragraph("At each rate, in requests a second. Times are from arrival, in ms.")
        yield _by_rate(at_a_rate, detailed)
    changes = _changes(at_a_rate, tuple(FIGURES) if detailed else _MEANS)
    if changes.rows:
        yield Paragraph("Each model's change against the base, with its 95% interval.")
        yield changes
    for place, row in enumerate(row for row in rows if row.ended):
        text = f"No figure for {row.arm} from {row.request_rate:g} a second up. {row.ended}"
        yield Paragraph(text, "warning", tight=place > 0)


def _highest(found: HighestRate) -> str:
    """Returns a phrase for the highest rate at which an arm held the latency target."""
    low, high = found.range
    mix = f"the mix of {found.adapters}" if found.adapters > 1 else found.arm
    arm = _SPOKEN.get(found.arm, mix)
    bounds = f"{low:.3g} or more" if high is None else f"{low:.3g} to {high:.3g}"
    if found.request_rate is None:
        return f"none of those tried with {arm} ({bounds})"
    if found.is_least and low:
        return f"at least {low:.3g} with {arm} (it held at {found.request_rate:g})"
    return f"{found.request_rate:.3g} with {arm} ({bounds})"


def _target(target: LatencyTarget) -> str:
    limits = {
        "to the first token": target.first_token_ms,
        "between tokens": target.between_tokens_ms,
    }
    parts = " and ".join(f"{limit:,g} ms {what}" for what, limit in limits.items() if limit)
    return f"The target is at most {parts}, for {100 * target.share:g}% of the requests."


def _enabling(found: Enabling) -> Iterator[str]:
    yield f"Enabling LoRA changes the base's own time by {overhead_text(found.enabling)}."
    if found.using:
        using, total = overhead_text(found.using), overhead_text(found.total)
        yield f"Using the adapter adds {using}. Together they come to {total}."
    if found.control:
        yield f"As a control, two servers with LoRA off differ by {overhead_text(found.control)}."
    else:
        least = f"{2 * found.between_processes_sd:.0f}%"
        yield f"Two like servers are assumed to differ by up to {least}, which is in the interval."


def _by_clients(rows: Sequence[UnderLoad]) -> Grid:
    def cell(row: UnderLoad, key: str) -> str:
        if row.arm != BASE:
            return _change(row[key])
        unit = " ms" if row[key] and key.startswith("time") else ""
        return _value(row, key) + unit

    def cells(row: UnderLoad) -> dict[str, str]:
        figures = {FIGURES[key]: cell(row, key) for key in WITH_CLIENTS}
        return {"Clients": str(row.clients) if row.arm == BASE else "", "Model": row.arm} | figures

    return Grid.of(map(cells, rows), left=2)


def _by_rate(rows: Sequence[UnderLoad], detailed: bool) -> Grid:
    keys = FIGURES if detailed else ("requests_per_second", *AT_A_RATE)

    def cells(row: UnderLoad) -> dict[str, str]:
        found = _named(row) | {FIGURES[key]: _value(row, key) for key in keys}
        if detailed:
            found["Requests"] = number(row.requests)
            found["In target"] = (
                MISSING if row.within_target is None else f"{row.within_target:.0%}"
            )
        return found

    return Grid.of(map(cells, rows), left=2)


def _changes(rows: Sequence[UnderLoad], keys: Sequence[str]) -> Grid:
    paired = (row for row in rows if _change(row.time_to_first_token) != MISSING)
    cells = [_named(row) | {FIGURES[key]: _change(row[key]) for key in keys} for row in paired]
    return Grid.of(cells, left=2)


def _named(row: UnderLoad) -> dict[str, str]:
    """Returns the cells that name a row: its rate and its arm."""
    return {"Rate": f"{row.request_rate:g}", "Model": row.arm}


def _value(row: UnderLoad, key: str) -> str:
    if (figure := row[key]) is None:
        return MISSING
    if key.startswith("time"):
        return milliseconds(figure.value)
    return number(figure.value, 1) if key == "tokens_per_second" else rough(figure.value)


def _change(figure: LoadFigure | None) -> str:
    return change_text(figure.change) if figure else MISSING
