"""For each kind of operation: how it is done shard by shard, given where one input has samples.

A rule gives None if the operation mixes samples, and the operation then runs on whole values. So
does a kind with no rule, so a missing rule costs only speed.
"""

import enum
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from parallel_ad.arrays import Shape
from parallel_ad.core.operation import Operation
from parallel_ad.core.tensor import Value
from parallel_ad.ir.graph import Settings
from parallel_ad.kernels.sequences import dropout_scale
from parallel_ad.nn.losses import LogLoss
from parallel_ad.nn.sweeps import Sweep
from parallel_ad.ops import (
    arithmetic,
    attention,
    channels,
    complex_parts,
    convolution,
    fourier,
    indexing,
    joining,
    kinks,
    labels,
    logic,
    matmul,
    normalization,
    piecewise,
    pooling,
    reductions,
    scans,
    shapes,
    sorting,
    special_ufuncs,
    trigonometric,
)
from parallel_ad.ops.batching import Broadcasting
from parallel_ad.ops.elementwise import Elementwise
from parallel_ad.ops.matrices import MatrixOperation
from parallel_ad.stand_ins.pieces import Cut, first_part


class Combined(enum.Enum):
    """How to combine the shards' results, where they are not pieces of the whole result."""

    SUM = enum.auto()
    #: A sum too, but of elements that each come from one sample.
    PICKS = enum.auto()
    MOMENTS = enum.auto()
    #: Each is the whole norm already, but has the graph of its own samples only.
    LENGTH = enum.auto()


class Placement(NamedTuple):
    #: For each input: its cut, or None if every shard takes all of it.
    inputs: Sequence[Cut | None]
    #: For all outputs, or for each. None stands for one that is the same in every shard.
    outputs: Cut | Combined | list[Cut | None]
    #: The settings that are different for a shard's samples.
    changes: Callable[[range], Settings] | None = None
    #: What a shard calls in the operation's place, with its samples and then its inputs.
    instead: Callable[..., Value] | None = None


class Lead(NamedTuple):
    """The input whose cut the others are to follow."""

    position: int
    cut: Cut
    samples: int


Rule = Callable[[Any, Sequence[Value], Lead], Placement | None]
_RULES: dict[type, Rule] = {}


def rule(*kinds: type[Operation]) -> Callable[[Rule], Rule]:
    """Register a rule for these kinds, and for their subclasses that have none."""

    def register(function: Rule) -> Rule:
        _RULES.update(dict.fromkeys(kinds, function))
        return function

    return register


def rule_for(kind: type[Operation]) -> Rule | None:
    for base in kind.__mro__:
        if base in _RULES:
            return _RULES[base]
    return None


def random_placement(settings: Settings, count: int, samples: int) -> Placement | None:
    """For a WithoutGradient of `count` inputs that makes dropout's mask from any offset."""
    options = settings["options"]
    if settings["function"] is not dropout_scale or "start" not in options:
        return None
    if (shape := options["shape"])[:1] != (samples,):
        return None

    def changes(run: range) -> Settings:
        start = options["start"] + run.start * math.prod(shape[1:])
        return {"options": options | {"shape": Cut(0).shape(shape, len(run)), "start": start}}

    return Placement([None] * count, Cut(0), changes)


def shape_of(value: Value) -> Shape:
    return value.shape if hasattr(value, "shape") else np.shape(value)


def _matched(
    inputs: Sequence[Value],
    lead: Lead,
    axes: Sequence[int | None],
    outputs: int | Combined | list[int],
    broadcasts: bool = True,
) -> Placement | None:
    """For an operation that pairs these axes of its inputs, place by place."""
    cut = lead.cut
    if axes[lead.position] != cut.axis:
        return None
    length, cuts = cut.outer * lead.samples * cut.inner, list[Cut | None]()
    for x, axis in zip(inputs, axes, strict=True):
        if axis is None or axis < 0:
            cuts.append(None)
        elif (found := shape_of(x)[axis : axis + 1]) == (length,):
            cuts.append(cut.along(axis))
        elif broadcasts and found == (1,):
            cuts.append(None)
        else:
            return None  # The whole operation will say what is wrong.
    if isinstance(outputs, list):
        return Placement(cuts, [cut.along(axis) for axis in outputs])
    return Placement(cuts, cut.along(outputs) if isinstance(outputs, int) else outputs)


