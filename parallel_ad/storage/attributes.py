"""The state that Modules keep in plain attributes, as arrays and JSON, and back.

Each attribute is a *node*: a JSON scalar, or a list that begins with a tag. Arrays and generators
are always restored. The rest is restored if it has changed since its Module was built, and is
otherwise a setting, which the loading program chooses (nn/attributes.py).
"""

import copy
import enum
import inspect
import random
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterator, Mapping
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from parallel_ad.arrays import Array
from parallel_ad.core.tensor import Tensor, guard_of, unwrap
from parallel_ad.nn.attributes import (
    BY_NAME,
    MAX_DEPTH,
    WAY_OUT,
    assigned_by_methods,
    attributes_of,
    contents_of,
    fingerprint,
    is_made_by_name,
    is_plain_key,
    is_users,
    items_of,
    kind_of,
    named_by_methods,
    storing,
)
from parallel_ad.nn.module import Module
from parallel_ad.state.randomness import default_generator, state_of
from parallel_ad.state.torch_layouts import converted

Node: TypeAlias = Any
#: A call into C that cannot fail, so that all of them can be made in one act.
Store: TypeAlias = Callable[[], object]
_AnyGenerator: TypeAlias = random.Random | np.random.RandomState | np.random.Generator

_KEPT = ["kept"]  # Stands for whatever the loading model has in its place.
_ABSENT = object()


def capture(modules: Mapping[str, Module]) -> tuple[dict[str, Array], dict[str, Any]]:
    """For Modules by the prefix of their names: copies of the arrays, and the record."""
    encoder = _Encoder()
    entries: dict[str, dict[str, Any]] = {}
    assigned = assigned_by_methods(map(type, modules.values()))
    named = named_by_methods(map(type, modules.values()))
    for prefix, module in modules.items():
        entries[prefix] = own = {}
        for key, value in module._attributes().items():
            name, built, now = prefix + key, module._as_built.get(key), fingerprint(value)
            unsavable = built[1] if built else 0
            # The program that attached an object, such as a tokenizer, attaches it again.
            attached = not unsavable and (
                _are_attachments(contents_of(value), named)
                or (key not in assigned and kind_of(value) != "container")
            )
            is_lost = now[1] not in (0, unsavable) and not attached
            if is_lost and (module._as_built or key in assigned):
                raise TypeError(
                    f"A checkpoint cannot hold {name!r}: since {type(module).__name__} was built, "
                    f"it has gained or changed a {_unsavable_in(value)} object. Keep that state in "
                    f"arrays, numbers, lists and dicts, {WAY_OUT}"
                )
            if (node := encoder.node(value, name, MAX_DEPTH)) is not _KEPT:
                own[key] = {"value": node, "changed": now != built}
                if attached and now[1]:
                    own[key]["attached"] = True
    views = encoder.views()
    arrays = {name: np.array(x) for name, x in encoder.arrays.values() if name not in views}
    return arrays, {"modules": entries, "views": views}


def restoring(
    modules: Mapping[str, Module], arrays: Mapping[str, Array], record: Mapping[str, Any]
) -> list[Store]:
    """Check the saved attributes against these Modules, and return the stores that restore them."""
    decoder = _Decoder(arrays, record["views"])
    assigned = assigned_by_methods(map(type, modules.values()))
    for prefix, module in modules.items():
        if (entries := record["modules"].get(prefix)) is None:
            continue
        present = module._attributes()
        for key, entry in entries.items():
            current, node = present.get(key, _ABSENT), entry["value"]
            if entry.get("attached") and not _is_attached_again(node, current):
                continue
            # A value that the model has changed since it was built is restored too. A scalar that
            # only the user assigns is a setting, and stays.
            changed_here = (
                current is not _ABSENT
                and (key in assigned or kind_of(current) != "scalar")
                and fingerprint(current) != module._as_built.get(key)
                and bool(module._as_built)
            )
            value = decoder.value(node, current, prefix + key, entry["changed"] or changed_here)
            if value is not current:
                decoder.stores.append(storing(module, key, value))
        for key in (present.keys() & assigned) - entries.keys() - module._as_built.keys():
            if module._as_built and key in vars(module) and kind_of(present[key]) != "fixture":
                decoder.stores.append(partial(vars(module).pop, key, None))
    return decoder.stores


