import json
import time

import numpy as np
import pytest

import parallel_ad as pad
from parallel_ad.native import IS_BUILT
from parallel_ad.profiling.model import Work, typical
from parallel_ad.profiling.profile import Profile
from parallel_ad.profiling.recorder import Job, Recording, Span, Timeline
from parallel_ad.profiling.simulation import time_on

MS = 1_000_000


def job(count, chained=False, start=0, each=MS, **options):
    spans = []
    for k in range(count):
        needs = spans[-1:] if chained else []
        spans.append(Span("t", start + k * each, start + (k + 1) * each, needs=needs))
    return Job(spans, **options)


def timeline(*jobs):
    return Timeline(0, max(x.tasks[-1].end for x in jobs), list(jobs))


@pytest.mark.parametrize(
    ("jobs", "workers", "milliseconds"),
    [
        ([job(8)], 1, 8),
        ([job(8)], 3, 3),
        ([job(8)], 64, 1),
        ([job(8, chained=True)], 4, 8),
        ([job(8, overlaps=False)], 4, 8),
        ([job(8, start=4 * MS)], 8, 5),
        ([job(4), job(4, start=4 * MS)], 8, 2),  # One job after another.
        ([job(2, each=4 * MS), job(4), job(4, start=4 * MS)], 8, 1),  # Tasks that make pieces.
        ([job(2, each=4 * MS), job(4)], 8, 4),
        ([job(800, each=MS // 100, in_python=True)], 8, 8),  # The GIL.
    ],
)
def test_the_simulation_on_known_work(jobs, workers, milliseconds):
    assert time_on(Work(timeline(*jobs)), workers) == pytest.approx(milliseconds * MS, rel=0.04)


def test_handing_over_is_not_free():
    assert time_on(Work(timeline(job(64, each=100))), 64) > 64 * 100 / 2


def test_a_task_that_was_interrupted_once_is_not_taken_for_a_long_one():
    late = job(8)
    late.tasks[-1].end += 50 * MS
    works = typical([timeline(late), timeline(job(8)), timeline(job(8))])
    assert [work.critical_path() for work in works] == [MS] * 3


def test_work_outside_the_library_counts_as_serial():
    x = np.ones((1024, 512), "f4")

    def step():
        pad.nn.linear(x, x.T)
        time.sleep(0.01)

    result = pad.profile(step)
    assert result.predicted_speedup(64) < result.total_work / 0.01


@pytest.mark.parametrize(("measured", "predicted"), [(1.0, 1), (1.9, 8)])
def test_the_measured_speedup_tells_whether_python_tasks_hold_the_gil(measured, predicted):
    tasks = job(8, each=10 * MS, in_python=True)
    recording = Recording(Span("call", 0, 80 * MS), [tasks], np.zeros((0, 6), int), [], False)
    result = Profile({n: [recording] for n in (1, 16, 64)}, recording, [], measured)
    assert result.predicted_speedup(8) == pytest.approx(predicted, rel=0.05)


@pytest.mark.parametrize("compiled", [False, True])
def test_bytes_moved_count_what_fusion_leaves(compiled):
    x = np.ones(1 << 20, "f4")

    def chain(x):
        return np.exp(np.sin(x))

    result = pad.profile(*((pad.jit(chain), x) if compiled else (chain, pad.Tensor(x))))
    passes = 2 if compiled and IS_BUILT else 4
    assert result.bytes_moved == pytest.approx(passes * x.nbytes, rel=0.01)


class Odd(pad.Operation):
    def forward(self, x):
        return x

    def backward(self, grad):
        return grad


Odd.__name__ = 'say "</b>"'


@pytest.mark.parametrize("compiled", [False, True])
def test_report_and_timeline(compiled, tmp_path):
    x = np.ones((512, 256), "f4")
    gradient = pad.grad(lambda w: np.tanh(Odd.apply(x @ w) + (2 * x) @ w).sum())
    result = pad.profile(pad.jit(gradient) if compiled else gradient, x.T / 512)
    assert 0 < result.critical_path < result.total_work
    assert result.predicted_speedup(1) == pytest.approx(1)
    assert result.predicted_speedup(64) <= result.total_work / result.critical_path * 1.001
    report = str(result)
    assert "not measured" in report and "matmul" in report.lower()
    result.save(tmp_path / "timeline.json")
    events = json.loads((tmp_path / "timeline.json").read_text())["traceEvents"]
    assert Odd.__name__ in {event["name"] for event in events}
    assert all(event["ts"] >= 0 and event["dur"] >= 0 for event in events)
