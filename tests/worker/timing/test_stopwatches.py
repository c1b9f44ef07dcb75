import pytest

from adapterbench.worker.devices import Device
from adapterbench.worker.timing.in_process import CardStopwatch, Stopwatch


class Machine(Device):
    """A host and a card with a queue, on a clock of their own. It is also its own evidence."""

    kind = "cuda"

    def __init__(self):
        self.now = self._busy_until = self._waited = 0

    def launch(self, seconds):
        self._busy_until = max(self.now, self._busy_until) + seconds

    def lose_the_core(self, seconds):
        self.now += seconds
        self._waited += seconds

    def stamp(self, clock):
        return max(self.now, self._busy_until)

    def synchronize(self):
        self.now = max(self.now, self._busy_until)
        self.lose_the_core(3)

    def mark(self):
        self._waited = 0

    def waited(self):
        return self._waited


@pytest.mark.parametrize(
    ("kernel", "lost", "seconds", "delay"),
    [(10, 0, 20, 0), (10, 4, 20, 0), (1, 8, 9, 7), (0, 8, 8, 8)],
)
def test_on_a_card_only_a_wait_that_outlasts_the_queue_is_a_delay(kernel, lost, seconds, delay):
    machine = Machine()
    machine.lose_the_core(100)
    stopwatch = CardStopwatch(lambda: machine.now, machine, machine)
    stopwatch.start()
    machine.launch(kernel)
    machine.lose_the_core(lost)
    machine.launch(kernel)
    assert stopwatch.stop() == (seconds, delay)


def test_on_a_cpu_every_wait_is_a_delay():
    machine = Machine()
    machine.lose_the_core(100)
    stopwatch = Stopwatch(lambda: machine.now, machine)
    stopwatch.start()
    machine.now += 5
    machine.lose_the_core(2)
    assert stopwatch.stop() == (7, 2)
