"""Complex numbers in generated code, against NumPy and against eager mode."""

import numpy as np
import pytest
from codegen.test_elementwise_forms import generated, reference
from codegen.test_kernels import planned

import parallel_ad as pad
from parallel_ad.backends.cpu.codegen import elementwise, emission, fusion
from parallel_ad.kernels import elementwise as kernels

RNG = np.random.default_rng(0)
X, Z = np.array([[0, 1], [1, 0j]]), np.array([[1, 0], [0j, -1]])


def drawn(*shape):
    return RNG.standard_normal(shape) + 1j * RNG.standard_normal(shape)


def edges(dtype):
    info = np.finfo(dtype)
    parts = [0, -0.0, info.tiny * 8, 1, -2.5, np.log(info.max) + 0.1, info.max / 4, -np.inf, np.nan]
    z = np.empty((len(parts),) * 2, dtype)
    z.real, z.imag = np.meshgrid(parts, parts)
    return z.ravel()


@pytest.mark.parametrize("dtype", "DF")
@pytest.mark.parametrize(
    "routine", [*elementwise.forms_for(np.dtype("D")), np.sqrt], ids=lambda x: x.__name__
)
def test_edge_values(routine, dtype, always, monkeypatch):
    monkeypatch.setattr(fusion, "_gains_alone", lambda step: True)
    count = getattr(routine, "nin", {"copy": 1, "select": 3}.get(routine.__name__, 2))
    values = edges(dtype)[:: 2 if routine in (kernels.select, np.sqrt) else 1]
    inputs = [x.ravel() for x in np.meshgrid(*[values] * count)]
    if routine is kernels.select:
        inputs[0] = inputs[0].real > 0
    expected = reference(routine, inputs)
    found = generated(routine, inputs, expected.dtype)
    if routine in (np.multiply, np.square, kernels.chain, kernels.mutual_chain):
        # Whether inf - inf comes about depends on NumPy's use of fused multiply-adds.
        assert (np.isfinite(found) == np.isfinite(expected)).all()
        found, expected = (x[np.isfinite(expected)] for x in (found, expected))
    info = np.finfo(dtype)
    with np.errstate(all="ignore"):
        size = np.nan_to_num(abs(expected), posinf=0)
        for part in np.real, np.imag:
            ours, theirs = part(found) * 1.0, part(expected) * 1.0
            close = abs(ours - theirs) <= 4 * info.eps * size + info.smallest_subnormal
            close |= (ours == theirs) | np.isnan(ours) & np.isnan(theirs)
            assert close.all(), (found[~close], expected[~close])


@pytest.mark.parametrize(("dtype", "rtol"), [(np.complex128, 1e-11), (np.complex64, 1e-3)])
def test_a_scan_and_its_gradient_are_a_kernel_each(dtype, rtol):
    x, z, start = (m.astype(dtype) for m in (X, Z, np.eye(2)))

    def loss(pulse):
        def step(u, a):
            turn = np.exp(-0.01j * a) * (start - 0.01j * (z + a * x)) / abs(1 + 0.01j * a)
            return turn @ u, abs(np.trace(u.conj().T @ z))

        u, overlaps = pad.scan(step, start, pulse)
        return abs(np.trace(x @ u)) ** 2 + overlaps.mean()

    pulse = np.sin(np.arange(100) / 9).astype(np.finfo(dtype).dtype)
    steps, _ = planned(pad.grad(loss), pulse, rtol=rtol)
    assert sum(step.startswith("fused(") and "scan" in step for step in steps) == 2
    assert not any(step.startswith("scan") for step in steps)


def test_a_stencil_a_gather_and_their_sum_are_one_pass():
    def function(u, table, k):
        return np.sum(u.conj() * (np.roll(u, 1) - 2j * u.imag + table[k]))

    steps, arena = planned(function, drawn(20_003), drawn(7), RNG.integers(-7, 7, 20_003))
    assert "window" in steps[0] and "take_row" in steps[0] and "row_sum" in steps[0] and arena < 9


def test_neighbouring_results_are_stored_as_whole_vectors(always, monkeypatch):
    texts, machine_code = [], emission.machine_code
    monkeypatch.setattr(emission, "machine_code", lambda x: texts.append(x) or machine_code(x))
    planned(lambda a, b: a * b - a, drawn(4099), drawn(4099))
    assert texts and not any("masked" in text for text in texts)


def test_a_long_sum_in_single_precision_is_accurate():
    z = np.full(1 << 20, 0.1 + 0.3j, np.complex64)
    assert pad.jit(lambda z: (z * z).sum())(z) == pytest.approx(z[0] ** 2 * len(z), rel=1e-6)


@pytest.mark.parametrize("size", [1, 3])
def test_small_problems_are_solved_side_by_side(size):
    def function(a):
        factor = np.linalg.cholesky(a @ a.conj().T + np.eye(size))
        solved = np.linalg.solve(a, factor[-1]) + np.linalg.inv(a.T)[0]
        sign, logarithm = np.linalg.slogdet(a)
        return solved * np.linalg.det(a) + sign * logarithm + pad.linalg.lu_factor(a)[1]

    steps, _ = planned(pad.vmap(function), drawn(301, size, size), rtol=1e-9)
    assert not any(step.startswith(("lu_", "inverse", "cholesky", "matmul")) for step in steps)


@pytest.mark.parametrize("size", [2, 40])
def test_a_zero_gradient_wins_in_a_product(size, always):
    a, b = drawn(size, size), drawn(size, size)
    a[0] = np.nan
    gradient = pad.jit(pad.grad(lambda b: abs((a @ b + b)[1:]).sum()))
    a_masked = np.where(np.isnan(a), 0, a)
    expected = pad.grad(lambda b: abs((a_masked @ b + b)[1:]).sum())(b)
    np.testing.assert_allclose(gradient(b), expected, rtol=1e-11)
    assert "in Python" not in gradient.plan(b)
