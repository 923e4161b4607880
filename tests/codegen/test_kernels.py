"""What gets fused, each against eager, and what generated code does about bad input."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ways import replayed

import parallel_ad as pad
from parallel_ad.backends.cpu.codegen import fusion, machine
from parallel_ad.ops.checks import unless

RNG = np.random.default_rng(0)
GRID, LINE = RNG.standard_normal((150, 203)), RNG.standard_normal(100_003)


def planned(function, *args, rtol=1e-11):
    """The distinct instructions of the plan and its arena's KiB, once it has matched eager."""
    compiled = pad.jit(function)
    np.testing.assert_allclose(compiled(*args), function(*args), rtol=rtol, atol=rtol)
    first, *lines = map(str.strip, compiled.plan(*args).splitlines())
    steps = dict.fromkeys(line for line in lines if not line.startswith("task"))
    return list(steps), int(first.split("arena ")[1].split()[0])


def test_a_chain_and_its_sum_are_one_pass():
    steps, arena = planned(lambda x: np.sum(np.exp(-x * x) * np.tanh(x)), LINE)
    assert len(steps) == 2 and "exp" in steps[0] and "tanh" in steps[0] and "row_sum" in steps[0]
    assert steps[1].startswith("row_sum") and arena < 2


def test_a_large_tanh_is_generated_even_alone():
    assert planned(np.tanh, GRID)[0] == ["fused(tanh)"]


def test_a_row_goes_through_its_reductions_in_one_loop():
    def function(x):
        shifted = np.exp(x - x.max(1, keepdims=True))
        return shifted / shifted.sum(1, keepdims=True)

    assert planned(function, GRID)[0] == ["fused(row_max, subtract, exp, row_sum, divide)"]


def padded(x):
    u = np.pad(x, 1)
    return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * x


@pytest.mark.parametrize("stencil", [padded, lambda x: np.roll(x, 1, 0) * np.roll(x, -3, 1)])
def test_a_stencil_makes_no_padded_or_rolled_copy(stencil):
    (step,), arena = planned(stencil, GRID)
    assert "4 window" in step and not arena
    planned(pad.grad(lambda x: np.sum(stencil(x) ** 2)), GRID)


def test_an_outer_product_is_computed_again_and_not_stored():
    def function(a, b):
        g = a[:, :, None] * b[:, None]
        return (g / np.sqrt((g * g).sum((1, 2), keepdims=True))).sum(0)

    assert planned(function, GRID[:, :60], GRID[:, 60:130])[1] < 200


def test_a_gather_joins_its_chain():
    index = RNG.integers(-50, 50, len(LINE))
    steps, _ = planned(lambda x, table, k: np.tanh(table[k] + x), LINE, LINE[:50], index)
    assert steps == ["fused(place, take_row, add, tanh)"]


def test_a_loop_with_its_branches_and_solves_is_one_kernel():
    def step(cov, y):
        cov = pad.cond(y > 0, lambda: cov @ cov.T / np.trace(cov), lambda: cov * 0.5) + np.eye(3)
        return cov, np.linalg.solve(cov, cov[0] * y)[0] + np.linalg.cholesky(cov)[2, 1]

    steps, _ = planned(lambda ys: pad.scan(step, np.eye(3), ys)[1], LINE[:200])
    assert steps[-1].startswith("fused(") and "cond" in steps[-1] and "cholesky" in steps[-1]
    assert not any(step.startswith(("scan", "body")) for step in steps)


@pytest.mark.parametrize("size", [1, 2, 5])
def test_small_problems_are_solved_side_by_side(size):
    def function(a):
        definite = a @ a.T + np.eye(size)
        factors = pad.linalg.cho_solve(pad.linalg.cho_factor(definite), a[0])
        solved = np.linalg.solve(a, a[-1]) + np.linalg.inv(a.T)[0]
        return factors + solved * np.linalg.det(a) + np.prod(np.linalg.slogdet(a)[0])

    stack = RNG.standard_normal((1001, size, size))
    steps, _ = planned(pad.vmap(function), stack, rtol=1e-8)
    assert not any(step.startswith(("lu_", "inverse", "cholesky", "matmul")) for step in steps)


def test_members_that_run_loops_are_shared_out_once():
    def member(rate, y):
        return pad.scan(lambda y, _: (np.sin(y * rate), None), y, length=300)[0]

    def loss(rate, ys):
        return pad.vmap(member, (None, 0))(rate, ys).sum()

    gradient = pad.grad(loss)
    planned(gradient, np.array(1.1), LINE[:4099])
    assert "in parallel" in pad.jit(gradient).plan(np.array(1.1), LINE[:4099]).splitlines()[0]


@pytest.mark.parametrize("reverse", [False, True])
def test_steps_that_only_add_up_run_at_once(reverse):
    def function(xs):
        def step(total, x):
            return total + np.sin(x).sum(), np.cos(x) * 2

        total, ys = pad.scan(step, np.array(5.0), xs, reverse=reverse)
        return ys + total

    xs = RNG.standard_normal((101, 2000))
    planned(function, xs)
    assert pad.jit(function).plan(xs).count("scan of") > 1


