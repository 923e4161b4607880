"""Forms that index their operands themselves: windows, rows of a table, and small matrices.

No value decides which instructions run, so the lanes of a vector can hold different matrices.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from parallel_ad.backends.cpu.codegen import complex_forms, maths
from parallel_ad.backends.cpu.codegen.complex_values import Complex, parts_of
from parallel_ad.backends.cpu.codegen.elementwise import Form
from parallel_ad.backends.cpu.codegen.memory import Core
from parallel_ad.backends.cpu.codegen.values import FLOAT64, INT32, Scalar, constant, where
from parallel_ad.backends.cpu.instructions.program import Instruction
from parallel_ad.kernels import factors, lu

# The code grows with the cube of the size.
_MOST_ROWS, _MOST_COLUMNS = 6, 8
# For complex matrices, and for the slope of the cofactors, whose minors have two rows fewer.
_FEWER_ROWS = 4
Matrix = list[list[Scalar]]


def window(source: Core | Scalar, otherwise: Scalar, *inside: Scalar) -> Scalar:
    if any(flag.known is False for flag in inside):
        return otherwise
    unknown = [flag for flag in inside if flag.known is None]
    if not isinstance(source, Scalar):
        return source.where(unknown, otherwise)
    return functools.reduce(lambda x, flag: where(flag, x, otherwise), unknown, source)


def take_row(table: Core, row: Scalar) -> Scalar:
    return table[row]


def put_rows(values: Core, rows: Core, before: Core, table: Core) -> None:
    for k in rows.places():
        table[rows[k]] = values[k]


def add_rows(values: Core, rows: Core, before: Core, table: Core) -> None:
    for k in rows.places():
        row = rows[k]
        table[row] = before[row] + values[k]


def _read(matrix: Core) -> Matrix:
    return [[matrix[i, j] for j in range(matrix.shape[1])] for i in range(matrix.shape[0])]


def _write(target: Core, matrix: Matrix) -> None:
    for i, row in enumerate(matrix):
        for j, x in enumerate(row):
            target[i, j] = x


def _transposed(matrix: Matrix) -> Matrix:
    return [list(column) for column in zip(*matrix, strict=True)]


def _swap(matrix: Matrix, row: int, pivot: Scalar, others: range) -> None:
    for other in others:
        chosen, pairs = pivot == other, list(zip(matrix[row], matrix[other], strict=True))
        matrix[row] = [where(chosen, b, a) for a, b in pairs]
        matrix[other] = [where(chosen, a, b) for a, b in pairs]


def _less(row: Sequence[Scalar], factor: Scalar, other: Sequence[Scalar]) -> list[Scalar]:
    return [(-factor).times_plus(b, a) for a, b in zip(row, other, strict=True)]


def _refuse(wrong: Scalar, message: str = "Singular matrix") -> None:
    wrong.code.fail_if(wrong.any().line, np.linalg.LinAlgError, message)


def _refuse_singular(diagonal: Sequence[Scalar]) -> None:
    _refuse(functools.reduce(operator.or_, [x == 0 for x in diagonal]))


def _diagonal(matrix: Matrix) -> list[Scalar]:
    return [row[k] for k, row in enumerate(matrix)]


def _pivot_size(x: Scalar) -> Scalar:
    return abs(x.real) + abs(x.imag) if isinstance(x, Complex) else abs(x)


def _conjugate(x: Scalar) -> Scalar:
    return x.conjugate() if isinstance(x, Complex) else x


def _factored(a: Matrix) -> tuple[Matrix, list[Scalar]]:
    """As LAPACK does it: the pivot is the first of the largest, and a zero one divides nothing."""
    size, pivots = len(a), []
    for k in range(size):
        largest, pivot = _pivot_size(a[k][k]), constant(a[k][k].code, k, INT32)
        for i in range(k + 1, size):
            larger = (here := _pivot_size(a[i][k])) > largest
            largest, pivot = where(larger, here, largest), where(larger, i, pivot)
        pivots.append(pivot)
        _swap(a, k, pivot, range(k + 1, size))
        for i in range(k + 1, size):
            factor = a[i][k] / where(a[k][k] == 0, 1, a[k][k])
            a[i][k:] = [factor, *_less(a[i][k + 1 :], factor, a[k][k + 1 :])]
    return a, pivots


def _substituted(a: Matrix, b: Matrix, lower: bool, unit: bool = False) -> Matrix:
    order = range(len(a))[:: 1 if lower else -1]
    for done, i in enumerate(order):
        for j in order[:done]:
            b[i] = _less(b[i], a[i][j], b[j])
        if not unit:
            b[i] = [x / a[i][i] for x in b[i]]
    return b


def _permuted(b: Matrix, pivots: Sequence[Scalar], inverse: bool) -> Matrix:
    for k in range(len(b))[:: -1 if inverse else 1]:
        # A user's own pivots may name any row.
        _swap(b, k, pivots[k], range(k))
        _swap(b, k, pivots[k], range(k + 1, len(b)))
    return b


def _solved(a: Matrix, pivots: Sequence[Scalar], b: Matrix, transposed: bool) -> Matrix:
    if transposed:
        a = _transposed(a)
        b = _substituted(a, _substituted(a, b, lower=True), lower=False, unit=True)
        return _permuted(b, pivots, inverse=True)
    b = _permuted(b, pivots, inverse=False)
    return _substituted(a, _substituted(a, b, lower=True, unit=True), lower=False)


def _identity(like: Matrix) -> Matrix:
    return [[like[0][0].like(i == j) for j in range(len(like))] for i in range(len(like))]


def _vector(core: Core) -> list[Scalar]:
    return [core[k] for k in range(*core.shape)]


def _signed(a: Matrix, pivots: Sequence[Scalar]) -> list[Scalar]:
    """Numbers whose product is the determinant."""
    return [where(pivots[k] == k, x, -x) for k, x in enumerate(_diagonal(a))]


def _product(terms: Sequence[Scalar]) -> Scalar:
    return functools.reduce(operator.mul, terms)


def _lu_factor(a: Core, packed: Core, pivots: Core) -> None:
    matrix, swaps = _factored(_read(a))
    _write(packed, matrix)
    for k, pivot in enumerate(swaps):
        pivots[k] = pivot


def _lu_solve(packed: Core, pivots: Core, b: Core, transposed: Scalar, x: Core) -> None:
    _write(x, _solved(_read(packed), _vector(pivots), _read(b), transposed.known))


def _permuted_rows(x: Core, pivots: Core, inverse: Scalar, out: Core) -> None:
    _write(out, _permuted(_read(x), _vector(pivots), inverse.known))


def _regular_pivots(pivots: Core, packed: Core, checked: Core) -> None:
    _refuse_singular(_diagonal(_read(packed)))
    for k, pivot in enumerate(_vector(pivots)):
        checked[k] = pivot


def _sign(x: Scalar) -> Scalar:
    if isinstance(x, Complex):
        return complex_forms.sign(x)
    return where(x > 0, 1, where(x < 0, -1, x))


def _lu_slogdet(packed: Core, pivots: Core) -> list[Scalar]:
    entries = _signed(_read(packed), _vector(pivots))
    singular = functools.reduce(operator.or_, [x == 0 for x in entries])
    sign = _product(list(map(_sign, entries)))
    logarithm = functools.reduce(operator.add, [maths.log(abs(x)) for x in entries])
    return [where(singular, 0, sign), where(singular, -math.inf, logarithm)]


def _determinant(a: Core) -> Scalar:
    return _product(_signed(*_factored(_read(a))))


def _minor(a: Matrix, rows: Sequence[int], columns: Sequence[int]) -> Scalar:
    """The determinant without these rows and columns, of which at most two may be left."""
    left = [
        [x for j, x in enumerate(row) if j not in columns]
        for i, row in enumerate(a)
        if i not in rows
    ]
    if len(left) == 2:
        return left[0][0] * left[1][1] - left[0][1] * left[1][0]
    return left[0][0] if left else a[0][0].like(1)


def _zero_if_finite(a: Matrix) -> Scalar:
    """Otherwise NaN, which all the derivatives of the determinant then are."""
    return functools.reduce(operator.add, [x - x for row in a for x in row])


def _adjugate(upper: Matrix) -> Matrix:
    """Of an upper triangle, by back substitution with the divisions multiplied out."""
    size, diagonal, one = len(upper), _diagonal(upper), upper[0][0].like(1)
    columns = []
    for j in range(size):
        # Entry `i` is that of the inverse, times the diagonal from `i` to `j`.
        scaled = {j: one}
        for i in reversed(range(j)):
            terms = [upper[i][k] * _product([x, *diagonal[i + 1 : k]]) for k, x in scaled.items()]
            scaled[i] = -functools.reduce(operator.add, terms)
        outside = [_product([one, *diagonal[:i], *diagonal[j + 1 :]]) for i in range(j + 1)]
        columns.append([scaled[i] * outside[i] if i <= j else one.like(0) for i in range(size)])
    return _transposed(columns)


def _cofactors(a: Core, out: Core) -> None:
    """Neither way divides by anything small, so they hold at any rank."""
    # In double precision, where no product of float32 overflows.
    matrix = [[x.astype(np.promote_types(x.dtype, FLOAT64)) for x in row] for row in _read(a)]
    zero, size = _zero_if_finite(matrix), range(len(matrix))
    if len(size) <= 3:
        found = [[_minor(matrix, [i], [j]) for j in size] for i in size]
        found = [[-x if (i + j) % 2 else x for j, x in enumerate(found[i])] for i in size]
    else:  # Larger minors would cancel.
        matrix, pivots = _factored(matrix)
        found = _transposed(_adjugate(matrix))
        found = _substituted(_transposed(matrix), found, lower=False, unit=True)
        is_odd = functools.reduce(operator.xor, [pivots[k] != k for k in size])
        found = [[where(is_odd, -x, x) for x in row] for row in _permuted(found, pivots, True)]
    _write(out, [[x + zero for x in row] for row in found])


def _cofactor_slope(a: Core, direction: Core, out: Core) -> None:
    matrix, along = _read(a), _read(direction)
    pairs = list(itertools.product(range(len(matrix)), repeat=2))
    zero = _zero_if_finite(matrix)
    for i, j in pairs:
        total = zero
        for p, q in pairs:
            if p != i and q != j:
                minor = _minor(matrix, [i, p], [j, q])
                is_odd = (i + j + p + q + (p > i) + (q > j)) % 2
                total = (-minor if is_odd else minor).times_plus(along[p][q], total)
        out[i, j] = total


def _inverse(a: Core, inverse: Core) -> None:
    matrix, pivots = _factored(_read(a))
    _refuse_singular(_diagonal(matrix))
    _write(inverse, _solved(matrix, pivots, _identity(matrix), transposed=False))


def _triangular_solve(a: Core, b: Core, lower: Scalar, x: Core) -> None:
    _refuse_singular(_diagonal(matrix := _read(a)))
    _write(x, _substituted(matrix, _read(b), lower.known))


def _cholesky(a: Core, factor: Core) -> None:
    matrix = _read(a)
    for k, row in enumerate(matrix):
        square, _ = parts_of(row[k])
        _refuse(square <= 0, "Matrix is not positive definite")
        row[k:] = [root := square.intrinsic("sqrt"), *[root.like(0)] * (len(row) - k - 1)]
        for below in matrix[k + 1 :]:
            below[k] = below[k] / root
        for i, below in enumerate(matrix[k + 1 :], k + 1):
            column = [_conjugate(other[k]) for other in matrix[k + 1 : i + 1]]
            below[k + 1 : i + 1] = _less(below[k + 1 : i + 1], below[k], column)
    _write(factor, matrix)


def _cholesky_inverse(factor: Core, inverse: Core) -> None:
    _refuse_singular(_diagonal(lower := _read(factor)))
    half = _substituted(lower, _identity(lower), lower=True)
    full = _substituted(_transposed(lower), half, lower=False)
    size = range(len(full))
    _write(inverse, [[full[max(i, j)][min(i, j)] for j in size] for i in size])


_OF_MATRICES: dict[object, Callable[..., object]] = {
    lu.lu_factor: _lu_factor,
    lu.lu_solve: _lu_solve,
    lu.permuted_rows: _permuted_rows,
    lu.regular_pivots: _regular_pivots,
    lu.lu_slogdet: _lu_slogdet,
    factors.determinant: _determinant,
    factors.cofactors: _cofactors,
    factors.cofactor_slope: _cofactor_slope,
    factors.inverse: _inverse,
    factors.triangular_solve: _triangular_solve,
    factors.cholesky: _cholesky,
    factors.cholesky_inverse: _cholesky_inverse,
}


def small_matrix_form(step: Instruction) -> tuple[Form, int] | None:
    """The form, and roughly how many instructions it takes. Flags are always constants."""
    if (form := _OF_MATRICES.get(step.routine)) is None:
        return None
    rows = step.inputs[0].shape[step.loop_axes]
    columns = max(max(view.shape[step.loop_axes :], default=1) for view in step.operands)
    is_complex = any(view.dtype.kind == "c" for view in step.inputs)
    most = _FEWER_ROWS if is_complex or form is _cofactor_slope else _MOST_ROWS
    small = rows <= most and columns <= _MOST_COLUMNS
    return (form, (12 if is_complex else 3) * rows * rows * columns) if small else None