def _are_attachments(items: list[object], named: Container[str]) -> bool:
    """Whether these are objects such as callbacks and tokenizers, and not the model's own data.

    Such an object has methods, and the model's code does not name its class.
    """
    return all(
        kind_of(item) == "fixture"
        or (_has_methods(type(item)) and type(item).__name__ not in named)
        for item in items
    )


def _has_methods(kind: type) -> bool:
    return any(
        inspect.isfunction(member) and (name == "__call__" or not name.startswith("_"))
        for base in kind.__mro__
        if is_users(base)
        for name, member in vars(base).items()
    )


def _is_attached_again(node: Node, current: object) -> bool:
    if _tag(node) == "container":
        return kind_of(current) == "container" and len(contents_of(current)) == len(node[4])
    return current is not _ABSENT and current is not None


def rewinding(generator: _AnyGenerator, state: Any, name: str) -> Store:
    """The store that gives a generator a saved state. It is tried on a copy, so cannot fail."""

    def store(generator: _AnyGenerator) -> Store:
        if isinstance(generator, random.Random):
            return partial(generator.setstate, (state[0], tuple(state[1]), state[2]))
        if isinstance(generator, np.random.RandomState):
            return partial(generator.set_state, state)
        return partial(setattr, generator.bit_generator, "state", state)

    try:
        store(copy.deepcopy(generator))()
    except ValueError as error:
        raise ValueError(f"The generator {name!r} was saved as another kind: {error}.") from error
    return store(generator)


class _Encoder:
    def __init__(self) -> None:
        #: By id, so that an array that two attributes share is shared again.
        self.arrays: dict[int, tuple[str, Array]] = {}
        self._objects: dict[int, tuple[object, Node]] = {}

    def node(self, value: Any, name: str, depth: int) -> Node:
        kind = kind_of(value)
        if kind == "scalar":
            return _scalar_node(value)
        if kind == "enum":
            return ["enum", self.node(value.value, name, depth)]
        if kind == "array":
            array = unwrap(value)
            if array.dtype.kind == "U":
                return ["text", array.shape, array.ravel().tolist()]
            fresh = f"attribute{len(self.arrays)}.{name}", array
            stored, _ = self.arrays.setdefault(id(array), fresh)
            if isinstance(value, Tensor):
                return ["tensor", stored, guard_of(value) is not None]
            return ["array", stored]
        if kind == "generator" and value is not default_generator():
            return _generator_node(value)
        if kind == "opaque" and isinstance(value, Iterator):
            raise TypeError(
                f"A checkpoint cannot hold {name!r}, which is an iterator "
                f"({type(value).__name__}). Keep a count instead, {WAY_OUT}"
            )
        if kind not in ("container", "helper"):
            return _KEPT
        if id(value) in self._objects:
            return self._objects[id(value)][1]
        if not depth:
            raise ValueError(f"{name!r} nests more than {MAX_DEPTH} deep. Flatten it, {WAY_OUT}")
        number = len(self._objects)
        # A helper is restored in place, so it is saved once.
        self._objects[id(value)] = value, _KEPT
        if kind == "helper":
            parts = attributes_of(value).items()
            return ["helper", {k: self.node(x, f"{name}.{k}", depth - 1) for k, x in parts}]
        items = items_of(value)
        nodes = [self.node(x, f"{name}.{key}", depth - 1) for key, x in items]
        if nodes and all(node is _KEPT for node in nodes):
            return _KEPT
        keys = None
        if isinstance(value, dict):
            if all(is_plain_key(key) for key, _ in items):
                keys = [self.node(key, name, depth - 1) for key, _ in items]
            elif all(kind_of(x) in ("scalar", "enum", "fixture") for _, x in items):
                return _KEPT  # A table of settings. `capture` has seen that it has not changed.
            else:
                raise TypeError(
                    f"A checkpoint cannot hold {name!r}, whose keys are objects. Key it by names "
                    f"or numbers, {WAY_OUT}"
                )
        node = ["container", number, _recipe(value), keys, nodes]
        self._objects[id(value)] = value, node
        return node

    def views(self) -> dict[str, Any]:
        """For each array that is a view of another: that one's name, and where it lies in it."""
        views = {}
        for name, view in self.arrays.values():
            base_name, base = self.arrays.get(id(view.base), (None, view))
            if base_name and view.size and base.flags.c_contiguous and base.dtype == view.dtype:
                offset = view.ctypes.data - base.ctypes.data
                views[name] = [base_name, view.shape, offset, view.strides]
        return views


