"""Plans hold work for many workers, and give the same bits on any count of them."""

import numpy as np
import pytest
from many_cores import check_same_bits, engine_with_cores, jobs_of, piece_counts

import parallel_ad as pad
from parallel_ad import nn
from parallel_ad.native import IS_BUILT

pytestmark = pytest.mark.skipif(not IS_BUILT, reason="Only C makes pieces.")
RNG = np.random.default_rng(0)


def compiled(function, *arguments):
    """The compiled call, once it is checked against eager mode and on all counts of workers."""
    function, expected = pad.jit(function), function(*arguments)
    found = check_same_bits(lambda: function(*arguments))
    tolerance = np.finfo(found.dtype).eps ** 0.6 * np.abs(expected).max()
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)
    return lambda: function(*arguments)


def repeated(step, steps=12):
    return lambda x, *rest: pad.scan(lambda x, _: (step(x, *rest), None), x, None, length=steps)[0]


def test_each_step_of_a_loop_of_matrix_vector_products_is_shared():
    call = compiled(repeated(lambda v, a: np.tanh(a @ v)), RNG.random(403), RNG.random((403, 403)))
    assert len(piece_counts(call)) == 12 and min(piece_counts(call)) >= 4


def test_generated_code_is_shared_though_it_sums_over_its_loop():
    def energy(x):
        gaps = x[:, None] - x
        return np.sum(1 / ((gaps * gaps).sum(-1) + 0.5) ** 3)

    step = repeated(lambda x: x - 1e-3 * pad.grad(energy)(x), 40)
    assert len(piece_counts(compiled(step, RNG.standard_normal((99, 3))))) >= 40


@pytest.mark.usefixtures("no_generated_code")
@pytest.mark.parametrize("function", [np.exp, nn.gelu, nn.softmax, lambda x: x.sum(1)])
def test_a_long_instruction_with_few_tiles_is_shared(function):
    x = RNG.standard_normal((2, 2111, 515), np.float32)
    assert sum(piece_counts(compiled(function, x))) >= 16


@pytest.mark.usefixtures("no_generated_code")
def test_an_error_in_a_piece_reaches_the_caller():
    take, rows = pad.jit(lambda x, rows: x[rows]), np.zeros((2, 400_000), int)
    assert piece_counts(lambda: take(np.ones(5), rows))
    rows[1, -1] = 5
    with engine_with_cores(64), pytest.raises(IndexError):
        take(np.ones(5), rows)


def test_a_short_chain_of_small_layers_is_cut_finely():
    def layers(x, w):
        for _ in range(20):
            x = np.tanh(x @ w)
        return x

    x, w = RNG.standard_normal((512, 48), np.float32), RNG.standard_normal((48, 48), np.float32) / 9
    (job,) = [job for job in jobs_of(compiled(layers, x, w), workers=1) if not job.is_inner]
    assert sum(not task.needs for task in job.tasks) == 16


def test_the_blocks_of_a_product_share_one_packed_operand():
    x, w = RNG.random((2048, 256), np.float32), RNG.random((256, 256), np.float32)
    compiled(np.matmul, x, w)
    assert pad.jit(np.matmul).plan(x, w).count("relay") == 1


def test_chains_on_thin_data_get_a_task_each_and_read_it_transposed():
    data = RNG.standard_normal((1000, 10))

    def descend(w):
        return w - 1e-4 * pad.grad(lambda w: np.logaddexp(0.0, data @ w).sum())(w)

    chains, starts = pad.vmap(repeated(descend, 80)), RNG.standard_normal((8, 10))
    tasks = [task.planned for job in jobs_of(compiled(chains, starts)) for task in job.tasks]
    assert sum(bool(task and task.control) for task in tasks) == 8
    assert "relay([1, 10, 1000])" in pad.jit(chains).plan(starts)


def test_a_large_batch_of_loops_gets_more_than_sixteen_chunks():
    chains = pad.vmap(repeated(lambda x: np.sin(x) + 0.1 * x, 100))
    jobs = jobs_of(compiled(chains, RNG.standard_normal((2048, 128))))
    assert sum(bool(x.planned and x.planned.control) for job in jobs for x in job.tasks) > 16


@pytest.mark.parametrize("compile_step", [pad.jit, lambda step: step])
def test_a_whole_training_step(compile_step):
    images = RNG.standard_normal((4, 3, 24, 24), np.float32)

    def train():
        pad.seed(0)
        layers = nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 64, 3, padding=1)
        model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 22 * 22, 40))
        optimizer = pad.optim.AdamW(model.parameters())

        @compile_step
        def step():
            for labels in np.arange(8).reshape(2, 4):
                nn.cross_entropy(model(images), labels).backward()
            optimizer.step(clip_norm=0.1)

        names = {task.name for job in jobs_of(step) for task in job.tasks}
        assert names >= {"commit", "sum_of_squares", "optimizer step"}
        step()
        return dict(model.state_dict())

    check_same_bits(train, (1, 2, 64))