def test_a_float32_sum_is_as_accurate_as_a_pairwise_one():
    x = np.full((300_000, 3), 0.1, np.float32)
    for axis, count in (None, x.size), (0, len(x)):
        total = pad.jit(lambda x, axis=axis: (x * x).sum(axis))(x)
        np.testing.assert_allclose(total, count * float(x[0, 0] * x[0, 0]), rtol=3e-7)


def test_an_element_has_the_same_bits_wherever_it_stands():
    function = pad.jit(lambda x: np.sin(x * x) + np.exp(-abs(x)) * np.log(abs(x)))
    x = np.where(np.arange(len(LINE)) % 97 == 0, 3000.0, LINE)  # Some lanes take the slow way.
    np.testing.assert_array_equal(function(x)[::-1], function(x[::-1].copy()))


def test_a_small_plan_is_left_to_the_runner():
    assert "fused" not in pad.jit(lambda x: np.exp(x) + x * x).plan(LINE[:20])


def test_layers_that_are_alike_share_their_code():
    def network(depth):
        def function(x, w):
            for _ in range(depth):
                x = np.tanh(x @ w * 0.3) * 1.7 + 0.2
            return x

        planned(function, GRID[:, :150], GRID[:, 53:] / 10)
        return set(machine._loaded)

    assert network(3) >= network(9)


@pytest.mark.parametrize("bad", [50, -51, 2**62])
def test_an_index_out_of_range_is_named(bad):
    index = np.zeros(len(LINE), int)
    function = pad.jit(lambda table, k: np.exp(table[k]))
    replayed(function, LINE[:50], index)
    index[77_777] = bad
    with pytest.raises(IndexError, match=f"index {bad} is out of bounds"):
        function(LINE[:50], index)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (np.linalg.inv, "Singular"),
        (lambda a: np.linalg.solve(a, a), "Singular"),
        (np.linalg.cholesky, "not positive definite"),
    ],
)
def test_one_bad_matrix_among_many_raises(function, message):
    stack, compiled = np.tile(np.eye(3), (5001, 1, 1)), pad.jit(function)
    assert "fused" in compiled.plan(stack)
    stack[-1, 2, 2] = 0
    with pytest.raises(np.linalg.LinAlgError, match=message):
        compiled(stack)


def counting(x, max_steps=None):
    return pad.while_loop(lambda y: y > 0, lambda y: y - 1, x, max_steps)


def test_a_loop_past_max_steps_raises(always):
    function = pad.jit(lambda x: counting(x, max_steps=7))
    assert function(np.array(7.0)) == 0 and "fused(" in function.plan(np.array(7.0))
    with pytest.raises(RuntimeError, match="max_steps=7"):
        function(np.array(8.0))


@pytest.mark.parametrize("workers", [1, 3])
def test_ctrl_c_stops_an_endless_loop(always, workers):
    function = pad.jit(lambda x, big: (counting(x), counting(x + 1), np.sin(big) * 2))
    with pad.Engine(workers):
        function(np.array(3.0), LINE)
        threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            function(np.array(np.inf), LINE)
        assert function(np.array(3.0), LINE)[0] == 0


def test_many_threads_compile_at_once():
    def work(k):
        function = pad.jit(lambda x: np.exp(x / (k + 3.3)) + k)
        np.testing.assert_allclose(function(LINE), np.exp(LINE / (k + 3.3)) + k)
        return "fused" in function.plan(LINE)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(8)))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_while_another_thread_compiles_can_compile():
    def fused(k):
        function = pad.jit(lambda x: np.tanh(x * k) + x)
        return np.allclose(function(LINE), np.tanh(LINE * k) + LINE) and "fused" in function.plan(
            LINE
        )

    thread = threading.Thread(target=lambda: [fused(k / 7) for k in range(1, 9)])
    thread.start()
    for k in 11.5, 12.5:
        if not (child := os.fork()):
            os._exit(0 if fused(k) else 1)
        assert os.waitpid(child, 0)[1] == 0
    thread.join()


@pytest.mark.parametrize(
    ("setup", "simd", "fused"),
    [("sys.modules['llvmlite'] = None", "", False), ("", "avx2", True), ("", "baseline", True)],
)
def test_other_machines(setup, simd, fused):
    script = f"""
import sys
{setup}
import numpy as np, parallel_ad as pad
assert not sys.modules.get("llvmlite")
def loss(x):
    u = np.pad(x, 1)
    return np.log1p(np.cos(u[2:, 1:-1] - u[1:-1, :-2]) ** 2).sum() + np.exp(x[:, ::3]).max(1).sum()
x, compiled = np.random.default_rng(0).random((101, 203)), pad.jit(pad.grad(loss))
np.testing.assert_allclose(compiled(x), pad.grad(loss)(x), atol=1e-13)
assert ("fused" in compiled.plan(x)) == {fused}
"""
    environment = os.environ | {"PARALLEL_AD_SIMD": simd}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


