"""The generator and its oracle find faults that are planted, and shrink them to a few lines."""

import dataclasses

import numpy as np
import pytest
from fuzz import thresholds
from fuzz.generator import USUAL_SEEDS, generate
from fuzz.oracle import Wrong
from fuzz.planting import FAULTS, LIKELY_SEEDS
from fuzz.program import Input, Program
from fuzz.shrink import failure_of, shrunk

from parallel_ad.backends.cpu.codegen import launches, machine
from parallel_ad.ops.arithmetic import Square

pytestmark = pytest.mark.timeout(1200)


@pytest.fixture
def no_kernels_kept():
    launches._compiled.cache_clear()
    yield
    launches._compiled.cache_clear()


@pytest.mark.skipif(not machine.is_available(), reason="llvmlite or the C extension is missing")
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found_and_shrunk(fault, no_kernels_kept):
    with FAULTS[fault]():
        seeds = sorted(USUAL_SEEDS, key=lambda seed: seed not in LIKELY_SEEDS)
        failing = next(filter(failure_of, map(generate, seeds)))
        small = shrunk(failing, seconds=600)
        assert failure_of(small)
    print(small)
    launches._compiled.cache_clear()
    assert failure_of(failing) is None and failure_of(small) is None
    assert len([line for line in small.body.splitlines() if line.strip()]) <= 12


X = np.linspace(-1, 2, 7)
SQUARES = Program(0, "return [(np.square(a0) * a0).sum()]", {"a0": Input(X, -X)}, "", 1e-9)


@pytest.mark.parametrize(
    "mode", ["gradients", "gradients of jit", "backward", "forward mode", "batch of gradients"]
)
def test_a_rule_that_is_wrong_in_eager_mode_too_is_found(mode, monkeypatch):
    assert failure_of(program := dataclasses.replace(SQUARES, mode=mode)) is None
    monkeypatch.setattr(Square, "backward", lambda self, grad, x: grad * 2.001 * x)
    assert isinstance(failure_of(program), Wrong)


def test_a_rule_that_is_wrong_only_in_its_own_derivative_is_found(monkeypatch):
    def backward(self, grad, x):
        return grad * (x + (x.detach() if hasattr(x, "detach") else x))

    monkeypatch.setattr(Square, "backward", backward)
    assert failure_of(dataclasses.replace(SQUARES, mode="gradients")) is None
    assert isinstance(failure_of(dataclasses.replace(SQUARES, mode="second order")), Wrong)


def test_a_seed_always_gives_the_same_program():
    for seed in range(20):
        first, second = generate(seed), generate(seed)
        assert str(first) == str(second)
        assert [x.tobytes() for x in first.values] == [x.tobytes() for x in second.values]


def test_sizes_lie_on_both_sides_of_every_threshold():
    programs = list(map(generate, USUAL_SEEDS))
    arrays = [x for program in programs if not program.settings for x in program.values]
    sizes = {n for x in arrays for n in (*x.shape, x.size, x.nbytes)}
    lowered = {name for program in programs for name in program.settings}
    for name, value in thresholds.THRESHOLDS.items():
        assert name in lowered
        if type(value) is int and value <= 1 << 16:
            near = [n for n in sizes if value / 1.1 - 1 <= n <= value * 1.1 + 1]
            assert min(near) < value < max(near), name
