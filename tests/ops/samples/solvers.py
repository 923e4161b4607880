import numpy as np
import scipy.integrate
import scipy.linalg
import scipy.optimize
from ops.records import call, positive, real, record

import parallel_ad as pad


def definite(a):
    return a @ a.conj().T + 2 * np.eye(len(a), dtype=a.dtype)


def fine(x):
    return 20 * float(np.finfo(x.dtype).eps)


record(
    pad.linalg.cg,
    call(real(2, 2), real(2)),
    run=lambda a, b: pad.linalg.cg(definite(a), b, rtol=fine(b))[0],
    reference=lambda a, b: np.linalg.solve(definite(a), b),
    complex=True,
)


def cubic(x, c):
    return x * x * x + x - c


record(
    pad.optimize.root,
    call(positive(2)),
    run=lambda c: pad.optimize.root(lambda x: cubic(x, c) + x[::-1] / 4, np.ones_like(c)).x,
    reference=lambda c: scipy.optimize.root(
        lambda x: cubic(x, c) + x[::-1] / 4, [1, 1], tol=1e-13
    ).x.astype(c.dtype),
)
record(
    pad.optimize.bisect,
    call(positive()),
    run=lambda c: pad.optimize.bisect(cubic, 0 * c, 2, c, xtol=0),
    reference=lambda c: c.dtype.type(scipy.optimize.bisect(cubic, 0, 2, float(c))),
)
record(
    pad.optimize.fixed_point,
    call(real(2)),
    run=lambda c: pad.optimize.fixed_point(lambda x: c + np.sin(x[::-1]) / 50, c, xtol=0),
    reference=lambda c: scipy.optimize.fixed_point(
        lambda x: c + np.sin(x[::-1]) / 50, c, (), fine(c), method="iteration"
    ),
)
# The steps are so short that the method is exact to rounding.
record(
    pad.integrate.odeint,
    call(real(2, 2), real(2), real(2, low=0, high=0.005)),
    run=lambda a, y0, t: pad.integrate.odeint(lambda y, _: a @ y, y0, t, h0=1.0),
    reference=lambda a, y0, t: np.stack([y0, scipy.linalg.expm(a * (t[1] - t[0])) @ y0]),
)
record(
    pad.integrate.solve_ivp,
    call(real(1), real(1)),
    run=lambda rate, y0: pad.integrate.solve_ivp(
        lambda _, y: rate * y, (0, 0.005), y0, first_step=1.0
    ).y[:, -1],
    reference=lambda rate, y0: np.exp(rate * 0.005) * y0,
)
