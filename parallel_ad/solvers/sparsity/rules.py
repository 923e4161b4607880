"""For each family of operations: which elements of a result depend on which of the inputs.

A rule gives the nodes of the result, in a shape that broadcasts to it, or None for a result whose
derivative is zero. It may say too much, but never too little.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from parallel_ad.arrays import Array, Shape
from parallel_ad.ir.graph import Step
from parallel_ad.ir.replay import Detach
from parallel_ad.kernels.windows import Window, grid_of
from parallel_ad.ops import (
    arithmetic,
    checks,
    complex_parts,
    convolution,
    fourier,
    indexing,
    joining,
    kinks,
    logic,
    matmul,
    polynomials,
    pooling,
    reductions,
    scans,
    segments,
    shapes,
    sorting,
    sparse_products,
)
from parallel_ad.ops.batching import Broadcasting
from parallel_ad.ops.elementwise import Chain, Elementwise
from parallel_ad.ops.matrices import MatrixOperation
from parallel_ad.ops.normalization import RowWise
from parallel_ad.ops.piecewise import PiecewiseConstant
from parallel_ad.solvers.sparsity.knowledge import Knowledge, Lazy, Steadiness, Unavailable
from parallel_ad.solvers.sparsity.links import NOTHING, Links

Nodes: TypeAlias = Array | None
# A product with a constant is followed element by element if that takes no more links than this.
_FEW_LINKS = 1 << 24


class Site(NamedTuple):
    """A Step, with the nodes and the values of its inputs."""

    step: Step
    nodes: Sequence[Nodes]
    values: Sequence[Lazy]
    links: Links
    knowledge: Knowledge

    @property
    def shape(self) -> Shape:
        return self.step.outputs[0].shape

    def all_nodes(self, position: int) -> Array:
        nodes = self.nodes[position]
        return (
            np.broadcast_to(NOTHING, self.step.inputs[position].shape) if nodes is None else nodes
        )

    def nonzeros(self, position: int, fewest: int, most: int) -> Array | None:
        return self.knowledge.nonzeros(self.values[position], fewest, most)

    def factor(self, position: int, uses: int) -> Array | None:
        """The nonzeros of a constant in a product that `uses` each element so many times."""
        size = self.step.inputs[position].size
        return self.nonzeros(position, 0, min(size - 1, max(_FEW_LINKS // uses, size // 16)))


Rule: TypeAlias = Callable[[Site], Nodes]
_RULES: dict[type, Rule] = {}


def _rule(*kinds: type) -> Callable[[Rule], Rule]:
    """For these kinds and their subclasses."""

    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return register


def rule_for(kind: type) -> Rule | None:
    if kind is convolution.ConvolveTransposed:
        return None
    if rule := next(filter(None, map(_RULES.get, kind.__mro__)), None):
        return rule
    return _matrix_by_matrix if issubclass(kind, Broadcasting) and kind.cores else None


@_rule(Detach, logic.WithoutGradient, PiecewiseConstant)
def no_derivative(site: Site) -> Nodes:
    return None


@_rule(Elementwise, shapes.Cast, shapes.Copy, shapes.BroadcastTo, checks.Checked)
@_rule(checks.UnlessFailed, complex_parts.Real, complex_parts.Imag)
def _element_by_element(site: Site) -> Nodes:
    return site.links.union(*site.nodes)


@_rule(arithmetic.Multiply, Chain)
def _product(site: Site) -> Nodes:
    """A constant that is mostly zeros is a mask. Other zeros are likely to be chance."""
    nodes = site.links.union(*site.nodes)
    for position, var in enumerate(site.step.inputs):
        if var.size > 1 and (mask := site.nonzeros(position, 1, var.size * 3 // 4)) is not None:
            return np.where(mask, nodes, NOTHING)  # type: ignore[arg-type]
    return nodes


@_rule(logic.Where)
def _where(site: Site) -> Nodes:
    size = site.step.inputs[0].size
    if size < 2 or (mask := site.nonzeros(0, 0, size)) is None:
        return site.links.union(*site.nodes[1:])
    return np.where(mask, site.all_nodes(1), site.all_nodes(2))


@_rule(kinks.Marker)
def _marker(site: Site) -> Nodes:
    """Its inputs may be larger than its result, as that of a norm is."""
    nodes = site.links.new(site.shape)
    for sources in site.nodes:
        site.links.link(nodes, sources)
    return nodes


@_rule(shapes.Reshape, shapes.Transpose, joining.Concatenate, joining.Stack)
def _moved(site: Site) -> Nodes:
    moved: Array = site.step.operation().forward(*map(site.all_nodes, range(len(site.nodes))))
    return moved


def _indices(site: Site, positions: Sequence[int]) -> list[Array | None]:
    """The values of index arrays, with None for one that varies. A mask decides a shape."""
    return [
        site.knowledge.read(site.values[k])
        if site.values[k].steadiness >= Steadiness.INDEX or site.step.inputs[k].dtype.kind == "b"
        else None
        for k in positions
    ]


def _without_varying(
    site: Site, template: indexing.Template, positions: Sequence[int], ndim: int
) -> tuple[list[int], list[Array]]:
    """The axes on which the index varies, and its arrays, with zeros for those that vary."""
    arrays = _indices(site, positions)
    if all(x is not None for x in arrays):
        return [], arrays  # type: ignore[return-value]
    items = [x for x in indexing.join_index(template, iter(positions)) if x is not None]
    marks = [x is indexing.ARRAY for x in template if x is not None]
    if not all(
        flag or x is ... or type(x) in (int, slice) for x, flag in zip(items, marks, strict=True)
    ):
        raise Unavailable
    variables = [
        site.step.inputs[x] if flag else None for x, flag in zip(items, marks, strict=True)
    ]
    widths = [x.ndim if x and x.dtype.kind == "b" else 1 for x in variables]
    if ... in items:
        widths[items.index(...)] = ndim - sum(widths) + 1
    starts = itertools.compress(itertools.accumulate([0, *widths]), marks)
    axes = [axis for axis, x in zip(starts, arrays, strict=True) if x is None]
    zeros = (np.zeros(site.step.inputs[k].shape, np.intp) for k in positions)
    return axes, [zero if x is None else x for x, zero in zip(arrays, zeros, strict=True)]


def _picked(nodes: Array, template: indexing.Template, arrays: Sequence[Array]) -> Array:
    return np.asarray(indexing.Index(template).forward(nodes, *arrays))


@_rule(indexing.Index, indexing.Lookup)
def _lookup(site: Site) -> Nodes:
    x, template = site.all_nodes(0), site.step.settings.get("template", (indexing.ARRAY,))
    axes, arrays = _without_varying(site, template, range(1, len(site.nodes)), x.ndim)
    return _picked(site.links.reduced(x, axes) if axes else x, template, arrays)  # type: ignore[arg-type]


def _added_at(
    site: Site, template: indexing.Template, positions: Sequence[int], values: Array
) -> Nodes:
    """Nodes for zeros to which `values` are added at an index."""
    axes, arrays = _without_varying(site, template, positions, len(site.shape))
    nodes = site.links.new(tuple([1 if k in axes else n for k, n in enumerate(site.shape)]))
    site.links.link(_picked(nodes, template, arrays), values)
    return nodes


@_rule(indexing.Assign)
def _assignment(site: Site) -> Nodes:
    step, positions = site.step, range(2, len(site.nodes))
    template, (x, value) = step.settings["template"], site.nodes[:2]
    varying = [step.inputs[k] for k in positions if site.values[k].steadiness < Steadiness.INDEX]
    if not step.inputs[1].ndim and any(var.dtype.kind == "b" for var in varying):
        return site.links.union(x, value)  # As in `x[x < 0] = 0`, whose mask is not to be read.
    if any(var.dtype.kind != "b" for var in varying):
        return site.links.union(
            x, None if value is None else _added_at(site, template, positions, value)
        )
    inputs = site.all_nodes(0), site.all_nodes(1), *_indices(site, positions)
    assigned: Array = step.operation().forward(*inputs)
    return assigned


@_rule(indexing.Scatter)
def _scatter(site: Site) -> Nodes:
    templates = site.step.settings["templates"]
    total, start = site.links.new(site.shape), len(templates)
    for template, values in zip(templates, site.nodes, strict=False):
        positions = range(start, start := start + template.count(indexing.ARRAY))
        if values is None:
            continue
        axes, arrays = _without_varying(site, template, positions, total.ndim)
        if axes:
            site.links.link(total, _added_at(site, template, positions, values))
        else:  # There may be thousands of these, each of which must cost only what it touches.
            site.links.link(_picked(total, template, arrays), values)
    return total


@_rule(segments.Segments)
def _segments(site: Site) -> Nodes:
    return _added_at(site, (indexing.ARRAY,), [1], site.all_nodes(0))


@_rule(reductions.Reduction)
def _reduction(site: Site) -> Nodes:
    nodes = site.links.reduced(site.nodes[0], site.step.settings["axes"])
    return None if nodes is None else nodes.reshape(site.shape)


@_rule(RowWise, sorting.Rearrange, sorting.MatchByValue, scans.Prod, fourier.Fourier)
def _row_by_row(site: Site) -> Nodes:
    axis = site.step.settings.get("axis", -1)
    rows = [x if x is None or not x.ndim else site.links.reduced(x, [axis]) for x in site.nodes]
    nodes = site.links.union(*rows)
    return (
        nodes.reshape(site.shape) if nodes is not None and nodes.ndim > len(site.shape) else nodes
    )


@_rule(scans.Cumsum, scans.Cumprod, scans.RunningExtreme)
def _running(site: Site) -> Nodes:
    site.links.link(nodes := site.links.new(site.shape), site.nodes[0])
    chain = np.moveaxis(nodes, site.step.settings.get("axis", -1), 0)
    site.links.link(chain[1:], chain[:-1])
    return nodes


@_rule(MatrixOperation)
def _matrix_by_matrix(site: Site) -> Nodes:
    """Nodes for the axes of the stack, which are the first ones of each result."""
    step = site.step
    cores = getattr(step.kind, "cores", ()) or [2] * len(step.inputs)
    pairs = list(zip(step.inputs, cores, strict=True))
    stack = np.broadcast_shapes(*[var.shape[: max(var.ndim - core, 0)] for var, core in pairs])
    if any(y.shape[: len(stack)] != stack for y in step.outputs):
        raise Unavailable
    nodes = site.links.new(stack)
    for sources, core in zip(site.nodes, cores, strict=True):
        site.links.link(nodes[(..., *[None] * core)], sources)
    return nodes


def leads_with_its_axes(rule: Rule) -> bool:
    """Whether its nodes stand for the first axes of each result, and not for the last."""
    return rule is _matrix_by_matrix


@_rule(matmul.MatMul, matmul.MatVec, matmul.Linear)
def _matrix_product(site: Site) -> Nodes:
    links, is_vector = site.links, site.step.inputs[1].ndim == 1

    def matrix(x: Any, position: int) -> Any:
        """Seen so that the summed axis is the last."""
        return x if x is None or not position else x[None] if is_vector else x.swapaxes(-1, -2)

    out = links.new(site.shape)
    result = out[:, None] if is_vector else out
    for own, other in (0, 1), (1, 0):
        if (nodes := matrix(site.nodes[own], own)) is None:
            continue
        # Now `rows[..., i, j]` is the sum over k of `nodes[..., i, k] * factor[..., j, k]`.
        rows = result.swapaxes(-1, -2) if own else result
        uses = rows.size * nodes.shape[-1] // max(site.step.inputs[other].size, 1)
        if (mask := matrix(site.factor(other, max(uses, 1)), other)) is None:
            links.link(rows, links.reduced(nodes, [-1]))
            continue
        stack = rows.shape[:-2]
        *where, j, k = np.nonzero(np.broadcast_to(mask, stack + mask.shape[-2:]))
        nodes = np.broadcast_to(nodes, stack + nodes.shape[-2:])
        links.link(rows.swapaxes(-1, -2)[*where, j], nodes.swapaxes(-1, -2)[*where, k])
    for bias in site.nodes[2:]:
        links.link(out, bias)
    return out


@_rule(sparse_products.SparseProduct)
def _sparse_product(site: Site) -> Nodes:
    pattern = site.step.operation().applied  # type: ignore[attr-defined]
    (values, dense), out = site.nodes, site.links.new(site.shape)
    entries = out[..., pattern.rows, :]
    site.links.link(entries, None if values is None else values[..., None])
    site.links.link(entries, None if dense is None else dense[..., pattern.columns, :])
    return out


@_rule(polynomials.ConvolveSequences)
def _sliding_product(site: Site) -> Nodes:
    lengths, out = [x.shape[-1] for x in site.step.inputs], site.links.new(site.shape)
    skipped = 0 if site.step.settings["mode"] == "full" else min(lengths) - 1
    for own, other in (0, 1), (1, 0):
        if (nodes := site.nodes[own]) is None:
            continue
        mask, count = site.factor(other, 1), out.shape[-1]
        taps = np.arange(lengths[other])
        taps = taps if mask is None else taps[mask.reshape(-1, len(taps)).any(axis=0)]
        # Of three ways to list the pairs, the one without the longest axis wastes least.
        if count <= lengths[own]:
            at, tap = np.meshgrid(np.arange(count), taps, sparse=True)
            at, source = np.broadcast_arrays(at, at + skipped - tap)
        else:
            source, tap = np.meshgrid(np.arange(lengths[own]), taps, sparse=True)
            at, source = np.broadcast_arrays(source + tap - skipped, source)
        inside = (at >= 0) & (at < count) & (source >= 0) & (source < lengths[own])
        site.links.link(out[..., at[inside]], nodes[..., source[inside]])
    return out


def _under_taps(nodes: Array, windows: Sequence[Window]) -> Iterator[Array]:
    """For each tap of a window over the last axes, in C order: the nodes that it meets."""
    first = nodes.ndim - len(windows)
    grid = grid_of(nodes.shape[first:], windows)
    padded: Any = np.pad(nodes, [(0, 0)] * first + [(w.before, w.after) for w in windows])
    starts = [range(0, w.span, w.dilation) for w in windows]
    for tap in itertools.product(*starts):
        each = zip(tap, windows, grid, strict=True)
        yield padded[..., *[slice(at, at + n * w.stride, w.stride) for at, w, n in each]]


@_rule(pooling.MaxPool)
def _pooled(site: Site) -> Nodes:
    return site.links.union(*_under_taps(site.all_nodes(0), site.step.settings["windows"]))


@_rule(convolution.Convolve)
def _convolved(site: Site) -> Nodes:
    links, geometry, (x, filters, *bias) = site.links, site.step.settings["geometry"], site.nodes
    out = links.new(site.shape)
    spatial = (None,) * (out.ndim - 2)
    if filters is not None:
        each = links.reduced(filters, range(1, filters.ndim))
        links.link(out, each.reshape(-1)[:, *spatial])  # type: ignore[union-attr]
    for nodes in bias:
        links.link(out, None if nodes is None else nodes[:, *spatial])
    if x is None:
        return out
    outputs, width = site.step.inputs[1].shape[:2]
    group = np.arange(outputs) // (outputs // geometry.groups)
    if (mask := site.factor(1, max(out.size // outputs, 1))) is None:
        x = x.reshape(len(x), geometry.groups, width, *x.shape[2:])
        merged: Any = links.reduced(x, [2])
        seen: Any = links.union(*_under_taps(merged[:, :, 0], geometry.windows))
        links.link(out, seen[:, group])
        return out
    for tap, met in enumerate(_under_taps(x, geometry.windows)):
        output, channel = np.nonzero(mask.reshape(outputs, width, -1)[..., tap])
        links.link(out[:, output], met[:, group[output] * width + channel])
    return out
