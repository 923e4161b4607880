"""Dataclass instances as containers: their attributes, copies with others, and views of them.

Attributes are read and written where they are stored, so none of the class's code runs.
"""

import dataclasses
from collections.abc import Callable, Iterable
from functools import cached_property
from types import MemberDescriptorType
from typing import Any

from parallel_ad.core.introspection import cached_by_identity
from parallel_ad.core.tensor import not_replayed
from parallel_ad.stand_ins.containers import ContainerView, real_item

_ABSENT: Any = object()
# A Module has Parameters, hooks and modes that belong to one object. So does what has a finalizer.
_OF_ONE_OBJECT = "named_parameters", "__del__"
# What a view does itself, or what only concerns making classes and instances.
_NOT_FORWARDED = frozenset(
    f"__{name}__"
    for name in (
        *("new", "init", "init_subclass", "subclasshook", "class_getitem", "class"),
        *("getattribute", "getattr", "setattr", "delattr", "annotate_func"),
    )
)


def _of_class(kind: type, name: str) -> Any:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), _ABSENT)


class _Layout:
    """Where a dataclass keeps what. It holds no class, so its cache keeps none alive."""

    def __init__(self, kind: type) -> None:
        fields = dataclasses.fields(kind)
        members = {name: _of_class(kind, name) for base in kind.__mro__ for name in vars(base)}
        self.slots = tuple([k for k, x in members.items() if type(x) is MemberDescriptorType])
        self.fields = tuple([x.name for x in fields])
        self.static = frozenset([x.name for x in fields if x.metadata.get("static")])
        #: The fields that the class supplies until they are assigned, as with `init=False`.
        self.inherited = tuple([x.name for x in fields if members.get(x.name) is x.default])
        self.cached = frozenset([k for k, x in members.items() if type(x) is cached_property])
        self.is_container = (
            members.keys().isdisjoint(_OF_ONE_OBJECT)
            and members["__getattribute__"] is object.__getattribute__
        )
        try:
            self.is_container = self.is_container and object.__new__(kind) is not None
        except TypeError:  # It is built on a class in C, whose state is not in its attributes.
            self.is_container = False


layout_of = cached_by_identity(_Layout)


def is_instance(value: object) -> bool:
    """Whether it is a dataclass that can be taken apart and made again, or a view of one."""
    kind = type(value)
    if issubclass(kind, InstanceView):
        return True
    return hasattr(kind, "__dataclass_fields__") and layout_of(kind).is_container


def attributes_of(instance: Any) -> dict[str, Any]:
    if issubclass(type(instance), InstanceView):
        return {k: instance._show(x) for k, x in attributes_of(instance._original).items()}
    kind = type(instance)
    found = dict(vars(instance)) if kind.__dictoffset__ else {}
    for name in layout_of(kind).slots:
        try:
            found[name] = object.__getattribute__(instance, name)
        except AttributeError:  # It has not been assigned.
            continue
    return found


def instance_with(kind: type, attributes: Iterable[tuple[str, Any]]) -> Any:
    instance: object = object.__new__(kind)
    slots = layout_of(kind).slots
    for name, value in attributes:
        if name in slots:
            object.__setattr__(instance, name, value)
        else:
            vars(instance)[name] = value
    return instance


class InstanceView(ContainerView):
    """Shows stand-ins for an argument's arrays. Its methods get the view as `self`."""

    def __getattribute__(self, name: str) -> Any:
        if name in ("_original", "_shown", "_show", "_kind", "__class__"):
            return object.__getattribute__(self, name)
        kind, original = self._kind, self._original
        if name == "__dict__":
            not_replayed("uses the `__dict__` of a dataclass among its arguments")
            return vars(original)
        member = _of_class(kind, name)
        is_managed = hasattr(type(member), "__set__") and name not in layout_of(kind).slots
        if not is_managed and name in (attributes := attributes_of(original)):
            return self._show(attributes[name])
        if member is _ABSENT and (fallback := _of_class(kind, "__getattr__")) is not _ABSENT:
            return fallback(self, name)
        if member is _ABSENT or name in layout_of(kind).slots:
            return getattr(original, name)
        if name == "__reduce_ex__":  # So that a copy holds the stand-ins.
            return instance_with(kind, attributes_of(self).items()).__reduce_ex__
        if member is vars(object).get(name, _ABSENT):
            not_replayed("uses the identity of a dataclass among its arguments")
            return lambda *args: getattr(original, name)(*map(real_item, args))
        return member.__get__(self, kind) if hasattr(type(member), "__get__") else member

    def __setattr__(self, name: str, value: object) -> None:
        not_replayed("changes a container among its arguments")
        setattr(self._original, name, real_item(value))

    def __delattr__(self, name: str) -> None:
        not_replayed("changes a container among its arguments")
        delattr(self._original, name)


class _ViewClass(type):
    def __getattr__(cls, name: str) -> Any:
        """For `type(self).CONSTANT`, and for what `dataclasses` asks of a class."""
        return getattr(cls._kind, name)


def _forwarding(name: str) -> Callable[..., Any]:
    return lambda self, /, *args, **options: getattr(self, name)(*args, **options)


def _slot(name: str) -> property:
    """`object.__setattr__` finds this, and so writes to the original."""
    return property(None, lambda self, x: object.__setattr__(self._original, name, real_item(x)))


def _view_class(kind: type) -> type:
    """Python looks special methods up on the type, so it must have just those that `kind` has."""
    names = {name for base in kind.__mro__ for name in vars(base) if name.startswith("__")}
    members = {name: _of_class(kind, name) for name in names - _NOT_FORWARDED}
    own: dict[str, Any] = {name: _forwarding(name) for name, x in members.items() if callable(x)}
    own |= {name: None for name in ("__hash__", "__array_ufunc__") if members.get(name, 0) is None}
    own |= {name: _slot(name) for name in layout_of(kind).slots}
    own |= {"_kind": kind, "__slots__": ("_original", "_shown"), "__module__": __name__}
    return _ViewClass(kind.__name__, (InstanceView,), own)


# A view's class holds the dataclass, so only the last few are kept.
_VIEW_CLASSES: dict[int, type] = {}
_MOST_VIEW_CLASSES = 256


def instance_view(original: object, shown: dict[int, Any]) -> InstanceView:
    kind = type(original)
    if (view_class := _VIEW_CLASSES.get(id(kind))) is None:
        if len(_VIEW_CLASSES) >= _MOST_VIEW_CLASSES:
            _VIEW_CLASSES.clear()
        view_class = _VIEW_CLASSES[id(kind)] = _view_class(kind)
    view: InstanceView = object.__new__(view_class)
    object.__setattr__(view, "_original", original)
    object.__setattr__(view, "_shown", shown)
    if kind.__dictoffset__:  # Shared, so that `object.__setattr__` writes to the original.
        object.__setattr__(view, "__dict__", vars(original))
    return view
