"""The work that the builder spares, and the layouts that it chooses."""

import numpy as np
import pytest
from compiler.sketches import FLOAT, Sketch, names, shapes, steps


@pytest.fixture
def s():
    return Sketch()


def test_repeated_work_is_done_once(s):
    x, y = s.input(4), s.input(4)
    twice = s.apply(np.add, s.apply(np.sin, x), s.apply(np.sin, x))
    plan = s.plan(s.apply(np.add, twice, s.apply(np.sin, y)))
    assert names(steps(plan)) == ["sin", "add", "sin", "add"]


def test_work_is_not_shared_across_a_cut(s):
    x = s.input(4)
    s.apply(np.sin, x)
    s.builder.cut()
    assert names(steps(s.plan(s.apply(np.sin, x)))) == ["sin"]


def test_equal_constants_share_their_memory_and_zeros_keep_their_sign(s):
    one, again, zero, minus = (s.builder.scalar(x, FLOAT) for x in (1.0, 1, 0.0, -0.0))
    assert one == again and zero != minus
    assert np.signbit(minus.of(s.builder.constants.data()))


def test_a_repeated_value_is_computed_before_it_is_broadcast(s):
    row = s.input(1, 32)
    rows = row._replace(view=row.view.broadcast((32, 32)), array=row.array.repeat(32, 0))
    plan = s.plan(s.apply(np.add, s.apply(np.exp, rows), s.input(32, 32)))
    assert shapes(steps(plan, "exp")) == [(1, 32)]


def test_a_result_takes_the_layout_of_its_inputs_unless_one_is_in_c_order(s):
    flipped = s.input(4, 5).T
    follows, mixed = s.apply(np.sin, flipped), s.apply(np.add, flipped, s.input(5, 4))
    assert (follows.view.order, mixed.view.order) == ([1, 0], [0, 1])
    s.plan(follows, mixed)


def test_all_pairs_of_short_vectors_are_laid_out_along_a_long_axis(s):
    differences = s.apply(np.subtract, s.input(5, 3).at(slice(None), None), s.input(100, 3))
    assert differences.view.order[-1] == 1
    (step,) = steps(s.plan(differences), "subtract")
    assert [view.strides[1] for view in step.inputs] == [0, FLOAT.itemsize]


def test_a_product_writes_its_transpose_instead_of_having_it_copied(s):
    flipped = s.contiguous(s.matmul(s.input(20, 8), s.input(8, 30)).T)
    assert flipped.view.is_contiguous
    assert names(steps(s.plan(flipped))) == ["matmul"]


def test_a_chain_is_laid_out_again_back_to_its_product(s):
    chain = s.apply(np.sin, s.apply(np.tanh, s.matmul(s.input(20, 8), s.input(8, 30))))
    flipped = s.contiguous(chain.T)
    assert flipped.view.is_contiguous
    assert names(steps(s.plan(flipped))) == ["matmul", "tanh", "sin"]


def test_only_a_reshape_that_no_strides_can_show_is_a_copy(s):
    x = s.input(4, 6)
    assert s.builder.reshape(x.view, (2, 2, 6)).buffer is x.view.buffer
    assert s.builder.cast(x.view, FLOAT) == x.view
    flat = x._replace(view=s.builder.reshape(x.T.view, (24,)), array=x.array.T.ravel())
    assert names(steps(s.plan(flat))) == ["copy"]