def _scalar_node(value: object) -> Node:
    if isinstance(value, np.generic):
        return ["numpy", value.dtype.str, value.tobytes().hex()]
    if isinstance(value, complex):
        return ["complex", value.real, value.imag]
    return ["bytes", value.hex()] if isinstance(value, bytes) else value


def _generator_node(generator: _AnyGenerator) -> Node:
    if isinstance(generator, random.Random):
        return ["generator", "Random", generator.getstate()]
    if isinstance(generator, np.random.RandomState):
        return ["generator", "RandomState", generator.get_state(legacy=False)]
    return ["generator", "Generator", state_of(generator)]


def _recipe(container: object) -> list[Any] | None:
    """How to make an empty one, or None if only the loading model's own can show that."""
    if not is_made_by_name(container):
        return None
    if isinstance(container, defaultdict):
        return ["defaultdict", getattr(container.default_factory, "__name__", None)]
    return [type(container).__name__, container.maxlen if isinstance(container, deque) else None]


def _unsavable_in(value: object) -> str:
    """The type of the innermost part of `value` that a checkpoint could not make again."""
    for _ in range(MAX_DEPTH):
        if (kind := kind_of(value)) not in ("container", "helper"):
            break
        items = attributes_of(value).items() if kind == "helper" else items_of(value)
        if not (parts := [part for item in items for part in item if fingerprint(part)[1]]):
            break
        value = parts[-1]
    return type(value).__name__


def _tag(node: Node) -> str | None:
    return node[0] if isinstance(node, list) else None


