import numpy as np
from ops.records import bools, broadcasting, call, ints, positive, real, record

ANY, POSITIVE, UNIT = real(2, 3), positive(2, 3), real(2, 3, low=-0.9, high=0.9)
SCALAR = real(low=0.1, high=0.9)

for function, domain in {
    **dict.fromkeys([np.negative, np.positive, np.square, np.absolute, np.conjugate], ANY),
    **dict.fromkeys([np.real, np.exp, np.exp2, np.expm1, np.sin, np.cos, np.sinc], ANY),
    **dict.fromkeys([np.sinh, np.cosh, np.arcsinh, np.arctan, np.imag, np.sign, np.angle], ANY),
    **dict.fromkeys([np.reciprocal, np.log, np.log2, np.log10, np.log1p, np.sqrt], POSITIVE),
    **dict.fromkeys([np.tan, np.tanh, np.arcsin, np.arccos, np.arctanh], UNIT),
}.items():
    record(function, call(domain), call(SCALAR), complex=True)
record(np.arccosh, call(real(2, 3, low=1.2, high=3)), complex=True)
for function in (np.fabs, np.cbrt, np.i0, np.frexp, np.modf):
    record(function, call(ANY), call(SCALAR))
record(np.radians, call(ANY), aliases=[np.deg2rad])
record(np.degrees, call(ANY), aliases=[np.rad2deg])


def binary(function, left=ANY, right=ANY, **options):
    row = real(3, low=right.low, high=right.high)
    samples = call(left, row), call(left, 1.3), call(0.7, right)
    record(function, *samples, varied=broadcasting(left, right), **options)


for function in (np.add, np.subtract, np.multiply, np.maximum, np.minimum, np.fmax, np.fmin):
    binary(function, complex=True)
for function in (np.hypot, np.arctan2, np.logaddexp, np.logaddexp2, np.copysign, np.nextafter):
    binary(function)
for function in (np.remainder, np.fmod, np.divmod):
    binary(function, ANY, POSITIVE)
binary(np.divide, ANY, POSITIVE, complex=True)
binary(np.float_power, POSITIVE, ANY, complex=True)
record(
    np.power,
    call(POSITIVE, real(3)),
    call(2.0, ANY),
    *(call(ANY, exponent) for exponent in (0, 1, 2, 3, -1, ints(3, high=4))),
    call(POSITIVE, 0.5),
    complex=True,
    varied=broadcasting(POSITIVE, ANY),
)
record(np.ldexp, call(ANY, ints(3, low=-2, high=3)), call(ANY, 2))
record(np.heaviside, call(np.array([-1.0, 0, 2]), real(3)), call(ANY, 0.5))
record(
    np.clip,
    call(real(3, 4), real(4, low=-1, high=0), real(3, 1, low=0, high=1)),
    call(ANY, -1, 1),
    call(ANY, None, 0.5),
    call(ANY, -0.5, None),
    call(0.3, ANY, 1),
    call(ANY, 1.0, -1.0),
    varied=broadcasting(ANY, ANY, ANY),
)
GAPS = real(4, then=lambda x: x + np.array([0, np.nan, np.inf, -np.inf]))
record(np.nan_to_num, call(GAPS, nan=0.5, posinf=3, neginf=-3), complex=True)
record(np.real_if_close, call(ANY), call(real(3, then=np.real)), complex=True, jit=False)
record(
    np.unwrap,
    call(real(2, 6, low=-9, high=9)),
    call(real(5, 2, low=-9, high=9), axis=0, period=1.5),
)
record(
    np.where,
    call(bools(2, 3), ANY, real(3)),
    call(bools(2, 3), 0, ANY),
    call(ANY, real(2, 1), 1.5),
    complex=True,
    varied=broadcasting(bools(), ANY, ANY),
)

for function in (np.floor, np.ceil, np.rint, np.trunc, np.fix, np.spacing, np.signbit):
    record(function, call(ANY), gradient=False)
record(np.round, call(ANY), call(ANY, 1), gradient=False, complex=True, aliases=[np.around])
record(np.floor_divide, call(ANY, positive(3)), call(3, POSITIVE), gradient=False)
for function in (
    *(np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal),
    *(np.logical_and, np.logical_or, np.logical_xor),
):
    record(function, call(ANY, real(3)), call(ints(4, high=2), 1), gradient=False)
# On arrays, these and `allclose` give Python's bools, so `jit` needs their values.
for function in (np.array_equal, np.array_equiv):
    record(function, call(ANY, real(3)), call(ints(4, high=2), 1), gradient=False, jit=False)
for function in (np.isclose, np.allclose):
    calls = call(ANY, real(3), atol=1.0), call(ANY, 0, 0, 3)
    record(function, *calls, gradient=False, jit=function is np.isclose)
for function in (np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.left_shift, np.right_shift):
    record(function, call(ints(4, high=9), ints(4, high=3)), gradient=False)
for function in (np.gcd, np.lcm):
    record(function, call(ints(4, high=20), 6), gradient=False)
for function in (np.invert, np.logical_not, np.bitwise_count):
    record(function, call(ints(4, high=9)), call(bools(3)), gradient=False)
for function in (np.isnan, np.isinf, np.isfinite, np.isposinf, np.isneginf):
    record(function, call(GAPS), gradient=False)
for function in (np.isreal, np.iscomplex, np.iscomplexobj, np.isrealobj, np.shape, np.ndim):
    record(function, call(ANY), gradient=False, complex=True)
record(np.size, call(ANY), call(ANY, 1), gradient=False)
record(np.result_type, call(ANY, 1j), then=lambda dtype: dtype.itemsize, gradient=False)
for function in (np.argmax, np.argmin):
    record(function, call(ANY), call(ANY, axis=1, keepdims=True), gradient=False)
for function in (np.any, np.all):
    record(function, call(bools(2, 3)), call(bools(4, 2), axis=1), gradient=False)
