"""Finds the places that a function may read or write, by following its accesses through objects.

An object that the bytecode only steps through, as `cfg` in `cfg.scale`, gives just that place. One
that is called, passed on or kept in a variable is *loose*: all of a loose container is read, and a
loose object is tried with each access whose root is unknown, such as `layer.gain` in a loop.
"""

import operator
import sys
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from inspect import CO_VARARGS
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np

from parallel_ad.compiler.cache.accesses import (
    ANY,
    Accesses,
    Item,
    Step,
    Use,
    Variable,
    accesses_of,
)
from parallel_ad.compiler.cache.draws import is_random
from parallel_ad.compiler.cache.frames import is_frame
from parallel_ad.compiler.cache.origins import is_ours, is_users
from parallel_ad.compiler.cache.places import MISSING, PLAIN, Identity, Place, held
from parallel_ad.graph.effects import Stateful
from parallel_ad.graph.operation import Operation
from parallel_ad.graph.tensor import Tensor

#: Beyond this many places, a function runs eagerly.
MAX_PLACES = 200_000
Steps = tuple[Step, ...]
_WRITES = (Use.ASSIGN, Use.UPDATE, Use.COUNT)
_CONTAINERS = (dict, list, set, deque)
_ADDING = {"append", "appendleft", "extend", "add"}
_CHANGING = {*_ADDING, "insert", "pop", "popleft", "remove", "clear", "update", "setdefault"}
_LAYOUT = {"shape", "dtype", "ndim", "size"}
_IMMUTABLE_TYPE = 1 << 8
# The special methods that using an object in a computation does not call.
_NOT_IMPLIED = {
    f"__{name}__"
    for names in (
        "new init post_init init_subclass del repr str eq hash replace annotate_func",
        "getstate setstate copy deepcopy reduce getattr setattr delattr setitem delitem",
    )
    for name in names.split()
}


@dataclass(slots=True, eq=False)
class Finding:
    place: Place
    name: str
    value: Any
    #: Whether it is a Module's, or inside a container that is.
    owned: bool
    read: bool = False
    written: bool = False
    #: The Module whose attribute it is.
    module: Stateful | None = None


@dataclass(slots=True, eq=False)
class Container:
    value: Any
    name: str
    owned: bool
    #: A shallow copy, from before the function ran.
    before: Any
    read: bool = False
    written: bool = False

    def has_changed(self) -> bool:
        old, new = self.before, self.value
        if isinstance(new, dict):
            old, new = old.values(), dict.values(new)
        return len(old) != len(new) or any(map(operator.is_not, old, list(new)))

    def restore(self) -> None:
        value = self.value
        value.clear()
        (value.update if isinstance(value, dict | set) else value.extend)(self.before)


@dataclass(slots=True, eq=False)
class Reached:
    """An array or a source of random numbers."""

    value: Any
    name: str
    #: The places that hold it, alone or in a tuple. None stands for any other way to it.
    holders: set[Finding | None] = field(default_factory=set)


class _Route(NamedTuple):
    name: str
    last: Finding | None = None
    owned: bool = False


class _Instance(NamedTuple):
    """Stands for the objects of this class that the function may make."""

    kind: type


