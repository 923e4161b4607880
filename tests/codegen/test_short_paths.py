"""What keeps a kernel's usual path short. A plan does not show it, so these read the LLVM text."""

import numpy as np
import pytest

import parallel_ad as pad
from parallel_ad.backends.cpu.codegen import emission, launches
from parallel_ad.backends.cpu.codegen.memory import Region


@pytest.fixture
def text_of(monkeypatch, always):
    def text_of(function, *args):
        texts.clear()
        np.testing.assert_allclose(pad.jit(function)(*args), function(*args), 1e-12)
        return "\n".join(texts)

    texts, compile = [], emission.machine_code
    monkeypatch.setattr(emission, "machine_code", lambda text: texts.append(text) or compile(text))
    monkeypatch.setattr(launches, "_compiled", emission.compile_kernel)
    return text_of


@pytest.mark.parametrize("shape", [(20_001,), (150, 203)])
def test_away_from_its_edges_a_window_is_read_without_a_mask(text_of, shape):
    x = np.random.default_rng(0).random(shape)
    text = text_of(lambda x: np.roll(x, 2, 0) * np.roll(x, -1, -1), x)
    assert text.count("= load <") == 2 and "masked.load" in text


def test_a_small_carry_stays_in_registers(text_of):
    text = text_of(
        lambda x: pad.while_loop(lambda y: y @ y < 99, lambda y: y * x, x), np.full(3, 1.1)
    )
    assert text.count("call void @llvm.memcpy") == 4  # In and out, for the carry and the flag.


@pytest.mark.parametrize("weight", [0.0, 2.0])
def test_a_single_gradient_waits_for_no_test_of_zero(text_of, weight):
    def loss(x, weight):
        return weight * pad.fori_loop(0, 3, lambda _, y: np.sqrt(y), x)

    with np.errstate(divide="ignore"):
        assert "fcmp uno" in text_of(pad.grad(loss), np.array(0.0), np.array(weight))


def test_a_constant_slope_needs_no_such_test(text_of):
    function = pad.grad(lambda x: pad.fori_loop(0, 3, lambda _, y: 3 * y / 7, x))
    assert "fcmp" not in text_of(function, np.array(1.0))


def test_a_small_angle_waits_for_no_reduction(text_of):
    text = text_of(lambda x: pad.fori_loop(0, 9, lambda _, y: np.sin(y), x), np.array(1.0))
    assert any("select" in line and "!prof" in line for line in text.splitlines())


def test_logaddexp_divides_only_once(text_of):
    x = np.linspace(-800, 50, 999)
    assert text_of(lambda x: np.logaddexp(x, 1e-300), x).count("fdiv") == 1


def test_a_long_step_of_tiny_instructions_is_generated_whole(always):
    def grown(y):
        for _ in range(3):
            y = pad.fori_loop(0, 200, lambda _, y: np.sin(y) + 1, y) * 3
        return y

    compiled = pad.jit(lambda x: pad.fori_loop(0, 2, lambda _, y: grown(y), x))
    assert "fused(scan of 2 steps" in compiled.plan(np.array(1.0))


def test_a_step_gets_the_last_write_without_waiting_for_memory(text_of):
    def step(i, u):
        u[i] = u[i - 1] / 2 + u[i % 3]
        return pad.cond(i % 4 == 0, lambda: u * 3, lambda: u)

    assert "icmp eq ptr %v" in text_of(lambda u: pad.fori_loop(1, 99, step, u), np.arange(99.0))


@pytest.mark.parametrize("shape", [(150, 203), (7000, 3)])
def test_a_window_whose_axis_is_split_keeps_its_edges(text_of, shape):
    def function(column, row):
        y = np.sin(column * row).reshape(-1)
        return np.roll(y, 5) * (column + row).reshape(-1) + y

    assert "masked" in text_of(function, *np.ix_(*[np.linspace(1, 2, n) for n in shape]))


def test_bytes_between_those_of_a_carry_are_not_written_back():
    def has_gaps(stride):
        return Region(None, 0, 0, stride + 8, reached=[(0, [(2, stride), (8, 1)])]).has_gaps

    assert has_gaps(16) and not has_gaps(8)