def _looping(inputs: Sequence[Value], lead: Lead, cores: Sequence[int | None]) -> Placement | None:
    """The inputs broadcast, apart from their last `cores` axes. One with None is taken whole."""
    pairs = zip(inputs, cores, strict=True)
    loops = [0 if core is None else max(len(shape_of(x)) - core, 0) for x, core in pairs]
    if (back := loops[lead.position] - lead.cut.axis) <= 0:
        return None
    return _matched(inputs, lead, [count - back for count in loops], max(loops) - back)


@rule(Elementwise, logic.Where, shapes.Cast, shapes.Copy, complex_parts.Real, complex_parts.Imag)
@rule(piecewise.RoundDecimals, trigonometric.Sinc, arithmetic.Frexp, special_ufuncs.Polygamma)
@rule(LogLoss)
def _elementwise(_: Operation, inputs: Sequence[Value], lead: Lead) -> Placement | None:
    return _looping(inputs, lead, [0] * len(inputs))


@rule(normalization.RowWise, normalization.LayerNorm, sorting.Rearrange)
@rule(scans.Cumprod, scans.Prod, scans.RunningExtreme)
def _by_rows(_: Operation, inputs: Sequence[Value], lead: Lead) -> Placement | None:
    return _looping(inputs, lead, [1] * len(inputs))


@rule(MatrixOperation)
def _by_matrices(op: MatrixOperation, inputs: Sequence[Value], lead: Lead) -> Placement | None:
    return _looping(inputs, lead, op.cores or [2] * len(inputs))


@rule(Broadcasting, logic.WithoutGradient)
def _by_cores(op: logic.WithoutGradient, inputs: Sequence[Value], lead: Lead) -> Placement | None:
    return _looping(inputs, lead, op.cores) if op.cores else None


@rule(reductions.Reduction)
def _reduction(op: reductions.Reduction, inputs: Sequence[Value], lead: Lead) -> Placement | None:
    if (axis := lead.cut.axis) in op.axes:
        return Placement([lead.cut], Combined.SUM) if type(op) is reductions.Sum else None
    gone = 0 if op.keepdims else sum(other < axis for other in op.axes)
    return Placement([lead.cut], lead.cut.along(axis - gone))


@rule(kinks.Length)
def _length(op: kinks.Length, inputs: Sequence[Value], lead: Lead) -> Placement | None:
    found = _elementwise(op, inputs, lead)
    if found is None or found.inputs[2]:
        return found
    if found.inputs[1] or getattr(first_part(inputs[1]), "_node", None):
        # Every shard would give the count the whole gradient.
        return None
    return Placement(found.inputs, Combined.LENGTH)


@rule(scans.Cumsum, fourier.Fourier, joining.Concatenate)
def _along_an_axis(op: scans.Cumsum, inputs: Sequence[Value], lead: Lead) -> Placement | None:
    if op.axis in (axis := lead.cut.axis, axis - inputs[lead.position].ndim):
        return None
    return _matched(inputs, lead, [axis] * len(inputs), axis, broadcasts=False)


@rule(joining.Stack)
def _stack(op: joining.Stack, inputs: Sequence[Value], lead: Lead) -> Placement | None:
    axis, new = lead.cut.axis, op.axis % (inputs[lead.position].ndim + 1)
    return _matched(inputs, lead, [axis] * len(inputs), axis + (new <= axis), broadcasts=False)


@rule(shapes.Transpose)
def _transpose(op: shapes.Transpose, inputs: Sequence[Value], lead: Lead) -> Placement | None:
    axes = [axis % inputs[0].ndim for axis in op.axes]
    if lead.cut.axis not in axes:
        return None
    return Placement([lead.cut], lead.cut.along(axes.index(lead.cut.axis)))


