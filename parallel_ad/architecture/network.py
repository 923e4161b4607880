"""A loaded architecture: its weights, and the checking of its inputs."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from parallel_ad import drawing
from parallel_ad.architecture.architecture_file import Template, parse_template
from parallel_ad.architecture.diagram import Diagram
from parallel_ad.architecture.documents import Document
from parallel_ad.architecture.execution import Execution
from parallel_ad.architecture.faults import ArchitectureError, Findings
from parallel_ad.architecture.network_plan import NetworkPlan
from parallel_ad.architecture.registry import BUILT_IN, OperationType
from parallel_ad.architecture.signatures import Signature
from parallel_ad.architecture.unrolling import Unroller
from parallel_ad.architecture.wiring_file import Weight, Wiring, parse_wiring
from parallel_ad.arrays import Array, DType, Shape
from parallel_ad.core.tensor import Parameter, Tensor, Value
from parallel_ad.nn import Module
from parallel_ad.nn.state import State
from parallel_ad.suggestions import suggestion

_PLANS_KEPT = 8
_PARSED = ("_template", "_wiring", "_inputs", "_first_plan", "_plans")


def _new_parameters(weight: Weight) -> Parameter | list[Parameter]:
    layers = [Parameter(weight.initial(shape)) for shape in weight.stored_shapes]
    return layers if len(layers) > 1 else layers[0]


class Network(Module):
    """What `load` returns. Call it with its inputs by name, to get a Tensor for each result slot.

    An input is (steps, rows, columns), or (rows, columns) if it is static. To run a batch, put
    its axis before the rows; the results then have it there too.
    """

    def __init__(
        self, template: Template, wiring: Wiring, plan: NetworkPlan, max_operations: int
    ) -> None:
        self._template, self._wiring, self._max_operations = template, wiring, max_operations
        self._inputs = wiring.inputs
        self._first_plan = plan
        self._plans: dict[int, NetworkPlan] = {}
        # By name, so that the order of a file's keys does not change what a seed gives.
        self._weights = {
            name: _new_parameters(weight) for name, weight in sorted(wiring.weights.items())
        }
        # Zeros that are added to a value, so that their `.grad` is its gradient. Never trained.
        self._taps = {
            slot: Tensor(np.zeros(shape), requires_grad=True)
            for slot, shape in plan.gradients.items()
            if not isinstance(shape, str)
        }

    @property
    def sizes(self) -> dict[str, int]:
        return dict(self._wiring.sizes)

    def forward(self, /, **inputs: Value) -> dict[str, Tensor]:
        dtype = next((weight.dtype for weight in self.parameters()), np.dtype(float))
        given, steps, batch = self._checked(inputs, dtype)
        plan = self._plan(steps)
        if batch and plan.has_batch:
            raise self._error("the wiring has a batch axis already, so inputs cannot add one.")
        settings = replace(self._wiring.settings, training=self.training)
        named: dict[str, Value | list[Parameter]] = {**given, **self._weights}
        return Execution(
            self._template.name, plan, named, self._taps, settings, dtype, batch
        ).results()

    def gradients(self) -> dict[str, Array]:
        """Copies of the gradients so far, by `gradientResultTo` name. Zeros where none has come."""
        tensors: dict[str, Tensor] = {}
        for slot, source in self._first_plan.gradients.items():
            held = self._weights[source] if isinstance(source, str) else self._taps[slot]
            if isinstance(held, list):
                tensors |= {f"{slot}.{layer}": tensor for layer, tensor in enumerate(held)}
            else:
                tensors[slot] = held
        return {
            slot: np.zeros(tensor.shape, tensor.dtype) if (g := tensor.grad) is None else g.copy()
            for slot, tensor in tensors.items()
        }

    def zero_grad(self) -> None:
        super().zero_grad()
        for tap in self._taps.values():
            tap.grad = None

    def draw(self, path: str | os.PathLike[str] | None = None) -> str:
        """Graphviz source for one time step, also written to `path` as `pad.draw` does."""
        return drawing.finish(Diagram(self._template, self._wiring, self._first_plan), path)

    def extra_repr(self) -> str:
        return f"{self._template.name!r}, sizes={self.sizes}"

    def __getstate__(self) -> tuple[dict[str, Any], list[tuple[State, Array]]]:
        """A pickle holds the files and the user's types, not what was parsed from them."""
        attributes, instant = super().__getstate__()
        template, wiring = self._template, self._wiring
        if template.content is not None:
            own_types = {
                entry.type: (kind.function, kind.signature.text, kind.vectorized, kind.batch)
                for entry in template.entries.values()
                if (kind := entry.kind) and kind.since is None
            }
            files = (template.name, template.content), (wiring.name, wiring.content)
            attributes = {name: x for name, x in attributes.items() if name not in _PARSED}
            attributes["_sources"] = *files, wiring.sizes, own_types
        return attributes, instant

    def __setstate__(self, state: tuple[dict[str, Any], list[tuple[State, Array]]]) -> None:
        super().__setstate__(state)
        if sources := vars(self).pop("_sources", None):
            file, wiring_file, sizes, own_types = sources
            types, findings = dict(BUILT_IN), Findings()
            for name, (function, shapes, vectorized, batch) in own_types.items():
                signature = Signature(shapes)
                types[name] = OperationType(function, signature, vectorized=vectorized, batch=batch)
            self._template = parse_template(Document(*file), types, findings)
            wiring = parse_wiring(Document(*wiring_file), sizes, self._template, findings)
            findings.raise_faults()
            assert wiring is not None
            self._wiring, self._inputs, self._plans = wiring, wiring.inputs, {}
            self._first_plan = self._plan(wiring.first_steps)

    def _members(self) -> Iterable[tuple[str, object]]:
        return self._weights.items()

    def _error(self, cause: str) -> ArchitectureError:
        return ArchitectureError(f"{self._template.name}: {cause}")

    def _checked(
        self, inputs: Mapping[str, Value], dtype: DType
    ) -> tuple[dict[str, Tensor], int, Shape]:
        """The inputs in the weights' dtype, the number of steps, and the batch axis if any."""
        for name in inputs.keys() - self._inputs.keys():
            raise self._error(f"unknown input {name!r}.{suggestion(name, self._inputs)}")
        given, steps, batches = {}, {}, {}
        if "steps" in self._wiring.sizes:
            steps["the size `steps`"] = self._wiring.sizes["steps"]
        for name, declared in self._inputs.items():
            shape, per_step = declared.shape, declared.per_step
            if (x := inputs.get(name)) is None:
                raise self._error(f"the input {name!r} is missing.")
            x = x if isinstance(x, Tensor) else np.asarray(x)
            if x.dtype.kind not in "biuf":
                raise TypeError(f"The input {name!r} needs real numbers, not {x.dtype}.")
            extra = x.ndim - len(shape) - per_step
            if extra not in (0, 1) or x.shape[-len(shape) :] != shape or not x.size:
                first, last = "steps, " * per_step, ", ".join(map(str, shape))
                raise self._error(
                    f"the input {name!r} has shape {x.shape}, but must be ({first}{last}) or "
                    f"({first}batch, {last})."
                )
            if per_step:
                steps[repr(name)] = x.shape[0]
            if extra:
                batches[repr(name)] = x.shape[per_step]
            # As a Tensor, even an array that a compiled function closes over is read at each call.
            given[name] = (x if isinstance(x, Tensor) else Tensor(x)).astype(dtype, copy=False)
        for what, lengths in ("number of steps", steps), ("batch length", batches):
            if len(set(lengths.values())) > 1:
                listed = ", ".join(f"{length} for {name}" for name, length in lengths.items())
                raise self._error(f"the {what} differs: {listed}.")
        return given, max(steps.values(), default=1), tuple(set(batches.values()))

    def _plan(self, steps: int) -> NetworkPlan:
        if (plan := self._plans.get(steps)) is None:
            findings = Findings()
            plan = Unroller(
                self._template, self._wiring, steps, self._max_operations, findings
            ).run()
            findings.raise_faults()
            # A new dict, since other threads may be reading the old one.
            self._plans = dict([*self._plans.items(), (steps, plan)][-_PLANS_KEPT:])
        return plan
