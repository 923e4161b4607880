"""A snapshot of every object that the code run so far could reach.

It starts from the roots, and grows before each new piece of code runs. Containers and arrays are
taken whole, unless large (parts.py). Of an object, a class or a module it takes only the attributes
that the code names, so data that the function leaves alone cost nothing.
"""

import abc
import functools
import gc
import logging
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib.util import resolve_name
from operator import attrgetter, itemgetter
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, TypeVar, cast

import numpy as np

from parallel_ad.arrays import Array, DType, Shape
from parallel_ad.core.tensor import Tensor, guard_of
from parallel_ad.observation import trust
from parallel_ad.observation.classes import FIELDS, OPAQUE, ClassLayout, home_of, layout_of
from parallel_ad.observation.code import COMPARES_OR_PRINTS, Summary, Use, summary_of
from parallel_ad.observation.obstacles import Obstacle, ObstacleFound, place_in
from parallel_ad.observation.parts import (
    BEYOND_A_VIEW,
    LENGTH,
    WHOLE,
    PartialContents,
    is_large,
    parts_of,
)
from parallel_ad.observation.receivers import Receivers
from parallel_ad.observation.records import (
    CONTAINERS,
    MISSING,
    PLAIN,
    Attributes,
    Elements,
    Fields,
    Globals,
    GroupSettings,
    Members,
    Record,
    Registrations,
    namespace_of,
)
from parallel_ad.observation.trust import is_trusted, is_trusted_code, module_of
from parallel_ad.runtime.signals import ignoring
from parallel_ad.stand_ins.instances import InstanceView
from parallel_ad.stand_ins.work_arrays import WorkArray, pinned_memory

R = TypeVar("R", bound=Record)
#: A snapshot of more than this would cost more than it saves.
MOST_VALUES, MOST_BYTES = 200_000, 64 << 20
# An object has to be looked into, so it counts as this many values.
_VALUES_PER_OBJECT = 10

# Attributes that Python, NumPy and the library look up without the user's code naming them.
_IMPLIED = frozenset(
    {name for kind in (int, dict, list, np.ndarray, property) for name in dir(kind) if "__" in name}
    | {"__call__", "__getattr__", "__missing__", "__next__", "__enter__", "__exit__", "__del__"}
    | {"__post_init__", "forward", "backward", "shape", "dtype", "ndim", "size", "real", "imag"}
) - {"__doc__", "__class__", "__module__", "__name__", "__dict__"}
_METHODS = (FunctionType, property, staticmethod, classmethod)
_DRAWS = frozenset(name for name in dir(np.random.Generator) if name[0] != "_")
_CONTENTS = vars(CellType)["cell_contents"]
_CLASS, _OF_TYPES = vars(object)["__class__"], (vars(type)["__bases__"], vars(type)["__name__"])
_CODE, *_DEFAULTS = (vars(FunctionType)[f"__{x}__"] for x in ("code", "defaults", "kwdefaults"))
# Internal attributes, which are not guarded even for code that could read any attribute.
_BOOKKEEPING = ("_as_built", "__builtins__", "__loader__", "__spec__", "__orig_class__")
_OF_CLASSES = frozenset(
    {"_abc_impl", "__annotations__", "__dataclass_fields__", "__dataclass_params__"}
    | {"__orig_bases__", "__parameters__", "__annotations_cache__", "__type_params__"}
)