class Survey:
    def __init__(self, function: Any, arguments: list[tuple[str, Any]]) -> None:
        self.findings: dict[Identity, Finding] = {}
        self.containers: dict[int, Container] = {}
        self.arrays: dict[int, Reached] = {}
        self.generators: dict[int, Reached] = {}
        self.frames: dict[int, Any] = {}
        #: What no replay could repeat, if there is such a thing.
        self.obstacle: str | None = None
        #: Whether an Operation, or a function, may add to a list that it is given and never reads.
        self.has_loggers = False
        self._seen: dict[object, Any] = {}  # The values keep the ids in the keys taken.
        self._pending: list[partial[None]] = []
        self._objects: list[tuple[Any, _Route]] = []
        self._rootless: dict[str, set[tuple[Steps, Use]]] = {}
        self._members: dict[type, dict[str, Any]] = {}
        self._implied: dict[type, list[str]] = {}
        self._loosen(function, _Route(getattr(function, "__name__", "the function")))
        for name, argument in arguments:
            self._loosen(argument, _Route(name))
        while self._pending and len(self.findings) <= MAX_PLACES:
            self._pending.pop()()
        if len(self.findings) > MAX_PLACES:
            self.obstacle = f"it may read more than {MAX_PLACES:,} Python values"

    def may_write(self) -> bool:
        written = (x.written and (x.read or x.owned) for x in self.containers.values())
        return any(written) or any(finding.written for finding in self.findings.values())

    def _is_new(self, purpose: object, *things: Any) -> bool:
        key = purpose, *map(id, things)
        return key not in self._seen and self._seen.setdefault(key, things) is things

    def _enter(self, function: FunctionType, receiver: Any, route: _Route) -> None:
        if self._is_new("entered", function, receiver):
            self._pending.append(partial(self._scan, function, receiver, route))

    def _scan(self, function: FunctionType, receiver: Any, route: _Route) -> None:
        code, users = function.__code__, is_users(function)
        if hasattr(function, "walks_members"):
            return self._walk_members(receiver, route)
        if not (users or (is_ours(function) and isinstance(receiver, Stateful))):
            for cell in function.__closure__ or ():  # It may wrap a function of the user's.
                if callable(wrapped := held(cell, "cell_contents")) and type(wrapped) is not type:
                    self._loosen(wrapped, route)
            if code.co_flags & CO_VARARGS or isinstance(receiver, Mapping):
                self._loosen(receiver, route)
            return
        accesses = accesses_of(code)
        this = code.co_varnames[0] if code.co_argcount and receiver is not MISSING else None
        if this is None or this in accesses.rebound:
            this = None
            self._loosen(receiver, route)
        self.has_loggers |= users and _appends_to_parameter(accesses, code)
        for root, steps, use in accesses.paths:
            if root is not None and root == (this, False):
                self._follow(receiver, self._with_keys(steps, function), use, route)
            elif not users:
                continue
            elif root is not None and (place := _place_of(root, function)):
                self._arrive(place, self._with_keys(steps, function), use, _Route(root.name))
            else:
                self._add_rootless(self._with_keys(steps, function), use)
        if "super" in code.co_names and this is not None:
            for base in _class_of(receiver).__mro__:
                for name in vars(base).keys() & code.co_names:
                    if isinstance(method := vars(base)[name], FunctionType | property):
                        self._arrive_in_class(Place(base, name), (), Use.READ, route, True)
                        self._bind(method, receiver, (), Use.READ, route)
        if users:
            for name in ("__code__", "__defaults__", "__kwdefaults__"):
                if getattr(function, name):
                    named = _Route(f"{function.__name__}.{name}")
                    self._arrive(Place(function, name), (), Use.READ, named)
            for name in accesses.imports:
                self._loosen(sys.modules.get(name), _Route(name))

    def _with_keys(self, steps: Steps, function: FunctionType) -> Steps:
        """Put in the keys that come from globals and cells, which have guards of their own."""

        def known(variable: Variable) -> Any:
            if variable.name in accesses_of(function.__code__).rebound:
                return ANY
            key = place.get() if (place := _place_of(variable, function)) else MISSING
            return key if type(key) is str else ANY

        return tuple(
            Item(known(step.key)) if type(step) is Item and type(step.key) is Variable else step
            for step in steps
        )

    def _arrive(self, place: Place, steps: Steps, use: Use, route: _Route) -> Any:
        if (finding := self.findings.get(place.identity)) is None:
            finding = Finding(place, route.name, place.get(), route.owned)
            self.findings[place.identity] = finding
        finding.owned |= route.owned
        value = finding.value
        if not steps and use in _WRITES:
            if use is Use.COUNT and not finding.owned and (value is MISSING or type(value) is int):
                return value  # A count of calls, which matters only if something else reads it.
            finding.written = True
            if use is Use.ASSIGN:
                return value
            if isinstance(value, _CONTAINERS):
                steps = ("extend",)
        finding.read = True
        if value is not MISSING and not isinstance(value, PLAIN):
            self._follow(value, steps, use, _Route(route.name, finding, finding.owned))
        return value

    def _follow(self, value: Any, steps: Steps, use: Use, route: _Route) -> None:
        if isinstance(value, np.ndarray | Tensor):
            if steps and route.last and (use in _WRITES or steps[0] == "fill"):
                route.last.written |= steps[0] == "fill" or type(steps[-1]) is Item
            if not steps or steps[0] not in _LAYOUT:
                self._loosen(value, route)
        elif is_random(value) or is_frame(value):
            self._loosen(value, route)
        elif not steps:
            self._loosen(value, route)
            if use is Use.INSPECT or use is Use.ALTER:
                self._every_attribute(value, use, route)
            elif use is Use.ADVANCE and isinstance(value, Iterator):
                self.obstacle = f"it takes values from the iterator `{route.name}`"
        elif isinstance(steps[0], Item):
            self._item(value, steps[0].key, steps[1:], use, route)
        else:
            self._attribute(value, steps[0], steps[1:], use, route)

    def _item(self, holder: Any, key: Any, rest: Steps, use: Use, route: _Route) -> None:
        if isinstance(holder, tuple):
            exact = type(key) is int and -len(holder) <= key < len(holder)
            for item in [holder[key]] if exact else holder:
                self._follow(item, rest, use, route)
            return
        if not isinstance(holder, dict | list) or is_users(type(holder)):
            self._loosen(holder, route)
            self._add_rootless(rest, use)
            if use in _WRITES and not rest:
                self._attribute(holder, "__setitem__", (), Use.READ, route)
        if not isinstance(holder, dict | list):
            return
        keys = [key]
        if isinstance(holder, list) and type(key) is int and key < 0:
            self._container(holder, route).read = True
            keys = [key + len(holder)]
        elif key is ANY or (isinstance(holder, list) and type(key) is not int):
            if use is Use.COUNT and not rest and not route.owned:
                return
            container = self._container(holder, route)
            container.read = True
            container.written |= use in _WRITES and not rest
            if not self._is_new((rest, use), holder):
                return
            keys = list(container.before if isinstance(holder, dict) else range(len(holder)))
        for key in keys:
            named = _Route(f"{route.name}[{key!r}]", None, route.owned)
            self._arrive(Place(holder, key), rest, use, named)

    def _container(self, value: Any, route: _Route) -> Container:
        if id(value) not in self.containers:
            before = dict.copy(value) if isinstance(value, dict) else list(value)
            self.containers[id(value)] = Container(value, route.name, route.owned, before)
        return self.containers[id(value)]

    def _attribute(self, owner: Any, name: str, rest: Steps, use: Use, route: _Route) -> None:
        kind = _class_of(owner)
        self.has_loggers |= issubclass(kind, Operation)
        if isinstance(owner, threading.local):
            self.obstacle = f"each thread has its own `{route.name}.{name}`"
        if owner is sys.modules["parallel_ad"]:  # A first use during the trace would be a change.
            getattr(owner, name, None)
        definition = self._members_of(kind).get(name, MISSING)
        named = _Route(f"{route.name}.{name}", None, route.owned or issubclass(kind, Stateful))
        if isinstance(owner, _CONTAINERS) and hasattr(definition, "__objclass__"):
            return self._container_method(owner, name, rest, use, route)
        if name == "__dict__" and (attributes := _attributes_of(owner)) is not None:
            return self._follow(attributes, rest, use, named)
        if name == "__class__":
            return self._follow(kind, rest, use, route)
        is_instance = not isinstance(owner, type | _Instance)
        if isinstance(owner, tuple) and name in getattr(owner, "_fields", ()) and is_instance:
            return self._follow(getattr(owner, name), rest, use, route)
        if isinstance(definition, MemberDescriptorType | GetSetDescriptorType) and is_instance:
            if isinstance(definition, MemberDescriptorType):
                self._arrive(Place(owner, name), rest, use, named)
            return self._add_rootless(rest, use)
        attributes = None if isinstance(definition, property) else _attributes_of(owner)
        if attributes is not None:
            value = self._arrive(Place(attributes, name), rest, use, named)
            if isinstance(owner, Stateful):
                self.findings[id(attributes), name].module = owner
            if value is not MISSING or (use is Use.ASSIGN and not rest):
                return
        # Through an instance, an assignment never reaches the class.
        class_use = use if rest or isinstance(owner, type) or use not in _WRITES else Use.READ
        bindable = hasattr(type(definition), "__get__")
        if self._is_new((name, rest, class_use), kind):
            for base in kind.__mro__:
                if not base.__flags__ & _IMMUTABLE_TYPE:
                    path = ((), Use.READ) if bindable else (rest, class_use)
                    self._arrive_in_class(Place(base, name), *path, named, bindable)
                if name in vars(base) or (class_use in _WRITES and not rest):
                    break
        if bindable:
            self._bind(definition, owner, rest, use, route)
        elif definition is MISSING and is_instance and "__getattr__" in self._members_of(kind):
            self._bind(self._members_of(kind)["__getattr__"], owner, rest, use, route)
            self._loosen(owner, route)

    def _arrive_in_class(
        self, place: Place, steps: Steps, use: Use, route: _Route, is_method: bool
    ) -> None:
        if is_method:  # It is followed with its receiver, which says more.
            finding = Finding(place, route.name, place.get(), False, read=True)
            self.findings.setdefault(place.identity, finding)
        else:
            self._arrive(place, steps, use, route)

    def _bind(self, definition: Any, owner: Any, rest: Steps, use: Use, route: _Route) -> None:
        """Follow a class's method or property, as found through `owner`."""
        self._add_rootless(rest, use)
        if isinstance(definition, property):
            for accessor in (definition.fget, definition.fset if use in _WRITES else None):
                self._bind(accessor, owner, (), use, route)
        elif isinstance(definition, cached_property):
            self._bind(definition.func, owner, (), use, route)
        elif isinstance(definition, classmethod):
            self._loosen(MethodType(definition.__func__, _class_of(owner)), route)
        elif isinstance(definition, staticmethod):
            self._loosen(definition.__func__, route)
        elif isinstance(definition, FunctionType):
            self._enter(definition, MISSING if isinstance(owner, type) else owner, route)
        elif definition is not None and not hasattr(definition, "__objclass__"):
            self._loosen(definition, route)
            self._loosen(owner, route)

    def _container_method(
        self, container: Any, name: str, rest: Steps, use: Use, route: _Route
    ) -> None:
        if name == "get" and rest and isinstance(rest[0], Item):
            return self._item(container, rest[0].key, (), Use.READ, route)
        if name in _CHANGING:
            self._container(container, route).written = True
        if name not in _ADDING:
            self._loosen(container, route)

    def _every_attribute(self, owner: Any, use: Use, route: _Route) -> None:
        each = Use.UPDATE if use is Use.ALTER else Use.READ
        if (attributes := _attributes_of(owner)) is not None:
            owned = route.owned or isinstance(owner, Stateful)
            container = self._container(attributes, route._replace(owned=owned))
            container.read = True
            container.written |= use is Use.ALTER
            for name in container.before:
                self._attribute(owner, name, (), each, route)
        if is_users(kind := _class_of(owner)):
            for base in filter(is_users, kind.__mro__):
                for name in [name for name in vars(base) if not name.startswith("__")]:
                    self._attribute(owner, name, (), Use.READ, route)

    def _walk_members(self, holder: Any, route: _Route) -> None:
        """For `parameters()` and its like, which pass over counters and histories."""
        if not self._is_new("walked", holder):
            return
        is_module = isinstance(holder, Stateful)
        members = vars(holder) if is_module else holder
        if is_module:
            self._loosen(holder, route)
        if not isinstance(members, tuple):
            self._container(members, route).read = True
        for key, member in list(
            members.items() if isinstance(members, dict) else enumerate(members)
        ):
            if member is None or _holds_state(member):
                named = _Route(f"{route.name}.{key}", None, True)
                if not isinstance(members, tuple):
                    self._arrive(Place(members, key), ("shape",), Use.READ, named)
                if isinstance(member, Stateful | dict | list | tuple):
                    self._pending.append(partial(self._walk_members, member, named))

    def _loosen(self, value: Any, route: _Route) -> None:
        if value is MISSING or isinstance(value, (*PLAIN, Tensor)):
            return
        if isinstance(value, np.ndarray) or is_random(value):
            found = self.arrays if isinstance(value, np.ndarray) else self.generators
            found.setdefault(id(value), Reached(value, route.name)).holders.add(route.last)
        elif is_frame(value):
            self.frames[id(value)] = value
        elif self._is_new("loose", value, route.last if isinstance(value, tuple) else None):
            self._pending.append(partial(self._open, value, route))

    def _open(self, value: Any, route: _Route) -> None:
        if isinstance(value, FunctionType):
            return self._enter(value, MISSING, route)
        if isinstance(value, MethodType):
            receiver = value.__self__
            if isinstance(value.__func__, FunctionType):
                return self._enter(value.__func__, receiver, _Route(_class_of(receiver).__name__))
            return self._bind(value.__func__, receiver, (), Use.READ, route)
        if isinstance(value, partial):
            self._loosen(value.func, _Route(route.name))
            self._loosen(value.keywords, _Route(f"{route.name}.keywords"))
            self._arrive(Place(value, "args"), (), Use.READ, _Route(f"{route.name}.args"))
            return None
        if isinstance(value, type):
            if is_users(value) and not issubclass(value, Operation):  # Whose methods replays call.
                self._loosen(_Instance(value), route)
                self._attribute(_Instance(value), "__init__", (), Use.READ, route)
            return
        if isinstance(value, dict | list | tuple) and not isinstance(value, _Instance):
            self._each_item(value, route)
        elif isinstance(value, set | deque):
            self._container(value, route).read = True
            for member in list(value):
                self._loosen(member, _Route(route.name))
        elif isinstance(value, BuiltinMethodType) and isinstance(value.__self__, _CONTAINERS):
            self._container_method(value.__self__, value.__name__, (), Use.READ, _Route(route.name))
        if type(value) not in (dict, list, tuple):
            self._open_object(value, route._replace(last=None))

    def _each_item(self, container: Any, route: _Route) -> None:
        if isinstance(container, tuple):
            for item in container:
                self._loosen(item, route)
        else:
            self._item(container, ANY, (), Use.READ, route)

    def _open_object(self, value: Any, route: _Route) -> None:
        kind, attributes = _class_of(value), _attributes_of(value) or {}
        members = self._members_of(kind)
        if is_users(kind) or issubclass(kind, Stateful):
            for name in self._implied_methods(kind):
                self._attribute(value, name, (), Use.READ, route)
        elif callable(value):  # Such as a compiled or cached function.
            self._loosen(attributes.get("__wrapped__"), route)
        # Our own containers look up only their layers, which `_attribute` follows.
        hook = members.get("__getattr__")
        looks_up = hook is not None and not (isinstance(hook, FunctionType) and is_ours(hook))
        if looks_up or (isinstance(value, Mapping) and not isinstance(value, dict)):
            self._every_attribute(value, Use.INSPECT, route)
        self._objects.append((value, route))
        for name, paths in list(self._rootless.items()):
            for steps, use in list(paths):
                self._try(value, name, steps, use, route)

    def _add_rootless(self, steps: Steps, use: Use) -> None:
        while steps and isinstance(steps[0], Item):  # The items of a loose container are loose.
            steps = steps[1:]
        if not steps:
            if use is Use.INSPECT or use is Use.ALTER:
                steps = ("",)
            else:
                return
        name, rest = str(steps[0]), steps[1:]
        if (rest, use) not in (paths := self._rootless.setdefault(name, set())):
            paths.add((rest, use))
            for value, route in list(self._objects):
                self._try(value, name, rest, use, route)

    def _try(self, value: Any, name: str, rest: Steps, use: Use, route: _Route) -> None:
        kind = _class_of(value)
        if not name:
            if not isinstance(value, ModuleType):
                self._pending.append(partial(self._every_attribute, value, use, route))
        elif (
            name in (_attributes_of(value) or ())
            or name in self._members_of(kind)
            or (not rest and use in (*_WRITES, Use.PROBE) and not isinstance(value, ModuleType))
        ):
            self._pending.append(partial(self._attribute, value, name, rest, use, route))

    def _implied_methods(self, kind: type) -> list[str]:
        if kind not in self._implied:
            self._implied[kind] = [
                name
                for name, member in self._members_of(kind).items()
                if name.endswith("__")
                and name not in _NOT_IMPLIED
                and _is_written_in_python(member)
            ]
        return self._implied[kind]

    def _members_of(self, kind: type) -> dict[str, Any]:
        if (members := self._members.get(kind)) is None:
            members = self._members[kind] = {}
            for base in reversed(kind.__mro__):
                members.update(vars(base))
        return members


