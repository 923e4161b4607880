"""Which Steps may raise on some values, and which give shapes that depend on values."""

from collections.abc import Sequence

import numpy as np

from parallel_ad.core.tensor import Value
from parallel_ad.ir.graph import Graph, Literal, Settings, Step
from parallel_ad.ir.nested import Nested
from parallel_ad.ir.replay import Detach
from parallel_ad.kernels.labels import factors_of
from parallel_ad.ops import (
    complex_parts,
    fourier,
    indexing,
    joining,
    kinks,
    logic,
    matmul,
    piecewise,
    polynomials,
    reductions,
    scans,
    searching,
    segments,
    shapes,
    sorting,
    sparse_products,
)
from parallel_ad.ops.arithmetic import Power
from parallel_ad.ops.elementwise import Elementwise
from parallel_ad.ops.fused import Fused
from parallel_ad.ops.normalization import RowWise
from parallel_ad.state.randomness import DerivedKey

#: The commonest Operations that never raise or hang, whatever their values.
BASIC = (
    *(Elementwise, Detach, logic.Where, RowWise),
    *(reductions.Sum, reductions.Extreme, searching.Truth, searching.ArgMax, searching.ArgMin),
    *(shapes.Reshape, shapes.Transpose, shapes.BroadcastTo, shapes.Cast, shapes.Copy),
    *(joining.Concatenate, joining.Stack, matmul.MatMul, matmul.MatVec, matmul.Linear),
)
# Whatever is not listed may raise.
_SAFE = (
    *(*BASIC, Fused, DerivedKey, kinks.Marker, piecewise.RoundDecimals, sorting.Rearrange),
    *(complex_parts.Real, complex_parts.Imag, fourier.Fourier, polynomials.ConvolveSequences),
    *(scans.Cumsum, scans.Cumprod, scans.Prod, scans.RunningExtreme),
    *(sparse_products.SparseProduct, sparse_products.EntryDots),
)
_SAFE_FUNCTIONS = {"argsort", "dropout_scale", "isclose", "searchsorted"}
INDEXING = (indexing.Index, indexing.Assign, indexing.Scatter, indexing.IsLast)


def may_raise(step: Step) -> bool:
    return any(map(_may_raise, step.all_steps()))


def _may_raise(step: Step) -> bool:
    kind = step.kind
    if issubclass(kind, Nested):
        return step.settings.get("max_steps") is not None
    if kind in INDEXING:
        return any(x.dtype.kind in "iu" for x in step.inputs[first_index(kind, step.settings) :])
    if kind is logic.WithoutGradient:
        return step.settings["function"].__name__ not in _SAFE_FUNCTIONS
    if kind is Power:  # An integer has no negative powers.
        return step.outputs[0].dtype.kind == "i"
    return not issubclass(kind, _SAFE)


def first_index(kind: type, settings: Settings) -> int:
    """For a kind of INDEXING: the position of the first input that is an index."""
    if kind is indexing.Scatter:
        return len(settings["templates"])
    return 1 if kind is indexing.Index else 2 if kind is indexing.Assign else 0


def index_ranges(step: Step) -> list[tuple[int, int, int]] | None:
    """If only a bad index can make the Step raise: each index's position and safe range."""
    if step.kind is indexing.Lookup:
        return [(1, 0, step.inputs[0].shape[0])]
    if issubclass(step.kind, segments.Segments):
        return [(1, 0, step.settings["count"])]
    if step.kind is logic.WithoutGradient and step.settings["function"] is factors_of:
        _, weights, smoothing, *_ = step.inputs
        # A constant smoothing that is wrong has raised when it was recorded.
        return [(0, 0, weights.shape[0])] if isinstance(smoothing, Literal) else None
    if step.kind not in (indexing.Index, indexing.Assign):
        return None
    first, shape = first_index(step.kind, step.settings), step.inputs[0].shape
    if any(var.dtype.kind not in "iu" for var in step.inputs[first:]):
        return None
    items = [item for item in step.settings["template"] if item is not None]
    gap = next((k for k, item in enumerate(items) if item is Ellipsis), len(items))
    axes = [k if k < gap else k - len(items) for k, x in enumerate(items) if x is indexing.ARRAY]
    return [(first + k, -shape[axis], shape[axis]) for k, axis in enumerate(axes)]


def selects(kind: type, settings: Settings) -> bool:
    """Whether it is one of NumPy's functions such as `nonzero`, `unique` and `repeat`."""
    if kind is not logic.WithoutGradient or any(x is not None for x in settings["cores"]):
        return False
    return hasattr(np, settings["function"].__name__)


def masks_of(step: Step) -> list[int]:
    """The positions of the inputs that are boolean indices."""
    first = first_index(step.kind, step.settings) if step.kind in INDEXING else len(step.inputs)
    return [k for k in range(first, len(step.inputs)) if step.inputs[k].dtype.kind == "b"]


def sizing(kind: type, settings: Settings, operands: Sequence[Value]) -> list[int]:
    """The positions of the operands on whose values a shape depends, here or in a gradient."""
    if kind is not indexing.Index and kind is not indexing.Assign:
        return list(range(len(operands))) if selects(kind, settings) else []
    is_number = kind is indexing.Assign and not np.ndim(operands[1])
    if is_number and getattr(operands[1], "_node", None) is None:
        return []  # As in `x[x < 0] = 0`.
    first = first_index(kind, settings)
    return [k for k in range(first, len(operands)) if operands[k].dtype.kind == "b"]


def has_varying_shapes(graph: Graph) -> bool:
    """Whether any shape may depend on values, as one from a user's Operation always may."""
    return any(
        step.runs_unused or selects(step.kind, step.settings) or masks_of(step)
        for step in graph.all_steps()
    )
