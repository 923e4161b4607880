"""A new activation, and a new fused layer, each take one class."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import parallel_ad as pad
from parallel_ad import nn
from parallel_ad.backends.cpu.codegen import elementwise as generator
from parallel_ad.kernels.blocks import block_kernel
from parallel_ad.kernels.kernel import KERNELS
from parallel_ad.kernels.tiling import Tiles
from parallel_ad.native import IS_BUILT
from parallel_ad.ops import fused
from parallel_ad.ops.activations import Activation, Silu
from parallel_ad.ops.arithmetic import Multiply
from parallel_ad.ops.elementwise import WITH_SCALAR_FORM, chain
from parallel_ad.testing import check_grads

X = np.random.default_rng(0).standard_normal((4, 6))


@pytest.fixture(autouse=True)
def unregistered_afterwards():
    before = [(table, set(table)) for table in (KERNELS, WITH_SCALAR_FORM)]
    patterns = list(fused.PATTERNS)
    yield
    fused.PATTERNS[:] = patterns
    for table, keys in before:
        for key in set(table) - keys:
            del table[key]


@pytest.fixture
def squareplus():
    class Squareplus(Activation):
        @staticmethod
        def value(x):
            return (x + np.sqrt(x * x + 4)) / 2

        @staticmethod
        def slope(x):
            return (1 + x / np.sqrt(x * x + 4)) / 2

        @staticmethod
        def second_order(grad, x):
            return chain(grad, 2 / (x * x + 4) ** 1.5)

    return Squareplus


def derivatives(function):
    first = pad.grad(lambda x: np.sin(function(x)).sum())
    second = pad.grad(lambda x: (first(x) ** 2).sum())
    return pad.no_grad()(lambda x: (function(x), first(x), second(x)))


def assert_alike(function, reference, x):
    run, expected = derivatives(function), derivatives(reference)(x)
    for way in run, pad.jit(run), pad.vmap(run), pad.jit(pad.vmap(run)):
        for found, wanted in zip(way(x), expected, strict=True):
            assert_allclose(found, wanted, rtol=1e-10, atol=1e-12)


def test_a_new_activation_is_right_in_every_mode(squareplus):
    assert_alike(squareplus.apply, lambda x: (x + np.hypot(x, 2)) / 2, X)
    check_grads(squareplus.apply, (X,), order=3)
    assert squareplus.apply(X.astype(np.float16)).dtype == np.float16


def test_a_new_activation_has_generated_code_both_ways(squareplus):
    dtype = np.dtype(np.float32)
    assert generator.form_of(squareplus.ufunc, (dtype,))
    assert generator.form_of(squareplus.gradient.ufunc, (dtype, dtype))


def test_an_activation_without_c_does_not_take_a_normalisation_out_of_c(squareplus):
    def layer(x):
        return squareplus.apply(nn.group_norm(x, 2))

    assert ("Activated(" in pad.jit(layer).graph(X)) != IS_BUILT
    assert_allclose(pad.jit(layer)(X), layer(X))


@pytest.fixture
def gated():
    @block_kernel("(r,n),(r,n)->(r,n)")
    def gated_silu(x, gate, out):
        out[...] = x * Silu.value(gate)

    class GatedSilu(fused.Fused):
        pattern_start = Silu

        def accepts(self, x, gate):
            return x.ndim == 2 and (x.shape, x.dtype) == (gate.shape, gate.dtype)

        def compute(self, space, x, gate):
            out = space.empty(x.shape, x.dtype)
            space.run(Tiles(gated_silu, [{}]), [x, gate], out)
            return out

        def plain(self, x, gate):
            return x * nn.silu(gate)

        def backward(self, grad, x, gate):
            return self.apply(grad, gate), Silu.gradient.apply(grad * x, gate)

        @classmethod
        def match(cls, y):
            if y.kind is Multiply and y.inputs[1].kind is Silu:
                inputs = y.inputs[0], y.inputs[1].inputs[0]
                if len(y.shape) == 2 and all(
                    (x.shape, x.dtype) == (y.shape, y.dtype) for x in inputs
                ):
                    return fused.Match(inputs, {}, y.shape)
            return None

    return GatedSilu


def test_a_new_fused_layer_is_right_in_every_mode(gated):
    stack = np.stack([X, -X])
    for x in X, stack:  # The kernel takes the first whole, and each member of the second.
        assert_alike(lambda x: gated.call(x, np.cos(x)), lambda x: x * nn.silu(np.cos(x)), x)


def test_a_fused_layer_falls_back_on_its_plain_form(gated):
    assert "gated_silu" in pad.jit(gated.call).plan(X, X)
    assert "GatedSilu" not in pad.jit(gated.call).graph(X, X[0])
    assert_allclose(gated.call(X, X[0]), X * nn.silu(X[0]))


def test_a_fused_layer_replaces_its_pattern(gated):
    compiled = pad.jit(lambda x, gate: x * nn.silu(gate))
    assert "gated_silu" in compiled.plan(X, -X)
    assert_allclose(compiled(X, -X), X * nn.silu(-X))
