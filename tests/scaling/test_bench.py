"""`parallel-ad bench`, on a clock that the steps move."""

import json
import sys
import threading
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest

import parallel_ad as pad
from parallel_ad.cli import bench, main
from parallel_ad.scaling import callers, measure, steps, workloads

QUICK = ["--turns", "2", "--seconds", "0", "--workers", "2"]
MODULE = """
import numpy as np, parallel_ad as pad
from parallel_ad.core.mode import current_mode
w, calls, compiled = pad.Parameter(np.ones(3)), [], []
def step():
    calls.append(pad.get_workers())
    compiled.append(current_mode().tracer is not None)
    (w * w).sum().backward()
def set_up():
    calls.append("set up")
    return step
def fails_compiled():
    assert current_mode().tracer is None
def needs(argument): ...
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "users_model.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(measure, "SETTLE_SECONDS", 0)
    yield tmp_path
    sys.modules.pop("users_model", None)


def test_figures_and_their_spread(folder, monkeypatch, capsys):
    clock, order = SimpleNamespace(now=0.0), []
    costs = {1: [8, 16, 8], 4: [4, 4, 8]}  # By worker count, then by turn.

    def step():
        order.append(workers := pad.get_workers())
        turn = (order.count(workers) - 2) // 3
        clock.now += 1000 if turn < 0 else costs[workers][turn]

    monkeypatch.setattr(measure, "perf_counter", lambda: clock.now)
    monkeypatch.setattr(steps, "find", lambda name: lambda compiled: step)
    assert main(["bench", "a:b", "--workers", "4", "--turns", "3", "--json", "out.json"]) == 0
    assert order[2::3] == [1, 4, 4, 1, 1, 4]
    [curve] = json.loads((folder / "out.json").read_text())["results"]
    assert curve["points"][1] == {
        "workers": 4,
        "seconds": {"median": 4, "low": 4, "high": 8},
        "speedup": {"median": 2, "low": 1, "high": 4},
        "efficiency": {"median": 0.5, "low": 0.25, "high": 1},
        "turns_s": [4, 4, 8],
    }
    last_line = " ".join(capsys.readouterr().out.splitlines()[-1].split())
    assert last_line == "4 4000.00 (4000.00-8000.00) 2.00 (1.00-4.00) 50% (25%-100%)"


def test_a_users_function_that_sets_up_its_step(folder):
    assert main(["bench", "users_model:set_up", *QUICK]) == 0
    calls = sys.modules["users_model"].calls
    assert (calls.count("set up"), calls.count(1), calls.count(2)) == (1, 7, 7)


def test_jit_compiles_a_users_step(folder):
    assert main(["bench", "users_model:set_up", "--mode", "jit", *QUICK]) == 0
    module = sys.modules["users_model"]
    assert module.compiled == [True] * 14
    assert module.w.grad.tolist() == [2 * 14] * 3


def test_a_failure_under_jit_keeps_the_other_figures(folder, capsys):
    assert (
        main(["bench", "users_model:fails_compiled", "--mode", "both", "--json", "out", *QUICK])
        == 1
    )
    assert "AssertionError" in capsys.readouterr().err
    assert [c["mode"] for c in json.loads((folder / "out").read_text())["results"]] == ["eager"]


def test_a_name_stays_text_in_the_plot(folder):
    matplotlib = pytest.importorskip("matplotlib")
    name = "_$x^$ <&>.py"
    (folder / name).write_text(MODULE)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        assert main(["bench", f"{name}:step", "--plot", "out.svg", *QUICK]) == 0
    assert f"{name}:step, eager" in ElementTree.parse("out.svg").getroot().itertext()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["tower"], "Choose from lstm64"),
        (["absent:step"], "No module named 'absent'"),
        (["absent.py:step"], "absent.py"),
        (["users_model:absent"], "no function 'absent'"),
        (["users_model:needs"], "without arguments"),
        (["users_model:calls"], "without arguments"),
        (["--workers", "0"], "from 1 to"),
        (["--turns", "0"], "at least 1"),
        (["--seconds", "nan"], "finite"),
        (["--json", "absent/out.json"], "folder that exists"),
        (["--plot", "out.png"], "parallel-ad[plot]"),
    ],
)
def test_mistakes_are_refused_before_any_measuring(folder, capsys, monkeypatch, arguments, message):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert main(["bench", "users_model:step", *arguments]) == 1
    output = capsys.readouterr()
    assert message in output.err and not output.out


@pytest.mark.parametrize(("cores", "counts"), [(1, [1]), (4, [1, 2, 4]), (6, [1, 2, 4, 6])])
def test_default_counts(monkeypatch, cores, counts):
    monkeypatch.setattr(bench, "available_cores", lambda: cores)
    assert bench._counts(None) == counts


SMALL = {
    "lstm64": {"hidden": 4, "steps": 2},
    "lstm256": {"hidden": 6, "steps": 1},
    "towers": {"count": 2, "width": 4},
    "mlp": {"sizes": (5, 4, 3), "rows": 2},
    "transformer": {"width": 8, "length": 3, "rows": 2},
    "lu": {"count": 2, "size": 5},
    "ode": {"steps": 4},
}


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "jit"])
@pytest.mark.parametrize("name", workloads.WORKLOADS)
def test_a_built_in_step_gives_the_slope_of_its_loss(name, compiled):
    params, batch, loss = workloads.WORKLOADS[name](**SMALL[name])
    _, grads = steps.built_in_step((params, batch, loss), compiled)()
    rng = np.random.default_rng(0)
    direction = {key: rng.standard_normal(value.shape) for key, value in params.items()}
    ahead, behind = (
        loss(steps.OPS, {key: params[key] + h * direction[key] for key in params}, batch)
        for h in (1e-6, -1e-6)
    )
    slope = sum(np.vdot(grads[key], direction[key]) for key in params)
    assert slope == pytest.approx((ahead - behind) / 2e-6, rel=1e-3)


def test_callers_are_counted_together_on_one_engine(folder, monkeypatch, capsys):
    threads, lock, clock = [], threading.Lock(), SimpleNamespace(now=0.0)

    def step():  # Each takes a second, and none overlaps another.
        with lock:
            threads.append((threading.get_ident(), pad.get_workers()))
            clock.now += 1

    monkeypatch.setattr(callers, "perf_counter", lambda: clock.now)
    monkeypatch.setattr(steps, "find", lambda name: lambda compiled: step)
    assert main(["bench", "a:b", *QUICK, "--callers", "3", "--json", "out.json"]) == 0
    [curve] = json.loads((folder / "out.json").read_text())["callers"]
    assert [(x["callers"], x["turns_steps_a_second"]) for x in curve["points"]] == [
        (1, [1, 1]),
        (3, [1, 1]),
    ]
    assert len(set(threads[-4:-1])) == 3 and threads[-1][1] == curve["workers"] == 2
    assert capsys.readouterr().out.splitlines()[-1].split() == ["3", "1.00", "1.00"]
    assert main(["bench", "a:b", "--callers", "0"]) == 1
    assert "--callers must be from 1" in capsys.readouterr().err
