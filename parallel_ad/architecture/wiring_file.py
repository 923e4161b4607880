"""What a wiring file states, with every size worked out."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from parallel_ad.architecture.architecture_file import NESTED, STAGES, Template, bare
from parallel_ad.architecture.documents import MAX_NESTING, Document, Json, conformed
from parallel_ad.architecture.faults import Fault, Findings
from parallel_ad.architecture.registry import (
    DEFAULT_PADDING,
    DEFAULT_POOL,
    FIRST_VERSION,
    LATER_VERSION,
    Settings,
)
from parallel_ad.arrays import Array, DType, Shape
from parallel_ad.state.randomness import default_generator
from parallel_ad.suggestions import suggestion

MAX_SIZE = 2**31 - 1
AXES = ("step", "layer", "nested")
_WEIGHT_SECTIONS = ("weights", "layerWeights", "nestedWeights")


@dataclass(frozen=True)
class Input:
    shape: Shape
    per_step: bool


@dataclass(frozen=True)
class Weight:
    #: One shape for all copies, or one for each layer if they differ.
    shapes: tuple[Shape, ...]
    #: The lengths of the layer and nested axes that it is stacked on.
    copies: Shape
    init: Json

    @property
    def stored_shapes(self) -> list[Shape]:
        """Layers that differ in shape cannot be stacked, so each is an array of its own."""
        copies = self.copies[1:] if len(self.shapes) > 1 else self.copies
        return [copies + shape for shape in self.shapes]

    def shape_at(self, position: tuple[int, ...]) -> Shape:
        return self.shapes[position[0] if len(self.shapes) > 1 else 0]

    def initial(self, shape: Shape) -> Array:
        rows, columns = shape[-2:]
        if len(self.shapes[0]) == 4:  # For filters, the fan-out and the fan-in.
            rows, columns = (channels * rows * columns for channels in shape[-4:-2])
        presets: dict[str, dict[str, float]] = {
            "xavier": {"uniform": math.sqrt(6 / (rows + columns))},
            "he": {"normal": math.sqrt(2 / columns)},
            "zeros": {"constant": 0},
            "ones": {"constant": 1},
        }
        [(kind, value)] = (presets[self.init] if isinstance(self.init, str) else self.init).items()
        if kind == "uniform":
            return default_generator().uniform(-value, value, shape)
        if kind == "normal":
            return default_generator().normal(0, value, shape)
        return np.full(shape, float(value))


@dataclass(frozen=True, eq=False)
class Constant:
    """`fill` is one number, a list of rows, or None for a column that counts from 0."""

    shape: Shape
    fill: float | list[list[float]] | None

    @property
    def scalar(self) -> float | None:
        return None if self.shape or isinstance(self.fill, list) else self.fill

    def value(self, dtype: DType) -> Array | float:
        if self.fill is None:
            return np.arange(self.shape[0], dtype=dtype).reshape(self.shape)
        return np.full(self.shape, self.fill, dtype) if self.scalar is None else float(self.scalar)


@dataclass(frozen=True)
class Reference:
    name: str
    #: One for each of AXES: a word such as "previous", an index, or None if it was left out.
    indices: tuple[str | int | None, ...]
    otherwise: "Source | None"


@dataclass(frozen=True)
class StackOf:
    items: tuple["Source", ...]


Source: TypeAlias = str | Constant | Reference | StackOf
#: A size: one number for all layers, or one for each.
ByLayer: TypeAlias = tuple[int, ...]


@dataclass
class Wiring:
    name: str
    settings: Settings
    sizes: dict[str, int] = field(default_factory=dict)
    #: How often each loop runs.
    counts: dict[str, int] = field(default_factory=dict)
    names: dict[str, Input | Weight | Source] = field(default_factory=dict)
    #: The file's JSON, which a pickle stores.
    content: Json = None

    @property
    def first_steps(self) -> int:
        """How many steps are checked on loading. The second is the first with a previous one."""
        return self.sizes.get("steps", 1 + any(x.per_step for x in self.inputs.values()))

    @property
    def inputs(self) -> dict[str, Input]:
        return {name: x for name, x in self.names.items() if isinstance(x, Input)}

    @property
    def weights(self) -> dict[str, Weight]:
        return {name: x for name, x in self.names.items() if isinstance(x, Weight)}


def parts_of(source: Input | Weight | Source | None) -> Iterator[Input | Weight | Source]:
    """The source, and all that are written inside it."""
    if source is not None:
        yield source
    if isinstance(source, Reference):
        yield from parts_of(source.otherwise)
    elif isinstance(source, StackOf):
        for item in source.items:
            yield from parts_of(item)


def _settings(given: Json, template: Template) -> Settings:
    # A file that names a later type can only have been run by a later PRAD.
    later = any(e.kind and e.kind.since == LATER_VERSION for e in template.entries.values())
    version = given.get("pradVersion", LATER_VERSION if later else FIRST_VERSION)
    return Settings(
        version,
        epsilon=given.get("layerNormEpsilon", 1e-6 if version == FIRST_VERSION else 1e-9),
        slope=given.get("leakySlope", 0.01),
        dropout=given.get("dropoutRate", 0.01),
        padding=int(given.get("convolutionPadding", DEFAULT_PADDING)),
        pool=int(given.get("poolSize", DEFAULT_POOL)),
    )


def blank_wiring(template: Template) -> Wiring:
    """Wiring that supplies no name and runs each loop once, to check a file by itself."""
    return Wiring("", _settings({}, template), counts=dict.fromkeys(template.loops, 1))


def parse_wiring(
    document: Document, sizes: Mapping[str, int], template: Template, findings: Findings
) -> Wiring | None:
    """The wiring, or None if it has faults."""
    earlier = len(findings.faults)
    content = conformed(document, "wiring", findings)
    if len(findings.faults) == earlier:
        wiring = _WiringParser(document.name, content, template, findings).parse(sizes)
        if len(findings.faults) == earlier:
            return wiring
    return None


def _aligned(sizes: list[ByLayer]) -> list[tuple[int, ...]]:
    """The sizes' values layer by layer, for as many layers as the shortest list has."""
    layers = min((len(size) for size in sizes if len(size) > 1), default=1)
    return [tuple(size[k % len(size)] for size in sizes) for k in range(layers)]