def _place_of(variable: Variable, function: FunctionType) -> Place | None:
    if variable.is_global:
        name, scope = variable.name, function.__globals__
        is_builtin = name not in scope and name in getattr(function, "__builtins__", ())
        return None if is_builtin else Place(scope, name)
    if variable.name not in (names := function.__code__.co_freevars):
        return None
    return Place((function.__closure__ or ())[names.index(variable.name)], "cell_contents")


def _appends_to_parameter(accesses: Accesses, code: CodeType) -> bool:
    uses: dict[str, set[Step | None]] = {}
    for root, steps, _ in accesses.paths:
        if root and not root.is_global and root.name in code.co_varnames[: code.co_argcount]:
            uses.setdefault(root.name, set()).add(steps[0] if steps else None)
    return any(first_steps <= _ADDING for first_steps in uses.values())


def _class_of(owner: Any) -> type:
    return (
        owner.kind
        if type(owner) is _Instance
        else owner
        if isinstance(owner, type)
        else type(owner)
    )


def _attributes_of(owner: Any) -> dict[str, Any] | None:
    if isinstance(owner, type) or not type(owner).__dictoffset__:
        return None
    attributes: dict[str, Any] = object.__getattribute__(owner, "__dict__")
    return attributes


def _is_written_in_python(member: Any) -> bool:
    return isinstance(member, FunctionType) or hasattr(member, "__wrapped__")


def _holds_state(value: Any, depth: int = 3) -> bool:
    if isinstance(value, dict | list | tuple):
        members = list(value.values() if isinstance(value, dict) else value)
        return depth > 0 and any(_holds_state(member, depth - 1) for member in members)
    return isinstance(value, Stateful) or (isinstance(value, Tensor) and type(value) is not Tensor)