class Reach:
    #: Whether the records are to become guards, and so must be complete.
    is_for_guards = True

    def __init__(self) -> None:
        self.records: dict[tuple[object, ...], Record] = {}
        #: All reached objects by id, and the ids of those reached other than as a root.
        self.things: dict[int, object] = {}
        self.within: set[int] = set()
        #: The ids of the code that may run as the function's own, with the functions that have it.
        self.functions: defaultdict[int, list[FunctionType]] = defaultdict(list)
        self.entered: dict[int, CodeType] = {}
        #: The Tensors that can be changed in place, each with the shape and dtype that it had.
        self.layouts: list[tuple[Tensor, Shape, DType]] = []
        self.namespaces: set[int] = set()
        self.names = set(_IMPLIED)
        #: Where each name was first met.
        self.lines: dict[str, tuple[CodeType, int]] = {}
        #: Whether reached trusted code could write to a container or array, or to any attribute.
        self.writes = self.stores_any = self.has_ufuncs = False
        self.stored: set[str] = set()  # Attributes that may be assigned by name.
        #: By the name that reached it, how many arguments a function takes before its `out`.
        self.inputs: dict[str, int] = {}
        self._scopes: set[tuple[int, int]] = set()
        self._is_reflective = self._has_abstract_classes = False
        # Each takes names, or None for all, and reaches what one object has under them.
        self._openers: dict[int, Callable[[set[str] | None], None]] = {}
        self._pending: deque[tuple[object, str]] = deque()
        # The parts that code takes of each name, and the names by which each large object is
        # reached. The name "" means that it is reached without one, and so is read whole.
        self._parts = defaultdict[str, list[object]](list, {x: [WHOLE] for x in ("", *_IMPLIED)})
        self._labels = defaultdict[int, set[str]](set)
        # The large objects that are not guarded whole, each with its name for messages.
        self._in_parts: dict[int, tuple[Any, str]] = {}
        # The trusted modules, each with its name for messages.
        self._modules: dict[int, tuple[ModuleType, str]] = {}
        self._receivers = Receivers()
        self._values = self._bytes = 0
        self._where: tuple[CodeType, int] | None = None

    def start(self, roots: Iterable[object]) -> None:
        for root in roots:
            self._labels[id(root)].add("")
            self._visit(root, "self" if type(root) is not FunctionType else root.__name__)
        self._drain()

    def enter(self, code: CodeType, scope: dict[str, Any], builtins: dict[str, Any]) -> None:
        """Add what this code can reach. It has not run before."""
        self.entered[id(code)] = code
        summary, self._where = summary_of(code), (code, code.co_firstlineno)
        for name, parts in parts_of(code).items() if self.is_for_guards else ():
            self._parts[name] += [WHOLE] if LENGTH in parts and "len" in scope else parts
        for inner in summary.nested:
            self.functions.setdefault(inner, [])
        for function in list(self.functions[id(code)]):
            self._visit(function, function.__name__)
            self._open_function(function)
        self._read_globals(code, summary, scope, builtins)
        self._drain()
        for name, line in summary.attributes.items():
            if name not in self.lines:
                self.lines[name] = code, line
        self._receivers.bind(summary.bound)
        for name, owners in summary.owners.items():
            for owner in owners:
                self._receivers.take(owner, [name])
        self._name(summary.attributes, code)
        self._drain()
        tests_class = id(isinstance) in self.within or id(issubclass) in self.within
        asks_for_types = tests_class or "__match_args__" in self.names
        if self.is_for_guards and self._has_abstract_classes and asks_for_types:
            self._record(Registrations, abc, "ABC.register").take(...)

    def open_whole(self, thing: object) -> None:
        if opener := self._openers.pop(id(thing), None):
            opener(None)
            self._drain()

    def close(self) -> None:
        """Break the reference cycles, once no more code will run."""
        self._openers.clear()

    def block(self, reason: str, name: str = "") -> ObstacleFound:
        where = self.lines.get(name.partition("[")[0].rpartition(".")[2], self._where)
        return ObstacleFound(Obstacle(reason, place_in(*where) if where else ""))

    def changing(self, name: str) -> Obstacle:
        return self.block(f"changes `{name}`", name).obstacle

    def name_of(self, thing: object) -> str:
        names = (record.name for record in self.records.values() if record.holder is thing)
        return next(names, type(thing).__name__)

    def changes(self) -> Iterable[tuple[Record, object]]:
        for record in self.records.values():
            for key in record.changes(record.holder, record.found):
                yield record, key

    def _record(self, kind: type[R], holder: object, name: str, *more: object) -> R:
        if (record := self.records.get(key := (id(holder), kind))) is None:
            record = self.records[key] = kind(holder, name, *more)
        return record  # type: ignore[return-value]

    def _add(self, thing: object, name: str, label: str = "") -> None:
        """Queue an object. `label` is the variable or attribute by which code gets it."""
        if type(thing) not in PLAIN and thing is not MISSING:
            self.within.add(id(thing))
            if type(thing) is ModuleType:
                self._receivers.hold(label, id(thing))
            elif is_large(thing):
                self._labels[id(thing)].add(label)
            if id(thing) not in self.things:
                self._pending.append((thing, name))

    def _drain(self) -> None:
        while True:
            while self._pending:
                self._visit(*self._pending.popleft())
            for thing, name in list(self._in_parts.values()):
                self._take_parts(thing, name)
            for module, names in self._receivers.news():
                if module in self._modules:
                    self._take_from_module(*self._modules[module], names)
            if not self._pending:
                return

    def _take_parts(self, thing: Any, name: str) -> None:
        parts = [part for label in self._labels[id(thing)] for part in self._parts[label]]
        if WHOLE in parts or self._is_reflective or self.names & BEYOND_A_VIEW:
            del self._in_parts[id(thing)]
            return self._visit_instance(thing, name, layout_of(type(thing)))
        for part in parts:
            if (key := (id(thing), PartialContents, repr(part))) not in self.records:
                record = PartialContents(thing, name, part)
                if type(thing) is np.ndarray:
                    self._count(0, name, getattr(record.pick(thing), "nbytes", 0))
                self._count(len(found := cast(tuple[object, ...], record.take(...))), name)
                self.records[key] = record
                self._add_all(found, name)

    def _count(self, values: int, name: str, size: int = 0) -> None:
        self._values, self._bytes = self._values + values, self._bytes + size
        if self._values > MOST_VALUES or self._bytes > MOST_BYTES:
            raise self.block(f"reads `{name}`, which is too much to check for changes", name)

    def _name(self, names: Iterable[str], code: CodeType | None = None) -> None:
        """Reach these attributes of every object, since code names them."""
        names = set(names)
        for name in () if code else names:
            self._parts[name].append(WHOLE)
            self._receivers.take("", [name])
        for name in names & trust.UNGUARDABLE:
            raise self.block(f"uses `{name}`", name)
        if code and "__setattr__" in names and code.co_name in ("__init__", "__post_init__"):
            # As a frozen dataclass does, with literal names.
            self.stored |= (literals := {x for x in code.co_consts if type(x) is str})
            names = names - {"__setattr__"} | literals
        if names & trust.REFLECTIVE_ATTRIBUTES:
            self.stores_any |= bool(names & trust.STORES_ANY)
            self._reflect()
        for name in trust.INPUTS.keys() & names:  # As a method.
            self.inputs[name] = trust.INPUTS[name] - 1
        if names & trust.COMPARING:
            names.add(COMPARES_OR_PRINTS)
        if "param_groups" in names:
            names.add("_groups")
        if new := names - self.names:
            self.names |= new
            for opener in list(self._openers.values()):
                opener(new)

    def _reflect(self) -> None:
        """Code computes the names of attributes, so it could read any."""
        self._is_reflective = True
        while self._openers:
            self._openers.popitem()[1](None)

    def _offer(self, thing: object, opener: Callable[[set[str] | None], None], whole: bool) -> None:
        if whole or self._is_reflective:
            opener(None)
        else:
            self._openers[id(thing)] = opener
            opener(self.names)

    def _read_globals(
        self, code: CodeType, summary: Summary, scope: dict[str, Any], builtins: dict[str, Any]
    ) -> None:
        if (id(code), id(scope)) in self._scopes:
            return
        self._scopes.add((id(code), id(scope)))
        self.namespaces.add(id(scope))
        for use, line in summary.globals.items():
            if (value := self._record(Globals, scope, "").take(use.variable)) is MISSING:
                value = self._record(Globals, builtins, "").take(use.variable)
            self._follow(value, use, code, line)
        for name, taken, line in summary.imports:
            with suppress(ImportError):
                name = resolve_name(name, scope.get("__package__"))
            self.lines.setdefault(name.rpartition(".")[2], (code, line))
            if name not in sys.modules or not all(x in vars(sys.modules[name]) for x in taken):
                raise self.block(f"imports `{name}`", name)
            modules = self._record(Globals, sys.modules, "")
            for imported in (name,) if taken else (name, name.partition(".")[0]):
                self._add(modules.take(imported), imported)

    def _follow(self, value: object, use: Use, code: CodeType, line: int) -> None:
        """Follow a chain such as `np.tanh` to its end, without reaching the rest of the module."""
        name, attributes = use
        self.lines.setdefault(name, (code, line))
        for attribute in attributes:
            self.lines.setdefault(attribute, (code, line))
        while attributes and type(value) is ModuleType:
            if (inner := self._of_module(value, attributes[0], name)) is MISSING:
                break
            value, name, attributes = inner, f"{name}.{attributes[0]}", attributes[1:]
        self._add(value, name, name.rpartition(".")[2])
        if attributes:
            self._receivers.take("", attributes[type(value) is not ModuleType :])
            self._name(attributes, code)
            self.writes |= not trust.WRITING_METHODS.isdisjoint(attributes)

    def _of_module(self, module: ModuleType, attribute: str, name: str) -> object:
        scope = vars(module)
        if attribute not in scope and is_trusted(module_of(scope)):
            with ignoring(Exception):  # A lazy attribute must be imported before the run.
                return getattr(module, attribute)
        return self._record(Globals, scope, name).take(attribute)

    def _open_function(self, function: FunctionType) -> None:
        """Reach its defaults and its closure."""
        code, fields = function.__code__, self._record(Fields, function, function.__name__)
        if _CODE in fields.found:
            return
        fields.take(_CODE)
        for defaults in _DEFAULTS:
            self._add(fields.take(defaults), f"{function.__name__}.{defaults.__name__}")
        is_watched = not is_trusted_code(code, function.__globals__)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            held = self._record(Fields, cell, name).take(_CONTENTS)
            if name in summary_of(code).cells:
                self._add(held, name, name * is_watched)
        if id(code) in self.entered:
            builtins = vars(FunctionType)["__builtins__"].__get__(function)
            self._read_globals(code, summary_of(code), function.__globals__, builtins)

    def _visit(self, thing: Any, name: str) -> None:
        kind = type(thing)
        if kind in PLAIN or id(thing) in self.things:
            return
        self.things[id(thing)] = thing
        self._count(_VALUES_PER_OBJECT, name)
        if kind is FunctionType:
            self._visit_function(thing, name)
        elif kind is BuiltinFunctionType or kind is MethodWrapperType:
            self._visit_builtin(thing, name)
        elif kind is ModuleType:
            self._visit_module(thing, name)
        elif issubclass(kind, type):
            self._visit_class(thing, name)
        elif kind is np.random.Generator:
            self._visit_generator(thing, name)
        elif kind is WorkArray:  # Its class changes when it takes a graph.
            self._record(Fields, thing, name).take(_CLASS)
            self._add(pinned_memory(thing) if self.is_for_guards else thing._data, name)
        elif self.is_for_guards and is_large(thing):
            self._labels[id(thing)] = self._labels[id(thing)] or {""}  # It may have just grown.
            self._in_parts[id(thing)] = thing, name
        else:
            self._visit_instance(thing, name, layout_of(kind))

    def _visit_function(self, function: FunctionType, name: str) -> None:
        if is_trusted_code(function.__code__, function.__globals__):
            self._note_function(function.__name__, name)
            if function.__closure__:  # Such as `grad(f)`, which holds `f`.
                self._open_function(function)
                self._visit_attributes(function, name, layout_of(FunctionType), is_opaque=True)
        else:
            self._expect(function)
            self._visit_attributes(function, name, layout_of(FunctionType))

    def _expect(self, function: FunctionType) -> None:
        """Remember a function by its code, which is all that its frame will tell when it runs."""
        self.functions[id(function.__code__)].append(function)
        if id(function.__code__) in self.entered:
            self._open_function(function)

    def _note_function(self, own_name: str, name: str) -> None:
        self.writes |= own_name in trust.WRITING_FUNCTIONS
        if own_name in trust.COMPARING:
            self._name([COMPARES_OR_PRINTS])
        if own_name in BEYOND_A_VIEW:  # It may have been imported under another name.
            self._name([own_name])
        if own_name in trust.INPUTS:
            self.inputs.setdefault(name.rpartition(".")[2], trust.INPUTS[own_name])
        if own_name in trust.REFLECTIVE_FUNCTIONS:
            self.stores_any |= own_name in trust.STORES_ANY
            self._reflect()

    def _note_method(self, own_name: str) -> None:
        self.writes |= own_name in trust.WRITING_METHODS
        self._name([own_name])

    def _visit_builtin(self, function: Any, name: str) -> None:
        owner, own_name = function.__self__, function.__name__
        is_method = owner is not None and type(owner) is not ModuleType
        home = getattr(function, "__module__", None) or getattr(owner, "__name__", "")
        if own_name in trust.IMPURE or not (is_method or is_trusted(home)):
            raise self.block(f"calls `{name}`", name)
        if is_method:
            self._add(owner, name)
            self._note_method(own_name)
        elif home != "builtins" or own_name not in trust.INPUTS:
            self._note_function(own_name, name)

    def _visit_module(self, module: ModuleType, name: str) -> None:
        scope = vars(module)
        if not is_trusted(module_of(scope)):
            return self._visit_attributes(module, name, layout_of(ModuleType))

        def opener(names: set[str] | None) -> None:
            if names is None:
                raise self.block(f"could take anything from `{name}`", name)

        self._modules[id(module)] = module, name
        self._receivers.hold("", id(module))
        self._offer(module, opener, whole=False)

    def _take_from_module(self, module: ModuleType, name: str, names: set[str]) -> None:
        scope = vars(module)
        lazy = scope.get("__all__", ()) if "__getattr__" in scope else ()
        for key in (scope.keys() & names | names.intersection(lazy)) - _IMPLIED:
            self._add(self._of_module(module, key, name), f"{name}.{key}")

    def _visit_generator(self, generator: object, name: str) -> None:
        """Only the user's draws are an obstacle: every replay repeats the library's own."""

        def opener(names: set[str] | None) -> None:
            if names is None or names & _DRAWS:
                raise self.block(f"draws from `{name}`", name)

        self._offer(generator, opener, whole=False)

    def _visit_class(self, kind: type, name: str) -> None:
        layout = layout_of(kind)
        self._has_abstract_classes |= issubclass(type(kind), abc.ABCMeta)
        if layout.is_trusted and kind.__name__ not in trust.IMPURE:
            self._note_function(kind.__name__, name)
        elif layout.is_native or layout.is_trusted:
            raise self.block(f"uses `{name}`, whose code cannot be watched", name)
        if layout.is_native or (layout.is_trusted and not self.is_for_guards):
            return
        if not self.is_for_guards and "__del__" in namespace_of(kind):  # It cannot be stopped.
            raise self.block(f"uses `{name}`, which has a finalizer", name)
        for base in (type(kind), *kind.__mro__[1:]):
            if base is not type and base not in FIELDS:
                self._add(base, base.__name__)
        self._name(layout.defaults)
        self._name(namespace_of(kind).get("__protocol_attrs__", ()))  # For `isinstance`.
        record = self._record(Attributes, kind, kind.__name__, self.names)
        for key, value in record.before.items():
            if type(value) in _METHODS:  # Trusted code may call any, as `forward` or `backward`.
                record.found[key] = value
                is_function = type(value) is FunctionType
                if is_function and not is_trusted_code(value.__code__, value.__globals__):
                    self._expect(value)
                elif not layout.is_trusted:
                    self._add(value, record.name_of(key))

        def opener(names: set[str] | None) -> None:
            if names is None and not layout.is_trusted:
                self._open_all(record)
            for key in record.before.keys() & (record.before if names is None else names):
                value = record.found[key] = record.before[key]
                if key == "__match_args__" and type(value) is tuple:
                    self._name(value)
                is_idle = key in _IMPLIED and type(value) in _METHODS
                if names is not None and not layout.is_trusted and not is_idle:
                    self._add(value, record.name_of(key))

        if not layout.is_trusted:
            for field in _OF_TYPES:
                self._record(Fields, kind, kind.__name__).take(field)
        self._offer(kind, opener, whole=False)

    def _open_all(self, record: Attributes) -> None:
        is_class = issubclass(type(record.holder), type)
        record.names = None
        for key, value in record.before.items():
            record.found[key] = value
            if key not in _BOOKKEEPING and not (is_class and key in _OF_CLASSES):
                self._add(value, record.name_of(key))

    def _visit_instance(self, thing: Any, name: str, layout: ClassLayout) -> None:
        kind, base = type(thing), layout.base
        if issubclass(kind, InstanceView):
            return self._add(thing._original, name)
        if layout.is_hidden or (kind is np.ufunc and all("O" in x for x in thing.types)):
            verb = "calls" if callable(thing) else "uses"
            raise self.block(f"{verb} `{name}`, a {kind.__name__} whose state is hidden", name)
        if trust.is_ours(home_of(kind)) and layout.has_dict and "__wrapped__" in vars(thing):
            self._add(thing.__wrapped__, name)  # This is what `jit` returns.
            return self._visit_attributes(thing, name, layout, is_opaque=True)
        if kind is functools.cached_property:
            self.stored.add(thing.attrname)
            return self._add(thing.func, name)
        if not layout.is_native and not (layout.is_trusted and issubclass(kind, OPAQUE)):
            self._add(kind, kind.__name__)
        if self.is_for_guards and issubclass(kind, Tensor) and guard_of(thing) is not None:
            self.layouts.append((thing, thing.shape, thing.dtype))
        for field in FIELDS.get(base, ()):
            value = vars(base)[field].__get__(thing)
            self._add(value, name)
            if field == "keywords" and value.keys() & trust.WRITING_KEYWORDS:
                self.writes = True
        if base is np.ndarray:
            self._visit_array(thing, name)
        elif issubclass(base, CONTAINERS):
            if base is defaultdict:
                self.writes = True
            self._count(base.__len__(thing), name)
            self._add_all(self._record(Members, thing, name).take(...), name)
        elif base is tuple or base is frozenset:
            self._count(base.__len__(thing), name)
            self._add_all(tuple(base.__iter__(thing)), name)
        elif base is MappingProxyType or base is itemgetter:
            self._add_all([x for x in gc.get_referents(thing) if x is not kind], name)
        elif base is attrgetter:
            self._reflect()
        elif layout.is_group and self.is_for_guards:
            self._record(GroupSettings, thing, name).take(...)
        elif hasattr(base, "__objclass__"):  # As `list.append`.
            self._note_method(thing.__name__)
        elif base is np.ufunc:
            self.inputs[name.rpartition(".")[2]] = thing.nin
            self.has_ufuncs = True
        if layout.has_dict or layout.slots:
            self._visit_attributes(thing, name, layout, layout.is_opaque)
        if not (layout.has_dict or layout.is_trusted or layout.is_native):
            self._record(Fields, thing, name).take(_CLASS)

    def _add_all(self, members: Any, name: str) -> None:
        if not PLAIN.issuperset(map(type, members)):
            self._count(len(members) * (_VALUES_PER_OBJECT - 1), name)  # Before any is queued.
            name += "[...]"
            for member in members:
                self._add(member, name)

    def _visit_array(self, array: Array, name: str) -> None:
        if (plain := np.asarray(array)).dtype == object:
            self._count(plain.size, name)
            self._add_all(self._record(Members, array, name).take(...), name)
        elif plain.dtype.hasobject:
            raise self.block(f"uses `{name}`, an array whose elements are kept elsewhere", name)
        else:
            self._keep_elements(array, name)

    def _keep_elements(self, array: Array, name: str) -> None:
        self._count(0, name, array.nbytes)
        self._record(Elements, array, name).take(...)

    def _visit_attributes(
        self, thing: object, name: str, layout: ClassLayout, is_opaque: bool = False
    ) -> None:
        """What trusted code keeps in an opaque object is left out, unless it is named."""
        record = self._record(Attributes, thing, name, self.names) if layout.has_dict else None
        slots = layout.slots
        # A namespace's `==` and `repr` read all of it, and in C.
        shows_all = self.is_for_guards and layout.base is SimpleNamespace

        def opener(names: set[str] | None) -> None:
            if shows_all and names is not None and COMPARES_OR_PRINTS in names:
                names = None
            if record is not None:
                if names is None and is_opaque:
                    public = () if issubclass(type(thing), logging.Logger) else record.before
                    names = self.names | {key for key in public if key[0] != "_"} | {"_groups"}
                if names is None:
                    self._open_all(record)
                for key in record.before.keys() & (names or ()):
                    record.found[key] = record.before[key]
                    self._add(record.before[key], f"{name}.{key}", key * (not is_opaque))
            for key in slots if names is None else slots.keys() & names:
                slot = namespace_of(type(thing).__mro__[slots[key]])[key]
                self._add(self._record(Fields, thing, name).take(slot), f"{name}.{key}")

        self._offer(thing, opener, whole=layout.is_whole and not is_opaque)