def test_the_turns_of_a_python_loop_share_a_kernel():
    def loss(w, xs):
        h, total, table = xs[0], 0.0, np.zeros((len(xs), 5))
        for t, x in enumerate(xs):
            h = np.tanh(w @ h + x) * (0.9 if t < 70 else 0.8) + np.sort(h)[::-1] / 8
            total = total + np.sum((h - x) ** 2) + np.sum(h * table[t])
        return total

    args = GRID[:5, :5] / 3, GRID[:, 5:10]
    planned(pad.grad(loss), *args)
    steps = [x for x in pad.jit(pad.grad(loss)).plan(*args).splitlines() if "task" not in x]
    assert sum("fused" in x for x in steps) > 2 * len(GRID)


def test_dear_work_for_each_short_row_keeps_vectors_of_its_own():
    steps, _ = planned(
        lambda x: np.log1p(np.exp((x * x).sum(1) / 99)), LINE[:96_000].reshape(-1, 48)
    )
    assert any("exp" in x for x in steps) and not any("exp" in x and "row_sum" in x for x in steps)


def test_a_group_with_more_operands_than_a_call_takes_is_split():
    def function(x, masks, values):
        y = padded(x)
        for mask, value in zip(masks, values, strict=True):
            y = np.where(mask, value, y)
        return y

    x = GRID[:130, :130]
    masks = list(RNG.random((260, *x.shape)) < 0.002)
    steps, _ = planned(function, x, masks, list(RNG.standard_normal((260, *x.shape))))
    assert all(step.startswith("fused(") for step in steps) and "window" in steps[0]


def test_the_profiler_names_a_kernel_by_its_operations():
    report = str(pad.profile(pad.jit(lambda x: np.exp(-x * x) * np.tanh(x)), LINE))
    assert "fused(3 multiply, exp, tanh)" in report


@pytest.mark.parametrize("width", [4, 5, 8, 16, 19, 32, 100])
def test_the_sum_of_a_broadcast_counts_every_copy(width, always):
    planned(lambda x: np.broadcast_to(np.exp(x), (len(x), width)).sum(1) + 1, GRID[:, :1])


def test_a_group_with_more_operands_than_a_call_takes_is_halved(always):
    def filled(grid, arrays):
        missing = grid > 0
        return [np.where(missing, x[0], x) for x in arrays]

    arrays = [GRID[:64, :64] + k for k in range(175)]
    assert all(step.startswith("fused") for step in planned(filled, GRID[:64, :64], arrays)[0])


def test_a_check_runs_within_a_generated_loop(always):
    def doubling(x):
        return pad.fori_loop(0, 9, lambda _, x: unless(x > 99, 2 * x, 'x: "100%" too large'), x)

    (kernel,), _ = planned(doubling, np.full(3, 0.1))
    assert kernel.startswith("fused(") and "unless_failed" in kernel
    with pytest.raises(RuntimeError, match='"100%" too large'):
        pad.jit(doubling)(np.ones(3))


def test_a_row_whose_second_half_is_stored_first():
    text = """define void @kernel(ptr %a, ptr %b, ptr %out) {
        %row = alloca [64 x i8], align 64
        %half = getelementptr i8, ptr %row, i64 20
        %x = load <5 x float>, ptr %a, align 1
        store <5 x float> %x, ptr %half, align 1
        %y = load <5 x float>, ptr %b, align 1
        store <5 x float> %y, ptr %row, align 1
        %both = load <10 x float>, ptr %row, align 1
        store <10 x float> %both, ptr %out, align 1
        ret void
    }"""
    code, out = machine.machine_code(text), np.zeros(10, np.float32)
    arrays = *np.arange(10, dtype=np.float32).reshape(2, 5), out
    ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(code.address)(*[x.ctypes.data for x in arrays])
    assert out.tolist() == [5, 6, 7, 8, 9, 0, 1, 2, 3, 4]


def test_a_repeated_stretch_may_go_on_from_what_the_one_before_wrote(always):
    def function(places, x, table):
        for _ in range(16):
            filled = table.copy()
            filled[places] = x[np.arange(1)]
            x = x + np.clip(filled, -0.5, 0.7) / 8
        return x

    planned(function, np.array([2]), LINE[:5], LINE[5:10])


def test_a_loop_that_leaves_some_work_outside_is_not_tiled():
    def loss(points):
        gaps = points[:, :3][:, None] - points[:, :3][::-1][:96]
        return np.float_power(0.7, np.exp(-(gaps**2).sum(-1)).mean(1)).sum()

    planned(pad.vmap(pad.grad(loss)), RNG.standard_normal((3, 510, 159)))


def test_a_loop_that_writes_nothing(always, monkeypatch):
    monkeypatch.setattr(fusion, "_SHORT_NS", 0)
    planned(lambda x: pad.fori_loop(0, 3, lambda _, y: y, x) @ x.T, GRID)
