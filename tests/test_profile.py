import json

import numpy as np
import pytest

import parallel_ad as pad
from parallel_ad.profiling.model import ScalingModel
from parallel_ad.profiling.recorder import Span, Timeline

MS = 1_000_000


def tasks(count, chained, lead_in=0):
    spans = []
    for k in range(count):
        start = lead_in + k * MS
        spans.append(Span("t", "task", start, start + MS, needs=spans[-1:] if chained else []))
    return ScalingModel(Timeline(0, lead_in + count * MS, spans))


@pytest.mark.parametrize(
    ("model", "workers", "milliseconds"),
    [
        (tasks(8, False), 1, 8),
        (tasks(8, False), 3, 3),
        (tasks(8, False), 64, 1),
        (tasks(8, True), 4, 8),
        (tasks(8, False, lead_in=4 * MS), 8, 5),
    ],
)
def test_the_model_on_known_work(model, workers, milliseconds):
    assert model.time_on(workers) == pytest.approx(milliseconds * MS, rel=0.01)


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
