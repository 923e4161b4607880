"""A program whose types tests/nn/test_types.py checks. It is never run."""

from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

import parallel_ad as pad
from parallel_ad import Tensor, nn

x = np.ones((4, 2), np.float32)


class Pair(nn.Module):
    def forward(self, x: Tensor, *, times: int = 1) -> tuple[Tensor, int]:
        return x, times


class Plain(nn.Module):
    def forward(self) -> NDArray[Any]:
        return x


model = nn.Sequential(nn.Linear(2, 3), nn.ReLU(), np.tanh, Pair())
assert_type(y := nn.Linear(2, 3)(x), Tensor)
assert_type(model(x), Tensor)
assert_type(nn.Conv1d(2, 3, 1)(y), Tensor)
assert_type(nn.Embedding(2, 3)([0, 1]), Tensor)
assert_type(Pair()(y, times=2), tuple[Tensor, int])
assert_type(Plain()(), NDArray[Any])
assert_type(model.parameters(), list[pad.Parameter])

optimizer = pad.optim.Adam(model.parameters())
pad.optim.SGD([{"params": model.parameters(), "lr": 0.1}]).step(clip_norm=1.0)
assert_type(optimizer.grad_norm, float | None)
pad.optim.lr_scheduler.ReduceLROnPlateau(optimizer).step(0.5)
pad.save("file", {"array": x, "tensor": y, "number": 1})
assert_type(pad.load("file"), dict[str, NDArray[Any]])
for dataset in pad.DataLoader(x), pad.DataLoader((x, x)), pad.DataLoader({"x": x}):
    assert_type(len(dataset), int)

# mypy reports each of these comments if the line has no such error.
Pair()(y, times="twice")  # type: ignore[arg-type]
pad.optim.Adam(model)  # type: ignore[arg-type]
pad.save("file", model)  # type: ignore[arg-type]
pad.DataLoader(iter(x))  # type: ignore[arg-type]
model.state_dict(layout="jax")  # type: ignore[arg-type]
