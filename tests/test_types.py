"""What a user's type checker sees. Under --strict, an `ignore` that is not needed is an error."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
from typing import assert_type

import numpy as np

import parallel_ad as pad
from parallel_ad import Tensor, nn

w, x = pad.Parameter(np.ones((3, 3))), np.ones(3)
assert_type(w @ x, Tensor)
assert_type(2 * w, Tensor)
assert_type(-w[0] ** 2 > 1, Tensor)
assert_type(w.T.reshape(1, 9).astype("f4"), Tensor)
assert_type(w.sum(axis=(0, 1), keepdims=True).max(), Tensor)
assert_type(w.nonzero(), tuple[Tensor, ...])
assert_type(w.shape, tuple[int, ...])
w.sum(keepdims="yes")  # type: ignore[arg-type]
w.backwards()  # type: ignore[attr-defined]

(w @ x).mean().backward()
w.data -= 0.1 * w.grad
w.grad.rows, w.grad.sum()
w.grad.colums  # type: ignore[union-attr]
w.grad = None
with pad.no_grad():
    w -= 1


class Square(pad.Operation):
    def forward(self, x: np.ndarray) -> np.ndarray:
        return np.array(x * x)


assert_type(Square.apply(w), Tensor)
assert_type(nn.Linear(3, 2)(x), Tensor)
assert_type(nn.Sequential(nn.Linear(3, 2), nn.ReLU())(w).sum(), Tensor)
assert_type(nn.mse_loss(nn.relu(w), w), Tensor)
nn.softmax(w, dim=0)  # type: ignore[call-arg]


def predict(model: nn.Module) -> None:
    model(x).backward()


def loss(weight: Tensor, *, scale: float) -> Tensor:
    return (weight * scale).sum()


assert_type(pad.jit(loss)(w, scale=2), Tensor)
assert_type(pad.no_grad(loss)(w, scale=2), Tensor)
pad.grad(loss)(w, scale=2)
pad.jit(pad.grad(loss))(x, scale=2)
pad.jit(loss)(w, scale="2")  # type: ignore[arg-type]
pad.grad(loss)(w, factor=2)  # type: ignore[call-overload]
"""


def test_a_users_program_has_real_types(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "program.py").write_text(PROGRAM)
    result = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "program.py"],
        cwd=tmp_path,
        env=os.environ | {"MYPYPATH": str(Path(__file__).parents[1])},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
