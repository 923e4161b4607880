import numpy as np
import pytest
import scipy.integrate
import scipy.optimize
import scipy.sparse
import scipy.sparse.linalg
from scientific.checks import assert_close, assert_compiles_natively, both_ways

import parallel_ad as pad
from parallel_ad.integrate import odeint
from parallel_ad.optimize import Objective, bisect, fixed_point, root

LAPLACIAN = scipy.sparse.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(3, 3)).tocsr()
B = np.array([1.0, -2.0, 0.5])


def shifted_solve(c):
    return pad.linalg.cg(lambda v: LAPLACIAN @ v + c * v, B, rtol=1e-12, M=lambda v: v / (2 + c))[
        0
    ][0]


# Each solver, and the same function in closed form.
SOLVED = {
    "root": (lambda c: root(lambda x: x * x - c, 1.0).x, np.sqrt),
    "bisect": (lambda c: bisect(lambda x: c - x * x, 0, 3), np.sqrt),
    "fixed_point": (lambda c: fixed_point(lambda x: (x + c / x) / 2, 1.0, xtol=1e-13), np.sqrt),
    "cg": (shifted_solve, lambda c: np.linalg.solve(LAPLACIAN.toarray() + c * np.eye(3), B)[0]),
    "odeint": (
        lambda c: odeint(lambda y, _: -c * y, 1, [0, 0.1], h0=1)[1, 0],
        lambda c: np.exp(-0.1 * c),
    ),
}


@pytest.mark.parametrize("name", ["bisect", "cg"])  # slow_solvers.py has the others.
def test_a_batch_of_gradients_runs_without_python(name):
    solved, closed = SOLVED[name]
    points = np.array([0.5, 2.0])
    gradient = pad.grad(lambda c: pad.vmap(solved)(c).sum())
    assert_close(gradient(points), pad.grad(lambda c: closed(c[0]) + closed(c[1]))(points), 1e-6)
    assert_compiles_natively(pad.vmap(pad.grad(solved)), points)


@pytest.mark.parametrize("name", ["root", "fixed_point", "cg"])
def test_implicit_gradients_hold_at_the_third_order(name):
    assert_close(*(pad.grad(pad.grad(pad.grad(f)))(2.0) for f in SOLVED[name]))


def test_a_shared_parameter_gets_the_sum_of_a_batch():
    def total(shared, each):
        return pad.vmap(lambda c: root(lambda x: shared * x - c, 1.0).x)(each).sum()

    assert_close(pad.grad(total, (0, 1))(2.0, B), (-B.sum() / 4, np.full(3, 0.5)))


def test_solvers_take_nested_values_and_reach_parameters():
    rate = pad.Parameter(2.0)
    path = odeint(
        lambda y, t: {"x": y["v"], "v": rate + 0 * y["v"]}, {"x": 0.0 * B, "v": B}, [0, -1]
    )
    found = root(lambda p: (p["a"] - rate, p["b"] - p["a"] * B), {"a": 0.0, "b": B})
    (path["x"][1].sum() + found.x["b"].sum()).backward()
    assert found.success and path["x"].shape == (2, 3)
    assert_close([path["x"][1], rate.grad], [1 - B, 1.5 + B.sum()])


def test_odeint_follows_scipy_through_changes_of_pace():
    def slope(y, t, mu):
        return [y[1], mu * (1 - y[0] ** 2) * y[1] - y[0] + np.cos(t)]

    times = [0, 1e-9, 3, 3, 9]
    expected = scipy.integrate.odeint(
        slope, [2, 0], times, (3.0,), rtol=1e-11, atol=1e-11, mxstep=9999
    )
    assert_close(pad.jit(lambda mu: odeint(slope, [2, 0], times, (mu,)))(3.0), expected, atol=1e-6)


def test_odeint_has_a_gradient_in_a_time_that_repeats():
    gradient = pad.grad(lambda t: odeint(lambda t, y: t, 0.0, t, tfirst=True, h0=9)[-1, 0])
    assert_close(gradient(np.array([1.0, 1.0, 2.0, 2.0])), np.array([-1.0, 0, 0, 2]))


def test_root_reports_a_failure_and_survives_a_bad_newton_step():
    assert not root(lambda x: x * x + 1, 1.0).success
    assert (found := root(np.arctan, 5.0)).success and abs(found.x) < 1e-12


def test_cg_reports_its_steps_and_takes_any_scale():
    assert pad.linalg.cg(LAPLACIAN, B, maxiter=1)[1] == 1
    for scale in 0, 1e-200, 1e200:
        x, info = pad.linalg.cg(LAPLACIAN, scale * B, B * scale)
        assert_close([LAPLACIAN @ x, info], [scale * B, 0], atol=0)


