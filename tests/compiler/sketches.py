"""Programs written by hand for the buffer stage, with each value's NumPy twin alongside."""

from typing import NamedTuple

import numpy as np

import parallel_ad as pad
from parallel_ad.backends.cpu.instructions.program import PythonCall
from parallel_ad.backends.cpu.instructions.views import View, fresh
from parallel_ad.backends.cpu.lowering.builder import Builder
from parallel_ad.backends.cpu.plan import Plan
from parallel_ad.kernels.rows import row_max

FLOAT = np.dtype(float)


class Value(NamedTuple):
    view: View
    array: np.ndarray

    @property
    def T(self):
        return Value(self.view.mT, self.array.mT)

    def at(self, *index):
        return Value(self.view.indexed(index), self.array[index])


class Sketch:
    def __init__(self):
        self.builder, self._inputs = Builder(), {}
        self._numbers = np.random.default_rng(0)

    def input(self, *shape):
        value = Value(fresh(shape, FLOAT), self._numbers.uniform(-1, 1, shape))
        value.view.buffer.external = True
        self._inputs[value.view.buffer] = value.array
        return value

    def apply(self, ufunc, *values):
        array, views = ufunc(*(x.array for x in values)), [x.view for x in values]
        return Value(self.builder.elementwise(ufunc, views, array.shape, FLOAT), array)

    def matmul(self, a, b):
        array = a.array @ b.array
        return Value(self.builder.matmul(a.view, b.view, array.shape, FLOAT), array)

    def row_max(self, x):
        array = x.array.max(-1)
        return Value(self.builder.compute(row_max, [x.view], array.shape, FLOAT), array)

    def in_python(self, x, cost=1000):
        call = PythonCall(lambda x: (x,), "python", cost)
        return Value(self.builder.compute(call, [x.view], x.view.shape, FLOAT), x.array)

    def contiguous(self, x):
        return Value(self.builder.contiguous(x.view), x.array)

    def plan(self, *results):
        """The plan for these results, once it has given NumPy's values on one worker and three."""
        for result in results:
            result.view.buffer.external = True
        plan, bits = Plan(self.builder.cut()), set()
        for workers in 1, 3:
            memory = {x.view.buffer: np.full(x.view.buffer.nbytes // 8, np.nan) for x in results}
            with pad.Engine(workers):
                plan.run(self._inputs | memory)
            found = [x.view.of(memory[x.view.buffer]) for x in results]
            for ours, result in zip(found, results, strict=True):
                assert np.allclose(ours, result.array, rtol=1e-10, atol=1e-10)
            bits.add(b"".join(x.tobytes() for x in found))
        assert len(bits) == 1
        return plan


def steps(plan, name=None):
    every = [step for task in plan.tasks for step in task.instructions]
    return [step for step in every if name in (None, step.routine.__name__)]


def names(instructions):
    return [step.routine.__name__ for step in instructions]


def shapes(instructions):
    return [step.outputs[0].shape for step in instructions]
