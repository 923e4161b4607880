"""Advice for when SciPy or pandas converts a Tensor to an ndarray: what to call instead."""

from types import FrameType

from parallel_ad.core.introspection import callers, module_name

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
    "integrate": {"pad.integrate": "odeint solve_ivp", "np": "trapezoid"},
    "optimize": {"pad.optimize": "bisect fixed_point root"},
    "fft": {"np.fft": "fft fft2 fftn ifft ifft2 ifftn irfft irfft2 irfftn rfft rfft2 rfftn"},
    "stats": {
        "pad.stats": "bernoulli beta binom cauchy chi2 dirichlet expon gamma geom gumbel_r "
        "halfcauchy halfnorm invgamma laplace logistic lognorm multinomial multivariate_normal "
        "nbinom norm pareto poisson t truncnorm uniform weibull_min"
    },
}
_OTHER_NAME = {
    **{f"sparse.{x}_matrix": f"pad.sparse.{x}_array" for x in ("coo", "csc", "csr")},
    "optimize.brentq": "pad.optimize.bisect",
    "optimize.minimize": "pad.optimize.Objective",
    **{f"optimize.{x}": "pad.optimize.Objective" for x in ("curve_fit", "least_squares")},
    **{f"optimize.{x}": "pad.optimize.root" for x in ("fsolve", "newton", "root_scalar")},
    **{f"stats.{x}_frozen": "pad.stats" for x in ("multi_rv", "rv_continuous", "rv_discrete")},
}


def counterpart() -> str:
    """A sentence on what to call instead, if a known function of another library is running."""
    advice = ""
    for frame in callers():  # The outermost match is the function that the user called.
        library, part, *_ = *module_name(frame).split("."), ""
        if library == "scipy":
            advice = _for_scipy(part, frame) or advice
        elif library == "pandas" and frame.f_code.co_name == "dot":
            advice = "pandas cannot take a Tensor in `@`: use `np.dot(frame, tensor)`. "
        elif advice and library not in ("numpy", "parallel_ad"):
            break
    return advice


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
