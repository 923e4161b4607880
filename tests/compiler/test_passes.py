"""What each pass does to a plan, and when it holds back. Every plan is also checked by running."""

import numpy as np
import pytest
from compiler.sketches import FLOAT, Sketch, names, shapes, steps

import parallel_ad as pad
from parallel_ad.backends.cpu.instructions.program import PythonCall
from parallel_ad.backends.cpu.instructions.views import fresh

pytestmark = pytest.mark.usefixtures("no_generated_code")


@pytest.fixture
def s():
    return Sketch()


def products(plan):
    return [step for step in steps(plan) if "matmul" in step.routine.__name__]


def test_a_chain_that_no_result_needs_is_dropped(s):
    x = s.input(4)
    shared = s.apply(np.sin, x)
    s.apply(np.exp, s.apply(np.cos, shared))
    assert names(steps(s.plan(s.apply(np.tanh, shared)))) == ["sin", "tanh"]


def test_an_unused_python_call_stays_only_if_it_must_always_run(s):
    x = s.apply(np.sin, s.input(4))
    for name, always in ("ours", False), ("users", True):
        s.builder.emit(PythonCall(lambda x: (x,), name, 1, always), [x.view], fresh((4,), FLOAT))
    assert names(steps(s.plan())) == ["sin", "users"]


def test_thin_products_with_one_matrix_become_one(s):
    w = s.input(32, 32)
    plan = s.plan(*[s.matmul(s.input(rows, 32), w) for rows in (1, 2, 3)])
    assert shapes(products(plan)) == [(6, 32)]


def test_a_matrix_times_several_vectors_becomes_one_product(s):
    w = s.input(40, 32)
    plan = s.plan(*[s.matmul(w, s.input(32, 1)) for _ in range(5)])
    assert shapes(products(plan)) == [(5, 40)]


def test_a_recurrence_has_its_input_products_lifted_out_and_keeps_the_others(s):
    w, u, hidden = s.input(24, 32), s.input(32, 32), s.input(2, 32)
    for _ in range(4):
        total = s.apply(np.add, s.matmul(s.input(2, 24), w), s.matmul(hidden, u))
        hidden = s.apply(np.tanh, total)
    assert sorted(shapes(products(s.plan(hidden)))) == [(2, 32)] * 4 + [(8, 32)]


def test_two_batches_that_would_wait_for_each_other_are_not_both_made(s):
    w, u = s.input(32, 32), s.input(32, 32)
    pairs = [(w, u), (u, w)] * 2
    plan = s.plan(*[s.matmul(s.matmul(s.input(1, 32), a), b) for a, b in pairs])
    assert sorted(shapes(products(plan))) == [(1, 32)] * 4 + [(4, 32)]


@pytest.mark.parametrize(("count", "rows", "side"), [(2, 1, 32), (3, 17, 32), (3, 1, 8)])
def test_products_that_are_few_or_thick_or_small_are_left_apart(s, count, rows, side):
    w = s.input(side, side)
    plan = s.plan(*[s.matmul(s.input(rows, side), w) for _ in range(count)])
    assert names(steps(plan)) == ["matmul"] * count


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("addend", [(5,), (3, 5), (3, 1)])
def test_an_addition_moves_into_the_product(s, addend, order):
    terms = s.matmul(s.input(3, 4), s.input(4, 5)), s.input(*addend)
    assert names(steps(s.plan(s.apply(np.add, *terms[::order])))) == ["matmul_add"]


@pytest.mark.parametrize("why", ["is read again", "is a result", "is transposed", "is broadcast"])
def test_a_product_stays_apart_from_the_addition_if_it(s, why):
    product = s.matmul(s.input(4, 4), s.input(4, 4))
    others = {"is a result": [product], "is read again": [s.apply(np.sin, product)]}.get(why, [])
    addend = s.input(2, 4, 4) if why == "is broadcast" else s.input(4, 4)
    total = s.apply(np.add, product.T if why == "is transposed" else product, addend)
    assert names(products(s.plan(total, *others))) == ["matmul"]