@rule(shapes.Reshape)
def _reshape(op: shapes.Reshape, inputs: Sequence[Value], lead: Lead) -> Placement | None:
    old, cut = inputs[0].shape, lead.cut
    try:
        new = np.empty(old, []).reshape(op.shape).shape  # Its elements take no memory.
    except (TypeError, ValueError):
        return None
    slower, before = math.prod(old[: cut.axis]) * cut.outer, 1
    for axis, length in enumerate(new if all(new) else ()):
        if slower % before == 0 == before * length % (slower * lead.samples):
            outer = slower // before
            found = Cut(axis, outer, length // (outer * lead.samples))
            break
        before *= length
    else:
        return None
    return Placement([cut], found, lambda run: {"shape": found.shape(new, len(run))})


@rule(shapes.BroadcastTo)
def _broadcast(op: shapes.BroadcastTo, inputs: Sequence[Value], lead: Lead) -> Placement | None:
    old, new = inputs[0].shape, np.broadcast_shapes(op.shape)
    cut = lead.cut.along(lead.cut.axis + len(new) - len(old))
    if len(new) < len(old) or cut.shape(new, lead.samples) != new:
        return None
    return Placement([lead.cut], cut, lambda run: {"shape": cut.shape(new, len(run))})


class _Picked(NamedTuple):
    """The axes of what an index picks."""

    ndim: int
    #: Where each axis goes that is taken whole.
    kept: dict[int, int]
    #: The place after the axes that the index arrays make.
    after_arrays: int
    #: The axis that each of them picks along.
    indexed: list[int]


def _picked(template: indexing.Template, ndim: int, arrays: Sequence[Value]) -> _Picked:
    # NumPy puts the arrays' axes in their place if they stand together, and otherwise first.
    named = [k for k, item in enumerate(template) if item is indexing.ARRAY or type(item) is int]
    together = bool(arrays) and named[-1] - named[0] < len(named)
    after_arrays = picks = max((array.ndim for array in arrays), default=0)
    rest = ndim - sum(item is not None and item is not Ellipsis for item in template)
    axis, place, kept = 0, 0 if together else picks, dict[int, int]()
    indexed = []
    for k, item in enumerate(template if Ellipsis in template else [*template, Ellipsis]):
        if together and k == named[0]:
            after_arrays = place = place + picks
        if item is Ellipsis or item == slice(None):
            count = rest if item is Ellipsis else 1
            kept |= {axis + step: place + step for step in range(count)}
            axis, place = axis + count, place + count
        else:
            indexed += [axis] * (item is indexing.ARRAY)
            axis += item is not None
            place += item is None or type(item) is slice
    return _Picked(place, kept, after_arrays, indexed)


@rule(indexing.Index)
def _index(op: indexing.Index, inputs: Sequence[Value], lead: Lead) -> Placement | None:
    x, *arrays = inputs
    if any(array.dtype.kind == "b" for array in arrays):
        return None
    picked = _picked(op.template, x.ndim, arrays)
    if lead.position:
        back = inputs[lead.position].ndim - lead.cut.axis
        axes = [None, *(array.ndim - back for array in arrays)]
        return _matched(inputs, lead, axes, picked.after_arrays - back)
    if (axis := picked.kept.get(lead.cut.axis)) is None:
        return _gathering(op.template, inputs, lead, picked)
    return Placement([lead.cut, *[None] * len(arrays)], lead.cut.along(axis))


def _gathering(
    template: indexing.Template, inputs: Sequence[Value], lead: Lead, picked: _Picked
) -> Placement | None:
    """For `z[rows, labels]`: each shard gives the elements that it has, and zeros for the rest."""
    (x, *arrays), cut = inputs, lead.cut
    if cut.axis not in picked.indexed:
        return None
    try:
        count = math.prod(np.broadcast_shapes(*[array.shape for array in arrays]))
    except ValueError:
        return None
    if 2 * count > math.prod(x.shape[axis] for axis in picked.indexed):
        return None  # Joining the shards is no more work.
    position, length = picked.indexed.index(cut.axis), x.shape[cut.axis]

    def own_elements(run: range, part: Value, *indices: Value) -> Value:
        # For each place along the whole axis, the one in this part, or -1.
        places = np.full((cut.outer, lead.samples, cut.inner), -1)
        own = places[:, run.start : run.stop]
        own[...] = np.arange(own.size).reshape(own.shape)
        local = indexing.Index.apply(
            places.reshape(length), indices[position], template=(indexing.ARRAY,)
        )
        indices = (*indices[:position], local, *indices[position + 1 :])
        found = indexing.Index.apply(part, *indices, template=template)
        is_own = (local >= 0)[(..., *[None] * (picked.ndim - picked.after_arrays))]
        return np.where(is_own, found, np.zeros((), found.dtype))

    return Placement([cut, *[None] * len(arrays)], Combined.PICKS, instead=own_elements)


@rule(indexing.Assign)
def _assign(op: indexing.Assign, inputs: Sequence[Value], lead: Lead) -> Placement | None:
    x, value, *arrays = inputs
    if any(array.dtype.kind == "b" for array in arrays):
        return None
    picked = _picked(op.template, x.ndim, arrays)
    for axis, place in picked.kept.items():
        axes = [axis, place + np.ndim(value) - picked.ndim, *[None] * len(arrays)]
        if (placement := _matched(inputs, lead, axes, axis)) and placement.inputs[0]:
            return placement
    return None


@rule(indexing.Scatter)
def _zero_padding(op: indexing.Scatter, inputs: Sequence[Value], lead: Lead) -> Placement | None:
    (template, *others), cut, shape = op.templates, lead.cut, inputs[0].shape
    if others or list(map(type, template)) != [slice] * len(shape) or len(shape) != len(op.shape):
        return None
    length = shape[cut.axis]
    if op.shape[cut.axis] != length or template[cut.axis].indices(length) != (0, length, 1):
        return None
    own = (*template[: cut.axis], slice(None), *template[cut.axis + 1 :])
    return Placement(
        [cut], cut, lambda run: {"templates": [own], "shape": cut.shape(op.shape, len(run))}
    )


@rule(indexing.Lookup)
def _lookup(_: Operation, inputs: Sequence[Value], lead: Lead) -> Placement | None:
    return _matched(inputs, lead, [None, lead.cut.axis], lead.cut.axis)


@rule(matmul.MatMul)
def _product(_: Operation, inputs: Sequence[Value], lead: Lead) -> Placement | None:
    a, b = (x.ndim for x in inputs)
    back = inputs[lead.position].ndim - lead.cut.axis
    if back > 2:
        return _looping(inputs, lead, (2, 2))
    if back == 1 + lead.position:
        return _matched(inputs, lead, [a - 1, b - 2], Combined.SUM, broadcasts=False)
    axes = [None, b - 1] if lead.position else [a - 2, None]
    return _matched(inputs, lead, axes, max(a, b) - back)


@rule(matmul.MatVec)
def _product_with_vector(_: Operation, inputs: Sequence[Value], lead: Lead) -> Placement | None:
    summed = _matched(inputs, lead, [1, 0], Combined.SUM, broadcasts=False)
    return summed or _matched(inputs, lead, [0, None], 0)


@rule(matmul.Linear, convolution.Convolve, pooling.MaxPool)
def _samples_then_weights(_: Operation, inputs: Sequence[Value], lead: Lead) -> Placement | None:
    return _matched(inputs, lead, [0, *[None] * (len(inputs) - 1)], 0)


@rule(labels.LabelLogProbability, attention.Attention, pooling.MaxPoolGrad)
def _samples_first(_: Operation, inputs: Sequence[Value], lead: Lead) -> Placement | None:
    return _matched(inputs, lead, [0] * len(inputs), 0)


@rule(channels.Moments)
def _moments(_: Operation, inputs: Sequence[Value], lead: Lead) -> Placement | None:
    return Placement([lead.cut], Combined.MOMENTS if lead.cut.axis == 2 else lead.cut)


@rule(channels.Affine)
def _affine(_: Operation, inputs: Sequence[Value], lead: Lead) -> Placement | None:
    axis = lead.cut.axis
    numbers = [None if axis == 2 else axis + x.ndim - 2 for x in inputs[1:]]
    return _matched(inputs, lead, [axis, *numbers], axis)


@rule(Sweep)
def _sweep(op: Sweep, inputs: Sequence[Value], lead: Lead) -> Placement | None:
    axes = [1 if op.padded else None, 1, *[0] * op.carries]
    axes += [None] * (len(inputs) - len(axes))
    return _matched(inputs, lead, axes, [1, *[0] * op.carries], broadcasts=False)
