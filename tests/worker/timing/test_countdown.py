from types import SimpleNamespace

from adapterbench.worker.timing import countdown


def test_the_time_left_falls_within_a_run_and_is_dropped_once_wrong(monkeypatch):
    clock, events = SimpleNamespace(now=0, monotonic=lambda: clock.now), []
    monkeypatch.setattr(countdown, "time", clock)
    for steps, left in zip([1, 3], countdown.countdown(2), strict=True):
        tick = countdown.ticking("answer_loss", left, events.append)
        for _ in range(steps):
            tick()
            clock.now += 10 if steps == 1 else 6
    assert [event.seconds_left for event in events] == [None, 10, 4, None]
