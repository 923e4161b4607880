"""vmap, and the transforms that take one batched pass."""

import numpy as np
import pytest
from transforms import plain
from transforms.plain import Wave, assert_same

import parallel_ad as pad
from parallel_ad.transforms import chunks as chunking
from parallel_ad.transforms import reverse

both_ways = pytest.mark.parametrize("way", [lambda f: f, pad.jit], ids=["eager", "compiled"])
rng = np.random.default_rng(0)
A, B, V = rng.standard_normal((4, 3)), rng.standard_normal((3, 4)), rng.standard_normal(3)


@both_ways
@pytest.mark.usefixtures("only_traced")
def test_axes_in_containers(way):
    def function(p, scale, *, shift):
        return {"y": p["a"] * p["b"][0] * scale + shift, "same": (p["b"][1], None, 2.0)}

    batched = pad.vmap(function, ({"a": 0, "b": [-1, None]}, None), {"y": 1, "same": (None, 0, 0)})
    found = way(batched)({"a": A, "b": [B, V]}, 2.0, shift=A[:, 0])
    assert_same(found, {"y": A.T * B * 2 + A[:, 0], "same": (V, None, np.full(4, 2.0))})


@both_ways
def test_nested_over_different_arguments(way):
    outer = pad.vmap(pad.vmap(lambda a, b: np.sin(a @ b), (None, 1)), (0, None), -1)
    assert_same(way(outer)(A, B), np.sin(A @ B).T)


@both_ways
@pytest.mark.parametrize("size", [0, 1])
@pytest.mark.usefixtures("only_traced")
def test_tiny_batches(way, size):
    def function(a):
        y = pad.while_loop(lambda y: y @ y < 9, lambda y: 2 * Wave.apply(0.5, y) * 2, a + 0.1)
        return pad.cond(
            a[0] > 0, lambda: np.linalg.solve(np.diag(y), V), lambda: np.cumsum(y)
        ).sum()

    found = way(pad.vmap(pad.grad(function)))(A[:size])
    assert_same(found, pad.grad(function)(A[0])[None][:size])


def test_results_are_new_arrays_that_can_be_written():
    a, v = A.copy(), V.copy()
    for result in pad.vmap(lambda a, v: (a, v, a[::-1], np.ones(2), -a, -a), (0, None))(a, v):
        assert type(result) is np.ndarray and result.all()
        result[...] = 0
    assert_same((a, v), (A, V), 0)


@both_ways
@pytest.mark.usefixtures("only_traced")
def test_members_index_shared_tables_and_assign_to_their_own_copies(way):
    def function(index, table):
        row = table[index].copy()
        row[index % 3] += 1
        return row

    indices = np.array([3, 0, -1, 1])
    expected = np.stack([function(index, A) for index in indices])
    assert_same(way(pad.vmap(function, (0, None)))(indices, A), expected)


@both_ways
@pytest.mark.usefixtures("only_traced")
def test_members_count_into_arrays_of_their_own(way):
    def counts(indices):
        np.add.at(found := np.zeros_like(indices), indices, 1)
        return found

    assert way(pad.vmap(counts))(np.array([[0, 0, 1], [2, 2, 2]])).tolist() == [
        [2, 1, 0],
        [0, 0, 3],
    ]


@both_ways
@pytest.mark.usefixtures("only_traced")
def test_a_module_and_its_parameters(way):
    model = pad.nn.Sequential(pad.nn.Linear(3, 5), pad.nn.LayerNorm(5), pad.nn.Linear(5, 2))
    x, found = A.astype(np.float32), []
    for function in way(pad.vmap(model)), model:
        (y := function(x)).backward(x[:, :2])
        found.append([y, [p.grad for p in model.parameters()]])
        model.zero_grad()
    assert_same(*found, 1e-5)