@both_ways
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda c: odeint(lambda y, _: np.sqrt(1 - c) * y, 1.0, [0, 0.01]), "could not reach"),
        (lambda c: odeint(lambda y, _: -99 * c * y, 1.0, [0, 1], mxstep=8), "could not reach"),
        (lambda c: bisect(lambda x: x - c, 0, 1), "different signs"),
        (lambda c: fixed_point(lambda x: c * x + 1, 0.0, maxiter=9), "did not converge"),
        (
            pad.grad(lambda c: pad.linalg.cg(lambda v: v + c * B * B * v, B, maxiter=1)[0].sum()),
            "gradient",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_failure_in_a_later_call_raises(function, message, run):
    function = run(function)
    function(np.float64(0))
    with pytest.raises(RuntimeError, match=message):
        function(np.float64(2))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: odeint(lambda y, t: y[:2], B, [0, 1]), r"func's result must be float64\[3\]"),
        (lambda: odeint(lambda y, t: 1j * y, B, [0, 1]), "not complex128"),
        (lambda: odeint(lambda y, t: y, B, 1.0), "vector of times"),
        (lambda: odeint(lambda y, t: y, B, [0, 1], rtol=-1), "negative"),
        (lambda: root(lambda x: x[:2], B), "3 real equations"),
        (lambda: root(np.sin, B, options={"xtol": 1}), "xtol"),
        (lambda: fixed_point(np.sin, B, method="del2"), "Use root"),
        (lambda: pad.linalg.cg(np.eye(2), B), "shape mismatch"),
        (lambda: pad.linalg.cg(scipy.sparse.linalg.aslinearoperator(LAPLACIAN), B), "a function"),
        (lambda: Objective(np.sum, B).fun(B[:2]), r"shape \(3,\)"),
        (lambda: Objective(np.sum, {}), "no numbers"),
    ],
)
def test_bad_input_is_named(attempt, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attempt()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_objective_serves_scipy_with_nested_parameters(dtype):
    start = {"w": np.zeros((2, 1), dtype), "rest": (np.ones(2, dtype), None)}
    objective = Objective(lambda p: rosenbrock(np.append(p["w"], p["rest"][0])), start)
    x, tolerance = objective.x0 + 0.25, 1e3 * np.finfo(dtype).eps
    expected = [
        f(x) for f in (scipy.optimize.rosen, scipy.optimize.rosen_der, scipy.optimize.rosen_hess)
    ]
    assert_close([*objective.value_and_grad(x), objective.hess(x)], expected, tolerance)
    assert_close(objective.hessp(x, x), expected[2] @ x, tolerance)
    assert objective.nested(x)["w"].dtype == dtype and objective.jac(x).dtype == np.float64
    assert_close(objective.vector({"w": 5, "rest": (B[:2], None)}), np.array([5, 5, 1, -2]))


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def test_an_objective_reaches_parameters_through_a_module():
    model = pad.nn.Linear(3, 1)
    objective = Objective(lambda _: model(B).sum(), dict(model.named_parameters()))
    x = np.ones(4)
    assert_close([objective.fun(x), objective.jac(x)], [B.sum() + 1, np.append(B, 1)])


def test_odeint_has_a_gradient_at_an_equilibrium():
    gradient = pad.grad(lambda y0: odeint(lambda y, _: 5 - 5 * y, y0, [0, 0.5], h0=1)[-1, 0])
    assert_close(gradient(1.0), np.exp(-2.5), rtol=1e-6)


@pytest.mark.parametrize("name", SOLVED)
def test_a_solver_is_replayed_from_its_third_call(name):
    solved, closed = SOLVED[name]
    compiled = pad.jit(pad.vmap(pad.grad(solved)))
    for points in np.array([[0.5, 2.0], [1.0, 3.0], [2.0, 0.7]]):
        assert_close(compiled(points), pad.vmap(pad.grad(closed))(points), 1e-6)
    assert "replayed: 1" in compiled.explain()


def test_a_matrix_that_keeps_its_factors_leaves_a_function_pure():
    matrix = pad.sparse.csr_array(LAPLACIAN)
    compiled = pad.jit(pad.vmap(lambda b: pad.sparse.spsolve(matrix, b)))
    for _ in range(3):
        assert_close(compiled(np.eye(3)), np.linalg.inv(LAPLACIAN.toarray()))
    assert "replayed: 1" in compiled.explain()