def test_a_long_product_does_not_wait_for_a_late_addend(s):
    product = s.matmul(s.input(40, 50), s.input(50, 40))
    late = s.apply(np.sin, s.apply(np.cos, s.input(40, 40)))
    assert names(products(s.plan(s.apply(np.add, product, late)))) == ["matmul"]


def test_a_large_instruction_is_cut_into_blocks_of_rows_and_a_small_one_is_not(s):
    plan = s.plan(s.apply(np.negative, s.input(1001, 64)), s.apply(np.sin, s.input(16, 64)))
    heights, widths = zip(*shapes(steps(plan, "negative")), strict=True)
    assert len(heights) >= 4 and sum(heights) == 1001 and set(widths) == {64}
    assert shapes(steps(plan, "sin")) == [(16, 64)]


def test_blocks_run_along_memory(s):
    plan = s.plan(s.apply(np.negative, s.input(1024, 64).T))
    assert len(steps(plan)) >= 4 and {shape[0] for shape in shapes(steps(plan))} == {64}


def test_an_instruction_follows_the_blocks_of_its_input(s):
    narrow = s.matmul(s.input(2048, 64), s.input(64, 8))
    plan = s.plan(s.apply(np.negative, narrow))
    assert len(products(plan)) >= 8
    assert shapes(steps(plan, "negative")) == shapes(products(plan))


def test_a_product_with_a_matrix_too_large_for_the_cache_is_cut_by_columns(s):
    plan = s.plan(s.matmul(s.input(64, 256), s.input(256, 512)))
    heights, widths = zip(*shapes(steps(plan)), strict=True)
    assert len(widths) >= 2 and sum(widths) == 512 and set(heights) == {64}


def test_a_product_that_sums_over_blocks_has_a_partial_product_for_each(s):
    blocked = s.apply(np.negative, s.input(4096, 16))
    plan = s.plan(s.matmul(blocked.T, s.input(4096, 8)))
    depths = [step.inputs[0].shape[1] for step in products(plan)]
    assert len(depths) > 1 and depths == [rows for rows, _ in shapes(steps(plan, "negative"))]


def test_a_reduction_over_blocks_has_a_partial_result_for_each(s):
    plan = s.plan(s.row_max(s.apply(np.negative, s.input(4096, 16)).T))
    blocks = [rows for rows, _ in shapes(steps(plan, "negative"))]
    lengths = [step.inputs[0].shape[1] for step in steps(plan, "row_max")]
    assert len(blocks) > 1 and lengths == [*blocks, len(blocks)]


def test_each_block_of_an_intermediate_gets_a_buffer_of_its_own(s):
    plan = s.plan(s.apply(np.sin, s.apply(np.negative, s.input(1024, 64))))
    blocks = [step.outputs[0] for step in steps(plan, "negative")]
    assert len(blocks) > 1 and all(view.buffer.nbytes == view.nbytes for view in blocks)
    assert len({view.buffer for view in blocks}) == len(blocks)


def test_blocks_that_one_instruction_reads_together_stay_in_one_buffer(s):
    plan = s.plan(s.in_python(s.apply(np.negative, s.input(1024, 64))))
    blocks = [step.outputs[0] for step in steps(plan, "negative")]
    assert len(blocks) > 1 and len({view.buffer for view in blocks}) == 1


def test_products_are_batched_beside_a_loop_with_several_carries():
    def function(xs, w):
        products = [np.tanh(x @ w) for x in xs]
        return pad.fori_loop(0, 3, lambda _, c: (c[1], c[0] + c[1]), tuple(products[:2])), products

    xs, w = np.sin(np.arange(768.0)).reshape(3, 2, 128), np.cos(np.arange(2**14)).reshape(128, -1)
    for found, expected in zip(pad.jit(function)(xs, w), function(xs, w), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-12)