class _Decoder:
    """Makes new arrays and containers, since the present ones may be parts of the user's data."""

    def __init__(self, arrays: Mapping[str, Array], views: Mapping[str, Any]) -> None:
        self.stores: list[Store] = []
        self._arrays, self._views = arrays, views
        self._made_arrays: dict[str, Array] = {}
        self._made_containers: dict[object, object] = {}

    def value(self, node: Node, current: Any, name: str, whole: bool) -> Any:
        """What belongs in place of `current`. Unless `whole`, only its arrays and generators."""
        tag = _tag(node)
        kind = {"tensor": "array", "text": "array"}.get(tag or "", tag)
        if tag == "kept" or (not whole and kind != kind_of(current)):
            return current
        match tag:
            case "array" | "tensor" | "text":
                return self._array_or_tensor(node, current, name, whole)
            case "generator":
                generator = _generator_like(node, current)
                self.stores.append(rewinding(generator, node[2], name))
                return generator
            case "container":
                shared = node[1], None if whole else id(current)
                if shared not in self._made_containers:
                    self._made_containers[shared] = self._container(node, current, name, whole)
                return self._made_containers[shared]
            case "helper" if kind_of(current) == "helper":
                present = attributes_of(current)
                for key, part in node[1].items():
                    old = present.get(key, _ABSENT)
                    if (new := self.value(part, old, f"{name}.{key}", whole)) is not old:
                        self.stores.append(storing(current, key, new))
                return current
            case "enum" if isinstance(current, enum.Enum):
                return type(current)(self.value(node[1], None, name, True)) if whole else current
            case "numpy":
                return np.frombuffer(bytes.fromhex(node[2]), node[1])[0]
            case "complex":
                return complex(*node[1:])
            case "bytes":
                return bytes.fromhex(node[1])
            case None:
                return node
        raise _misfit(name, "an object of your own class", current)

    def _array_or_tensor(self, node: Node, current: Any, name: str, whole: bool) -> Any:
        old = unwrap(current) if kind_of(current) == "array" else None
        array = np.array(node[2], str).reshape(node[1]) if node[0] == "text" else None
        array = self._array(node[1], old) if array is None else array
        if not whole and old is not None:
            if array.shape != old.shape:
                raise ValueError(
                    f"{name!r} was saved with the shape {array.shape}, and has {old.shape} here. "
                    f"Build the model as it was, {WAY_OUT}"
                )
            if array.dtype != old.dtype and node[0] != "text":
                try:
                    array = converted(array, old.dtype)
                except ValueError as misfit:
                    raise ValueError(f"The saved {name!r} {misfit}.") from None
        if node[0] != "tensor":
            return array
        if old is None or not isinstance(current, Tensor):
            return Tensor(array, node[2])
        if guard_of(current) and (array.shape, array.dtype) == (old.shape, old.dtype):
            # The Tensor itself is kept, since an optimizer may hold it.
            self.stores.append(partial(setattr, current, "_data", array))
            return current
        return current if array is old else Tensor(array, node[2])

    def _array(self, stored: str, old: Array | None) -> Array:
        if stored not in self._made_arrays:
            if stored in self._views:
                base_name, shape, offset, strides = self._views[stored]
                base = self._array(base_name, None)
                array = np.ndarray(shape, base.dtype, base, offset, strides)
            elif old is not None and _is_same(self._arrays[stored], old):
                array = old  # A constant stays shared with the code that passed it in.
            else:
                array = self._arrays[stored]
            self._made_arrays[stored] = array
        return self._made_arrays[stored]

    def _container(self, node: Node, current: Any, name: str, whole: bool) -> Any:
        _, _, recipe, keys, nodes = node
        olds = dict(items_of(current)) if kind_of(current) == "container" else {}
        places = (
            range(len(nodes)) if keys is None else [self.value(k, None, name, True) for k in keys]
        )
        items = {} if whole else dict(olds)
        for place, part in zip(places, nodes, strict=True):
            new = self.value(part, olds.get(place, _ABSENT), f"{name}.{place}", whole)
            if new is not _ABSENT:
                items[place] = new
            elif whole:
                raise _misfit(f"{name}.{place}", "an object that no file can hold", _ABSENT)
        if not whole and all(items[place] is old for place, old in olds.items()):
            return current
        contents = list(items.values()) if keys is None else items
        if whole and recipe is not None:
            kind = BY_NAME[recipe[0]]
            if kind is defaultdict:
                return defaultdict(recipe[1] and BY_NAME[recipe[1]], contents)
            return deque(contents, recipe[1]) if kind is deque else kind(contents)
        if kind_of(current) != "container" or isinstance(current, dict) != (keys is not None):
            raise _misfit(name, "a container of your own class", current)
        if isinstance(current, tuple | set | frozenset):
            return getattr(current, "_make", type(current))(contents)
        rebuilt = copy.copy(current)
        rebuilt.clear()
        rebuilt.extend(contents) if keys is None else rebuilt.update(contents)
        return rebuilt


def _is_same(array: Array, old: Array) -> bool:
    alike = array.shape == old.shape and array.dtype == old.dtype and old.flags.c_contiguous
    return alike and array.tobytes() == old.tobytes()


def _generator_like(node: Node, current: _AnyGenerator) -> _AnyGenerator:
    """`current` if it is a generator of the saved kind, or else a new one."""
    _, kind, state = node
    if type(current).__name__ == kind and current is not default_generator():
        return current
    if kind == "Random":
        return random.Random()
    bits = getattr(np.random, state["bit_generator"], None)
    if not (isinstance(bits, type) and issubclass(bits, np.random.BitGenerator)):
        raise ValueError(f"NumPy has no generator {state['bit_generator']!r}.")
    return np.random.RandomState(bits()) if kind == "RandomState" else np.random.Generator(bits())


def _misfit(name: str, saved: str, current: object) -> ValueError:
    found = "missing" if current is _ABSENT else type(current).__name__
    return ValueError(
        f"{name!r} was saved as {saved}, and is {found} here. Build the model as it was, {WAY_OUT}"
    )
