"""When the timing of two copies of PEFT has gone on long enough."""

from collections.abc import Sequence

from adapterbench.stats.compare import overall
from adapterbench.stats.samples import Generation
from adapterbench.studies.versions.events import NEW, OLD, Order

# One generation cannot tell a stall in its only prefill from a cost, whatever the budget.
LEAST_ROUNDS = 2
_ROUNDS_BEFORE_A_LOOK = 3
_GROWTH_BETWEEN_LOOKS = 1.2


class EarlyStop:
    """Is given each generation. It looks only after whole rounds, and ever more seldom."""

    def __init__(self, order: Order, categories: Sequence[str], most: int) -> None:
        self._question, self._generations = order.question, list(order.earlier)
        self._last_category, self._most = categories[-1], max(most, LEAST_ROUNDS * len(categories))
        self._next_look: float = _ROUNDS_BEFORE_A_LOOK * len(categories)

    def __call__(self, generation: Generation) -> bool:
        self._generations.append(generation)
        if (count := len(self._generations)) >= self._most:
            return True
        if (
            not self._question
            or generation.category != self._last_category
            or count < self._next_look
        ):
            return False
        self._next_look = _GROWTH_BETWEEN_LOOKS * count
        return self._question.is_answered(overall(self._generations, NEW, OLD), early=True)