class Split(pad.Operation):
    """Several outputs, of which one is whole, and a setting."""

    def __init__(self, power):
        self.power = power

    def forward(self, x, scale):
        if x.shape != (3,):  # What pytest makes of an `assert` is not pure.
            raise ValueError("This is no single member.")
        self.save(x, scale)
        return x**self.power * scale, x.argmax(), x.sum()

    def backward(self, grads, x, scale):
        slope = self.power * x ** (self.power - 1)
        return grads[0] * slope * scale + grads[2], (grads[0] * x**self.power).sum()


@pytest.mark.parametrize(
    "transform",
    [
        lambda f, vmap: vmap(f),
        lambda f, vmap: vmap(pad.grad(f)),
        lambda f, vmap: pad.grad(lambda a: vmap(f)(a).sum()),
        lambda f, vmap: lambda a: vmap(vmap(pad.grad(f)))(np.stack([a, 2 * a])),
        lambda f, vmap: pad.grad(lambda a: (vmap(pad.grad(f))(a) ** 2).sum()),
        lambda f, vmap: vmap(pad.hessian(f)),
    ],
)
@both_ways
@pytest.mark.usefixtures("only_traced")
def test_a_users_operation_sees_one_member_at_a_time(transform, way):
    class Choosy(Split):
        def forward(self, x, scale):
            # Under jit, a value may not have been computed yet when the function is traced.
            if way is not pad.jit and not np.isin(x, [A, 2 * A]).all():
                raise ValueError("The values are made up.")
            return super().forward(x, scale)

    def function(x):
        y, largest, total = Choosy.apply(x, np.cos(x[0]), power=3)
        return np.sin(y[largest] * total) + Choosy.apply(x, 2.0, power=2)[0].sum()

    assert_same(way(transform(function, pad.vmap))(A), transform(function, plain.vmap)(A))


@both_ways
@pytest.mark.usefixtures("only_traced")
def test_each_member_draws_what_it_would_in_a_loop(way):
    found = []
    for function in way(pad.vmap(pad.nn.dropout)), plain.vmap(pad.nn.dropout):
        pad.seed(1)
        found.append([function(np.ones((3, 40))) for _ in range(2)])
    assert_same(*found)


@both_ways
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pad.vmap(max)(A, B), ValueError, r"args\[0\] has 4, args\[1\] has 3"),
        (lambda: pad.vmap(max)(A, y={"k": V}), ValueError, r"kwargs\['y'\]\['k'\] has 3"),
        (lambda: pad.vmap(max)(A, 1.0), ValueError, r"args\[1\] has shape \(\).*None in in_axes"),
        (lambda: pad.vmap(abs, 2)(A), ValueError, "no axis 2"),
        (lambda: pad.vmap(abs, 0.5)(A), TypeError, "integer or None"),
        (lambda: pad.vmap(abs, None)(A), ValueError, "at least one array"),
        (lambda: pad.vmap(abs, (0, 0))(A), ValueError, r"in_axes does not fit"),
        (lambda: pad.vmap(abs, {"a": 0}), TypeError, "an entry for each argument"),
        (lambda: pad.vmap(abs)("text"), TypeError, "not str"),
        (lambda: pad.vmap(abs, 0, None)(A), ValueError, "out_axes is None"),
        (lambda: pad.vmap(abs, 0, (0, 0))(A), ValueError, r"out_axes does not fit"),
        (lambda: pad.vmap(abs, 0, 2)(A), ValueError, "out_axes is 2"),
        (lambda: pad.vmap(abs, 0, "0")(A), TypeError, "integer or None"),
        (lambda: pad.vmap(lambda a: "text")(A), TypeError, "no array but str"),
        (lambda: pad.vmap(lambda a: a[a > 0])(A), ValueError, "np.where"),
        (lambda: pad.vmap(3), TypeError, "needs a function"),
    ],
)
def test_mistakes_are_named(way, call, error, message):
    with pytest.raises(error, match=message):
        way(call)()


