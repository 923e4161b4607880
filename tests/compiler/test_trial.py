"""The choice between helpers and going alone, on made-up times."""

from parallel_ad.backends.cpu.tasks.trial import Trial


def share_helped(trial, calls, helped_seconds):
    chosen = []
    for _ in range(calls):
        chosen.append(trial.wants_help())
        trial.note(chosen[-1], helped_seconds if chosen[-1] else 1.0)
    return sum(chosen) / calls


def test_the_faster_way_is_used():
    assert share_helped(Trial(), 2000, 0.6) > 0.98
    assert share_helped(Trial(), 2000, 1.3) < 0.15


def test_a_busy_moment_does_not_end_the_help():
    trial = Trial()
    share_helped(trial, 50, 0.6)
    share_helped(trial, 50, 2.0)
    assert share_helped(trial, 100, 0.6) == 1


def test_help_comes_back_soon_after_a_busy_start():
    trial = Trial()
    share_helped(trial, 20, 2.0)
    share_helped(trial, 64, 0.6)
    assert share_helped(trial, 100, 0.6) == 1
