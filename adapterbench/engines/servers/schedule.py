"""When each request arrives, with which prompt and for which adapter. All arms get the same."""

from collections.abc import Sequence

import numpy as np

from adapterbench.engines.servers.interface import Completion

_FEWEST_REQUESTS = 24
_FEWEST_IN_A_BLOCK = 6
_MOST_BLOCKS = 20


class Schedule:
    """Poisson arrivals, scaled so that their mean rate is exactly `rate`. It repeats at its end."""

    def __init__(
        self, rate: float, seconds: float, prompts: Sequence[Completion], skew: float, seed: int
    ) -> None:
        self.rate = rate
        self.count = max(round(rate * seconds), _FEWEST_REQUESTS)
        self.blocks = min(self.count // _FEWEST_IN_A_BLOCK, _MOST_BLOCKS)
        rng = np.random.default_rng(seed)
        moments = np.cumsum(rng.exponential(size=self.count))
        self._moments = (moments / moments[-1] * self.count / rate).tolist()
        self._prompts = [prompts[int(n) % len(prompts)] for n in rng.permutation(self.count)]
        # The draws that pick the adapters are evenly spaced, so each adapter gets its due share.
        self._draws = (rng.permutation(self.count) + rng.random()) / self.count
        self._skew = skew

    def moment(self, index: int) -> float:
        """Returns when a request arrives, in seconds from the start of the schedule."""
        laps, place = divmod(index, self.count)
        return float(self._moments[place] + laps * self.count / self.rate)

    def prompt(self, index: int) -> Completion:
        return self._prompts[index % self.count]

    def ranks(self, adapters: int) -> list[int]:
        """Returns, for each request, the popularity rank of the adapter that it goes to.

        The shares follow Zipf's law: the nth adapter gets 1 / n ** skew of the first one's share.
        """
        shares = np.cumsum(np.arange(1.0, adapters + 1) ** -self._skew)
        return list(map(int, np.searchsorted(shares / shares[-1], self._draws)))

    def block(self, number: int) -> range:
        """Returns the indexes of the requests in a block."""
        return range(number * self.count // self.blocks, (number + 1) * self.count // self.blocks)