@pytest.mark.usefixtures("only_traced")
@pytest.mark.parametrize("transform", [pad.grad, pad.vmap, pad.jacrev, pad.jacfwd, pad.hessian])
def test_a_compiled_function_stays_compiled_inside_a_transform(transform):
    def function(x):
        return pad.fori_loop(0, 3, lambda i, y: np.sin(y * x), x).sum()

    compiled = pad.jit(function)
    for x in A, 2 * A, 3 * A:
        assert_same(transform(compiled)(x), transform(function)(x))
    # vmap traces it as part of the body.
    assert transform is pad.vmap or "replayed: 1" in compiled.explain()


def test_what_cannot_be_compiled_runs_eagerly_inside_a_transform():
    slope = pad.grad(pad.jit(lambda x: x * x if x > 0 else 3 * x))
    assert [slope(2.0), slope(-2.0)] == [4, 3]


def test_the_gradient_of_a_compiled_function_is_one_program_that_follows_its_state(monkeypatch):
    scale = [2.0]
    compiled = pad.jit(lambda x, y: (np.sum(x * x * y) * scale[0], x))
    for factor in 2.0, 3.0, 3.0, 3.0:
        scale[0] = factor
        assert_same(pad.grad(compiled, has_aux=True)(V, A), (2 * V * A.sum(0) * factor, V))
        assert_same(pad.grad(compiled, [1], True)(V, A)[0], (np.tile(V * V, (4, 1)) * factor,))
    monkeypatch.setattr(reverse, "Tape", None)
    assert_same(pad.grad(compiled, has_aux=True)(-V, A), (-6 * V * A.sum(0), -V))


@pytest.mark.parametrize("transform", [pad.grad, pad.jacrev])
def test_an_error_in_one_call_leaves_the_function_compiled(transform):
    compiled = pad.jit(lambda x, index: x[index] ** 2)
    slope = transform(compiled)
    for _ in range(2):
        for _ in range(3):
            assert_same(slope(V, np.array(1)), 2 * V * [0, 1, 0])
        with pytest.raises(IndexError):
            slope(V, np.array(3))
    assert "replayed: 4" in compiled.explain()


@pytest.mark.parametrize("transform", [pad.grad, pad.jacrev])
def test_a_shape_that_depends_on_values_runs_eagerly_inside_a_transform(transform):
    slope = transform(pad.jit(lambda x: (x[x > 0] ** 2).sum()))
    for x in np.abs(V), np.abs(V) * [1, -1, 1], -np.abs(V):
        assert_same(slope(x), 2 * np.maximum(x, 0))


@pytest.mark.parametrize("wrapped", [lambda f: f, pad.jit, pad.checkpoint])
@both_ways
def test_a_parameter_is_one_variable_however_it_is_reached(way, wrapped):
    w = pad.Parameter(V)
    closing_over = wrapped(lambda p: pad.scan(lambda y, _: (y * w, None), p, length=2)[0])
    with pad.no_grad():
        found = way(lambda: pad.grad(lambda p: pad.vmap(closing_over)(p[None]).sum())(w))()
    assert_same(found, 3 * V**2)


def model(p, x):
    h, ys = pad.scan(lambda h, z: (np.tanh(p["w"] @ h + z), h[:2]), p["h"], x)
    return {"h": pad.cond(h[0] > 0, np.sin, np.exp, h), "ys": [Wave.apply(ys, p["s"])]}