def _calculate(kind: str, values: tuple[int, ...]) -> int:
    if kind != "quotient":
        return sum(values) if kind == "sum" else math.prod(values)
    if values[0] % values[1]:
        raise Fault(f"{values[0]} is not a multiple of {values[1]}.")
    return values[0] // values[1]


class _WiringParser:
    def __init__(self, name: str, content: Json, template: Template, findings: Findings) -> None:
        self.content, self.template, self.findings = content, template, findings
        self.formulas = dict(content.get("sizes", {}))
        self.worked_out: dict[str, ByLayer] = {}
        self.wiring = Wiring(
            name, _settings(content.get("settings", {}), template), content=content
        )

    def parse(self, sizes: Mapping[str, int]) -> Wiring:
        earlier = len(self.findings.faults)
        for name, value in sizes.items():
            self._attempt(f"size {name!r}", self._override, name, value)
        for name in self.formulas:
            self._attempt(f"sizes.{name}", self._by_layer, name)
        for name in self.template.loops:
            self._attempt("sizes", self._count, name)
        if "steps" in self.worked_out:
            self._attempt("sizes.steps", self._size, "steps")
        self.wiring.sizes = {k: size[0] for k, size in self.worked_out.items() if len(size) == 1}
        if len(self.findings.faults) == earlier:
            for section in ("inputs", "staticInputs", *_WEIGHT_SECTIONS, "constants", "bindings"):
                for name, form in self.content.get(section, {}).items():
                    self._attempt(f"{section}.{name}", self._define, section, bare(name), form)
        return self.wiring

    def _attempt(self, place: str, work: Callable[..., object], *arguments: Json) -> None:
        try:
            work(*arguments)
        except Fault as fault:
            self.findings.fault(f"{self.wiring.name}: {place}: {fault}")

    def _override(self, name: str, value: object) -> None:
        known = [*self.formulas, *self.template.loops, "steps"]
        if name not in known and not (name == "layers" and self.template.loops):
            raise Fault(f"the wiring has no such size.{suggestion(name, known)}")
        if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
            raise Fault(f"expected a whole number from 1 up, not {value!r}.")
        self.formulas[name] = int(value)

    def _count(self, loop: str) -> None:
        name = "layers" if loop in STAGES and loop not in self.formulas else loop
        if name not in self.formulas:
            raise Fault(f"add {name!r}, the number of times that {self.template.name} runs {loop}.")
        # If the size could not be worked out, that fault has been reported.
        self.wiring.counts[loop] = self._size(name) if name in self.worked_out else 1

    def _size(self, form: Json, depth: int = MAX_NESTING) -> int:
        size, *others = self._by_layer(form, depth)
        if others:
            raise Fault("only shapes in layerWeights and nestedWeights may use a `byLayer` size.")
        return size

    def _by_layer(self, form: Json, depth: int = MAX_NESTING) -> ByLayer:
        if not depth:
            raise Fault(f"a size depends on itself, or on others over {MAX_NESTING} deep.")
        match form:
            case str():
                if form not in self.formulas:
                    raise Fault(f"unknown size {form!r}.{suggestion(form, self.formulas)}")
                if form not in self.worked_out:
                    self.worked_out[form] = self._by_layer(self.formulas[form], depth - 1)
                return self.worked_out[form]
            case {"byLayer": terms}:
                return tuple(self._size(term, depth - 1) for term in terms)
            case dict():
                [(kind, terms)] = form.items()
                layers = _aligned([self._by_layer(term, depth - 1) for term in terms])
                size = tuple(_calculate(kind, values) for values in layers)
            case _:
                size = (int(form),)
        if max(size) > MAX_SIZE:
            raise Fault(f"a size is over the limit of {MAX_SIZE:,}.")
        return size

    def _shape(self, form: Json) -> Shape:
        return tuple(self._size(length) for length in form)

    def _layer_shapes(self, form: Json, copies: Shape) -> tuple[Shape, ...]:
        if not copies:
            return (self._shape(form),)
        shapes = _aligned([self._by_layer(length) for length in form])
        if 1 < len(shapes) < copies[0]:
            raise Fault(f"`byLayer` gives sizes for {len(shapes)} layers, but {copies[0]} run.")
        shapes = shapes[: copies[0]]
        return tuple(shapes if len(set(shapes)) > 1 else shapes[:1])

    def _define(self, section: str, name: str, form: Json) -> None:
        names = self.wiring.names
        if name in names:
            raise Fault(f"{name!r} is defined twice; keep one.")
        if section in _WEIGHT_SECTIONS:
            form = form if isinstance(form, dict) else {"shape": form}
            copies = self._copies(name, _WEIGHT_SECTIONS.index(section))
            shapes = self._layer_shapes(form["shape"], copies)
            names[name] = Weight(shapes, copies, form.get("init", "xavier"))
        elif section in ("inputs", "staticInputs"):
            names[name] = Input(self._shape(form), per_step=section == "inputs")
        else:
            names[name] = self._source(form)

    def _copies(self, name: str, axes: int) -> Shape:
        """A weight has a copy for each layer of the stage that reads it."""
        counts = self.wiring.counts
        if axes > bool(counts) + (NESTED in counts):
            raise Fault(f"{self.template.name} has no such loop; list it under `weights`.")
        stages = [stage for stage in STAGES if stage in counts]
        entries = self.template.entries.values() if axes and len(stages) > 1 else ()
        readers = [entry.loops[0] for entry in entries if entry.loops and name in entry.inputs]
        layers = max((counts[stage] for stage in readers or stages), default=1)
        return (layers, counts.get(NESTED, 1))[:axes]

    def _source(self, form: Json) -> Source:
        match form:
            case str():
                return bare(form)
            case {"from": name}:
                otherwise = self._source(form["otherwise"]) if "otherwise" in form else None
                indices = (int(k) if isinstance(k, float) else k for k in map(form.get, AXES))
                return Reference(bare(name), tuple(indices), otherwise)
            case {"stack": items}:
                return StackOf(tuple(map(self._source, items)))
            case {"zeros": shape} | {"ones": shape}:
                return Constant(self._shape(shape), "ones" in form)
            case {"values": rows}:
                if len(set(map(len, rows))) > 1:
                    raise Fault("the rows of `values` differ in length.")
                return Constant((len(rows), len(rows[0])), rows)
            case {"range": size}:
                return Constant((self._size(size), 1), None)
            case {"size": size}:
                return Constant((), self._size(size))
            case {"inverseSqrt": size}:
                return Constant((), 1 / math.sqrt(self._size(size)))
        return Constant((), form)
