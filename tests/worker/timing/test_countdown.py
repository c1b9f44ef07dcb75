from types import SimpleNamespace

from adapterbench.worker.timing import countdown


def test_the_time_left_follows_the_runs_so_far(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(countdown, "time", clock)
    seen = []
    for seconds, left in zip([10, 20, 5], countdown.countdown(3), strict=True):
        seen.append(left)
        clock.now += seconds
    assert seen == [None, 20, 15]
