"""Forms that index their operands themselves: windows, rows of a table, and small matrices.

No value decides which instructions run, so the lanes of a vector can hold different matrices.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from parallel_ad.backends.cpu.codegen import maths
from parallel_ad.backends.cpu.codegen.elementwise import Form
from parallel_ad.backends.cpu.codegen.memory import Core
from parallel_ad.backends.cpu.codegen.values import INT32, Scalar, constant, where
from parallel_ad.backends.cpu.instructions.program import Instruction
from parallel_ad.kernels import factors, lu

# The code grows with the cube of the size.
_MOST_ROWS, _MOST_COLUMNS = 6, 8
Matrix = list[list[Scalar]]


@functools.cache
def windowed(lengths: tuple[int, ...]) -> Form:
    def window(source: Core | Scalar, otherwise: Scalar, *positions: Scalar) -> Scalar:
        inside = []
        for position, length in zip(positions, lengths, strict=True):
            if position.known is None:
                inside.append(position.view(np.dtype(f"u{position.dtype.itemsize}")) < length)
            elif not 0 <= position.known < length:
                return otherwise
        if not isinstance(source, Scalar):
            return source.where(inside, otherwise)
        return functools.reduce(lambda x, flag: where(flag, x, otherwise), inside, source)

    return window


def take_row(table: Core, row: Scalar) -> Scalar:
    return table[row]


def put_rows(values: Core, rows: Core, before: Core, table: Core) -> None:
    for k in rows.places():
        table[rows[k]] = values[k]


def add_rows(values: Core, rows: Core, before: Core, table: Core) -> None:
    for k in rows.places():
        table[row] = before[row := rows[k]] + values[k]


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


def _factored(a: Matrix) -> tuple[Matrix, list[Scalar]]:
    """As LAPACK does it: the pivot is the first of the largest, and a zero one divides nothing."""
    size, pivots = len(a), []
    for k in range(size):
        largest, pivot = abs(a[k][k]), constant(a[k][k].code, k, INT32)
        for i in range(k + 1, size):
            larger = abs(a[i][k]) > largest
            largest, pivot = where(larger, abs(a[i][k]), largest), where(larger, i, pivot)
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


def _solved(a: Matrix, pivots: Sequence[Scalar], b: Matrix, transposed: bool) -> Matrix:
    if transposed:
        a = _transposed(a)
        b = _substituted(a, _substituted(a, b, lower=True), lower=False, unit=True)
    for k in range(len(a))[:: -1 if transposed else 1]:
        # A user's own pivots may name any row.
        _swap(b, k, pivots[k], range(k))
        _swap(b, k, pivots[k], range(k + 1, len(a)))
    if transposed:
        return b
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


def _regular_pivots(pivots: Core, packed: Core, checked: Core) -> None:
    _refuse_singular(_diagonal(_read(packed)))
    for k, pivot in enumerate(_vector(pivots)):
        checked[k] = pivot


def _lu_slogdet(packed: Core, pivots: Core) -> list[Scalar]:
    entries = _signed(_read(packed), _vector(pivots))
    singular = functools.reduce(operator.or_, [x == 0 for x in entries])
    sign = _product([where(x > 0, 1, where(x < 0, -1, x)) for x in entries])
    logarithm = functools.reduce(operator.add, [maths.log(abs(x)) for x in entries])
    return [where(singular, 0, sign), where(singular, -math.inf, logarithm)]


def _determinant(a: Core) -> Scalar:
    return _product(_signed(*_factored(_read(a))))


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
        _refuse(row[k] <= 0, "Matrix is not positive definite")
        row[k:] = [root := row[k].intrinsic("sqrt"), *[root.like(0)] * (len(row) - k - 1)]
        for below in matrix[k + 1 :]:
            below[k] = below[k] / root
        for i, below in enumerate(matrix[k + 1 :], k + 1):
            column = [other[k] for other in matrix[k + 1 : i + 1]]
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
    lu.regular_pivots: _regular_pivots,
    lu.lu_slogdet: _lu_slogdet,
    factors.determinant: _determinant,
    factors.inverse: _inverse,
    factors.triangular_solve: _triangular_solve,
    factors.cholesky: _cholesky,
    factors.cholesky_inverse: _cholesky_inverse,
}


def small_matrix_form(step: Instruction) -> tuple[Form, int] | None:
    """The form, and roughly how many instructions it takes. Flags are always constants."""
    if (form := _OF_MATRICES.get(step.routine)) is None:
        return None
    rows = step.inputs[0].shape[-1]
    columns = max(max(view.shape[step.loop_axes :], default=1) for view in step.operands)
    small = rows <= _MOST_ROWS and columns <= _MOST_COLUMNS
    return (form, 3 * rows * rows * columns) if small else None
