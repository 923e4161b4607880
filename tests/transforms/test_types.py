"""What a user's type checker sees of the transforms."""

import os
from pathlib import Path

import pytest

import parallel_ad as pad

# In strict mode an ignore that nothing needs is an error, so each one checks for a rejection.
PROGRAM = """
from typing import Any, NamedTuple, assert_type

import numpy as np
from numpy.typing import NDArray

import parallel_ad as pad
from parallel_ad import Tensor

Array = NDArray[np.float64]
a, t = np.ones(3), pad.Parameter(np.ones(3)) * 2


def loss(w: Tensor, mode: str, x: Tensor, *, scale: float = 1.0) -> Tensor:
    return (w * x).sum()


def plain(x: Array, power: int = 2) -> Any:
    return (x**power).sum()


class State(NamedTuple):
    h: Tensor


def step(h: Tensor, x: Tensor) -> tuple[Tensor, None]:
    return h + x, None


pad.grad(loss)(a, "sum", a, scale=2.0)
pad.grad(pad.grad(plain))(1.0, power=3)
pad.grad(lambda x, y: x * y)(1.0, a)
pad.vmap(plain)(t)
pad.vmap(pad.grad(plain), (0, None))(a, 3)
pad.hessian(plain)(t)
pad.per_sample_grad(loss, 0, 2)({"w": a}, "sum", a)
value, gradient = pad.value_and_grad(loss)(t, "sum", a)
float(pad.data_parallel(loss, [t])(a, "sum", a))
assert_type(pad.checkpoint(loss)(t, "sum", t), Tensor)

pad.grad(loss)(a, "sum")  # type: ignore[call-overload]
pad.grad(plain)("text")  # type: ignore[call-overload]
pad.vmap(plain)(a, pover=3)  # type: ignore[call-overload]
pad.jacobian(plain)(a, power="3")  # type: ignore[call-overload]
pad.data_parallel(loss, [t])(a, "sum", a, size=2)  # type: ignore[call-overload]
pad.checkpoint(loss)(t)  # type: ignore[call-arg]

assert_type(pad.scan(step, a, a)[0], Tensor)
assert_type(pad.while_loop(lambda h: h.sum() < 9, lambda h: h * 2, t), Tensor)
assert_type(pad.fori_loop(0, 3, lambda i, s: State(s.h * i), State(t)), State)
assert_type(pad.cond(t.sum() > 0, lambda: t, lambda: -t), Tensor)
pad.scan(lambda h, x: (h * x, None), np.ones(3), t)[0].sum().backward()
pad.fori_loop(0, 3, lambda i, h: t * h, 1.0).sum().backward()
"""


def test_ordinary_calls_pass_and_wrong_ones_do_not(monkeypatch, tmp_path):
    api = pytest.importorskip("mypy.api")
    monkeypatch.setenv("MYPYPATH", str(Path(pad.__file__).parents[1]))
    (path := tmp_path / "user.py").write_text(PROGRAM)
    options = ["--strict", "--follow-imports=silent", f"--cache-dir={os.devnull}"]
    report, _, status = api.run([*options, str(path)])
    assert status == 0, report
