import numpy as np
from ops.records import call, ints, over_axes, positive, real, record
from scipy import special as sp

import parallel_ad as pad
from parallel_ad.ops.special_ufuncs import register_special

register_special()
ANY, POSITIVE, FRACTION = real(2, 3), positive(2, 3), real(2, 3, low=0.1, high=0.9)

for function in (sp.erf, sp.erfc, sp.erfi, sp.erfcx, sp.dawsn, sp.wofz, sp.ndtr, sp.log_ndtr):
    record(function, call(ANY), complex=True)
for function in (sp.gamma, sp.loggamma, sp.log1p, sp.expm1, sp.expi, sp.exp1):
    record(function, call(POSITIVE), complex=True)
for function in (sp.psi, sp.rgamma):
    record(function, call(POSITIVE), call(real(3, low=-2.8, high=-2.2)), complex=True)
for function in (sp.expit, sp.log_expit, sp.exp10, sp.j0, sp.j1, sp.i1, sp.i0e, sp.i1e, sp.i0):
    record(function, call(ANY))
for function in (sp.gammaln, sp.entr, sp.y0, sp.y1, sp.k0, sp.k1, sp.k0e, sp.k1e):
    record(function, call(POSITIVE))
for function in (sp.erfinv, sp.erfcinv, sp.ndtri, sp.logit):
    record(function, call(FRACTION))
for function in (sp.beta, sp.betaln, sp.rel_entr, sp.kl_div):
    record(function, call(POSITIVE, positive(3)), call(1.5, POSITIVE), call(POSITIVE, 2))
for function in (sp.xlogy, sp.xlog1py):
    record(function, call(ANY, positive(3)), call(2, POSITIVE), call(ANY, 2.0), complex=True)
for function in (sp.jv, sp.yv, sp.iv, sp.ive, sp.kv, sp.kve):
    record(function, call(1.5, POSITIVE), call(np.arange(3), POSITIVE), complex=True)
for function in (sp.gammainc, sp.gammaincc, sp.chdtr):
    record(function, call(positive(3), POSITIVE))
record(sp.pdtr, call(2.5, POSITIVE), call(np.array([0.5, 1, 4]), POSITIVE))
for function in (sp.betainc, sp.betaincc):
    record(function, call(positive(), positive(3), FRACTION))
record(sp.yn, call(np.arange(3), POSITIVE))
record(sp.stdtr, call(positive(3), ANY))
record(sp.huber, call(positive(3), ANY), call(1.0, ANY))
record(sp.hyp1f1, call(0.5, 1.7, ANY), complex=True)
record(sp.gammasgn, call(ANY), gradient=False)

record(
    pad.special.logsumexp,
    call(ANY),
    call(ANY, 0, keepdims=True),
    call(ANY, -1, positive(3)),
    call(real(3), axis=1, b=ANY, return_sign=True),
    call(real(2, 3, 2), (0, 2), 0.5),
    call(real()),
    reference=sp.logsumexp,
    complex=True,
    keeps_dtype=False,
    varied=over_axes(),
)
record(
    pad.special.polygamma,
    call(1, POSITIVE),
    call(ints(3, high=4), POSITIVE),
    reference=sp.polygamma,
    keeps_dtype=False,
)
record(
    pad.special.multigammaln,
    call(real(2, 3, low=1.5, high=4), 3),
    call(positive(), 1),
    reference=sp.multigammaln,
    keeps_dtype=False,
)