@pytest.fixture(params=[None, 600, 1], ids=["whole", "chunks", "one by one"])
def chunks(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(chunking, "_CHUNK_BYTES", request.param)


POINT = {"w": A[:3], "h": V, "s": 0.7}


@both_ways
@pytest.mark.parametrize("jacobian", [pad.jacobian, pad.jacfwd, pad.jacrev])
@pytest.mark.usefixtures("only_traced")
def test_jacobians_of_containers(way, jacobian, chunks):
    def blocks(pick):
        return {
            key: plain.jacrev(lambda z, k=key: pick(model({**POINT, k: z}, A[0])))(np.asarray(x))
            for key, x in POINT.items()
        }

    expected = {"h": blocks(lambda y: y["h"]), "ys": [blocks(lambda y: y["ys"][0])]}
    assert_same(way(jacobian(model))(POINT, A[0]), expected)


def loss(w, x):
    return (model({**POINT, "w": w}, x)["h"] ** 2).sum()


@both_ways
@pytest.mark.usefixtures("only_traced")
def test_hessians_and_per_sample_gradients(way, chunks):
    expected = plain.jacrev(lambda w: pad.grad(loss)(w, V))(A[:3])
    assert_same(way(pad.hessian(loss))(A[:3], V), expected)
    each = plain.vmap(lambda x: pad.grad(loss)(A[:3], x))
    assert_same(way(pad.per_sample_grad(loss))(A[:3], np.r_[A, B.T[:1]]), each(np.r_[A, B.T[:1]]))


@pytest.mark.parametrize("jacobian", [pad.jacfwd, pad.jacrev])
def test_a_gradient_flows_through_chunks(jacobian, chunks):
    def penalty(jacobian):
        return pad.grad(lambda x: (jacobian(lambda x: np.cumprod(np.sin(x)))(x) ** 2).sum())

    assert_same(pad.jit(penalty(jacobian))(B[0]), penalty(plain.jacrev)(B[0]))
    assert_same(penalty(jacobian)(B[0]), penalty(plain.jacrev)(B[0]))


def test_chunks_bound_the_largest_batch(monkeypatch):
    sizes, at_once = [], chunking.replay_batched
    monkeypatch.setattr(chunking, "_CHUNK_BYTES", 1 << 16)
    monkeypatch.setattr(
        chunking, "replay_batched", lambda *args: sizes.append(len(args[1][-1])) or at_once(*args)
    )
    x = np.linspace(0, 1, 200)
    assert_same(pad.jacrev(np.sin)(x), np.diag(np.cos(x)))
    assert 1 < max(sizes) <= (1 << 16) // x.nbytes


def test_what_both_branches_pass_on_stays_shared():
    def function(x, y):
        return pad.cond(x < 1, lambda: (2 * x, y, y), lambda: (3 * x, y, -y))

    mapped = pad.vmap(function, (0, None), (0, None, 0))
    for run in mapped, pad.jit(mapped):
        doubled, same, signed = run(np.arange(3.0), np.array(5.0))
        assert (doubled.tolist(), same, signed.tolist()) == ([0, 3, 6], 5, [5, -5, -5])
    assert pad.grad(lambda y: mapped(np.arange(3.0), y)[1] * 2)(5.0) == 2


def test_detect_anomaly_sees_only_what_each_member_runs():
    def roots(xs):
        step = lambda total, x: (total + pad.cond(x > 0, np.sqrt, np.negative, x), None)  # noqa: E731
        return pad.scan(step, 0.0, xs)[0]

    xs = np.array([[[4.0, -1.0]], [[-4.0, 1.0]]])
    with pad.detect_anomaly():
        slopes = pad.vmap(pad.vmap(pad.grad(roots)), out_axes=1)(xs)
        with pytest.raises(pad.AnomalyError, match="Sqrt"), np.errstate(invalid="ignore"):
            pad.vmap(np.sqrt)(xs)
    assert slopes.tolist() == [[[0.25, -1], [-1, 0.5]]]


@pytest.mark.parametrize(
    "transform", [lambda f: pad.vmap(f, (None, 1)), pad.per_sample_grad], ids=["vmap", "per sample"]
)
def test_an_outermost_batch_of_a_compiled_function_is_compiled_whole(transform):
    def loss(w, x):
        return np.sin(w * x).sum()

    compiled, w, xs = pad.jit(loss), np.arange(3.0), np.arange(9.0).reshape(3, 3)
    for _ in range(4):
        np.testing.assert_allclose(transform(compiled)(w, xs), transform(loss)(w, xs))
    assert "replayed: 2" in compiled.explain()
