"""What to say when other code turns a Tensor into an ndarray. The call stack tells who that is."""

import sys
from types import FrameType

# For SciPy's functions that cannot take a Tensor: where the differentiable one of that name is.
_SAME_NAME = {
    "linalg": {
        "pad.linalg": "block_diag cho_factor cho_solve expm lu_factor lu_solve solve_banded "
        "solve_sylvester solve_triangular sqrtm",
        "np.linalg": "cholesky det eig eigh eigvals eigvalsh inv lstsq norm pinv qr solve svd "
        "svdvals",
    },
    "sparse": {"pad.sparse": "coo_array csc_array csr_array spsolve", "pad.linalg": "cg"},
    "special": {"pad.special": "logsumexp multigammaln polygamma", "pad.nn": "log_softmax softmax"},
    "integrate": {"pad.integrate": "odeint", "np": "trapezoid"},
    "optimize": {"pad.optimize": "bisect fixed_point root"},
    "fft": {"np.fft": "fft fft2 fftn ifft ifft2 ifftn irfft irfft2 irfftn rfft rfft2 rfftn"},
    "stats": {
        "pad.stats": "bernoulli beta binom cauchy chi2 dirichlet expon gamma geom gumbel_r "
        "halfcauchy halfnorm invgamma laplace logistic lognorm multinomial multivariate_normal "
        "nbinom norm pareto poisson t truncnorm uniform weibull_min"
    },
}
_OTHER_NAME = {
    "sparse.coo_matrix": "pad.sparse.coo_array",
    "sparse.csc_matrix": "pad.sparse.csc_array",
    "sparse.csr_matrix": "pad.sparse.csr_array",
    "integrate.solve_ivp": "pad.integrate.odeint",
    "optimize.brentq": "pad.optimize.bisect",
    "optimize.curve_fit": "pad.optimize.Objective",
    "optimize.least_squares": "pad.optimize.Objective",
    "optimize.minimize": "pad.optimize.Objective",
    "optimize.fsolve": "pad.optimize.root",
    "optimize.newton": "pad.optimize.root",
    "optimize.root_scalar": "pad.optimize.root",
    "stats.multi_rv_frozen": "pad.stats",
    "stats.rv_continuous_frozen": "pad.stats",
    "stats.rv_discrete_frozen": "pad.stats",
}


def is_sparse_product(caller: FrameType | None) -> bool:
    """Whether SciPy is converting the right operand of `sparse @ tensor`."""
    if caller is None or caller.f_code.co_name != "_matmul_dispatch":
        return False
    return _package(caller) == ["scipy", "sparse"]


def counterpart() -> str:
    """A sentence on what to call instead, if a known function of another library is running."""
    frame: FrameType | None = sys._getframe(1)
    advice = ""
    while frame is not None:  # The outermost is the one that the user called.
        library, part = _package(frame)
        if library == "scipy":
            advice = _for_scipy(part, frame) or advice
        elif library == "pandas" and frame.f_code.co_name == "dot":
            advice = "pandas cannot take a Tensor in `@`: use `np.dot(frame, tensor)`. "
        elif advice and library not in ("numpy", "parallel_ad"):
            break
        frame = frame.f_back
    return advice


def _package(frame: FrameType) -> list[str]:
    return [*str(frame.f_globals.get("__name__")).split("."), ""][:2]


def _for_scipy(part: str, frame: FrameType) -> str:
    variables, names = frame.f_locals, [frame.f_code.co_name]
    if "self" in variables:
        names.append(type(variables["self"]).__name__.removesuffix("_gen"))
    # SciPy's decorators convert the arguments before the function itself begins.
    for wrapped in filter(None, map(variables.get, ("f", "func"))) if part == "_lib" else ():
        part = [*str(getattr(wrapped, "__module__", "")).split("."), ""][1]
        names = [getattr(wrapped, "__name__", "")]
    for name in names:
        homes = [home for home, known in _SAME_NAME.get(part, {}).items() if name in known.split()]
        if ours := f"{homes[0]}.{name}" if homes else _OTHER_NAME.get(f"{part}.{name}"):
            return f"scipy.{part} cannot take a Tensor here: use `{ours}`. "
    return ""
