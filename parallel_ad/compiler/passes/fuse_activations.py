"""Makes one pass over memory of a normalisation and its activation, and stores nothing between.

z = Affine(x, *numbers)             y = Activated(x, *numbers)
y = Silu(z)                 =>      h = ActivatedGrad(g, x, *numbers)
h = SiluGrad(g, z)
"""

from collections.abc import Iterator
from typing import NamedTuple

from parallel_ad.ir.graph import Graph, Literal, Step, Var
from parallel_ad.ir.replay import Detach
from parallel_ad.kernels.channels import Activation
from parallel_ad.ops import activations
from parallel_ad.ops.channels import Activated, ActivatedGrad, Affine, Correlations
from parallel_ad.ops.shapes import Reshape

_FORWARD: dict[type, Activation] = {
    activations.Rectifier: Activation.RECTIFIER,
    activations.Silu: Activation.SILU,
    activations.Gelu: Activation.GELU,
}
_BACKWARD: dict[type, Activation] = {
    activations.Gate: Activation.RECTIFIER,
    activations.SiluGrad: Activation.SILU,
    activations.GeluGrad: Activation.GELU,
}


class Normalized(NamedTuple):
    """A value is the result of this Affine. If it has been `rectified`, it only has its signs."""

    affine: Step
    rectified: bool = False


def fuse_activations(graph: Graph, sources: dict[Var, Normalized]) -> Graph:
    """`sources` is added to. The result may read the inputs of the Affines that it held before."""
    if not sources and not any(step.kind is Affine for step in graph.steps):
        return graph
    correlated = {step.inputs[1] for step in graph.steps if step.kind is Correlations}
    steps: list[Step] = []
    for step in graph.steps:
        if step.kind is Affine:
            sources[step.outputs[0]] = Normalized(step)
        elif step.kind in (Reshape, Detach) and step.inputs[0] in sources:
            sources[step.outputs[0]] = sources[step.inputs[0]]
        elif fused := list(_fused(step, sources, correlated)):
            steps += fused
            continue
        steps.append(step)
    return Graph(graph.inputs, steps, graph.outputs)


def _fused(step: Step, sources: dict[Var, Normalized], correlated: set[Var]) -> Iterator[Step]:
    backward = step.kind in _BACKWARD
    kind = (_BACKWARD if backward else _FORWARD).get(step.kind)
    if kind is None or (source := sources.get(step.inputs[backward])) is None:
        return
    (y,), (z,), inputs = step.outputs, source.affine.outputs, source.affine.inputs
    slope = _slope_of(step) if kind is Activation.RECTIFIER else 0.0
    if slope is None or any(
        (x.shape, x.dtype) != (y.shape, z.dtype) for x in step.inputs[: 1 + backward]
    ):
        return
    # A rectifier's result is kept anyway, so the Affine's input serves only if it is read too.
    if source.rectified and not (step.kind is activations.Gate and inputs[0] in correlated):
        return
    if step.kind is activations.Rectifier and slope >= 0:
        sources[y] = Normalized(source.affine, rectified=True)
    if backward:
        inputs = z.twin(), *inputs
        yield Step(Reshape, {"shape": z.shape}, step.inputs[:1], inputs[:1])
    fused = ActivatedGrad if backward else Activated
    yield Step(fused, {"activation": (kind, slope)}, inputs, (result := z.twin(),))
    yield Step(Reshape, {"shape": y.shape}, (result,), (y,))


def _slope_of(step: Step) -> float | None:
    """If it is a number that a kernel's settings can hold."""
    slope = step.inputs[-1]
    known = isinstance(slope, Literal) and type(slope.value) is float and abs(slope.value) <= 1
    return slope.value if known else None  # type: ignore[attr-defined]
