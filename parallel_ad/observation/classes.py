"""How the instances of a class keep their state, and so whether all of it can be seen."""

import collections
import datetime
import enum
import functools
import logging
import operator
import re
import sys
import types
from typing import Any

import numpy as np

from parallel_ad.core.introspection import cached_by_identity
from parallel_ad.core.tensor import Tensor
from parallel_ad.observation.records import CONTAINERS, PLAIN, namespace_of
from parallel_ad.observation.trust import is_ours, is_trusted
from parallel_ad.stand_ins.arrays import TracedFloat
from parallel_ad.stand_ins.containers import ContainerView

C_METHODS = (types.WrapperDescriptorType, types.MethodDescriptorType)
_ITEM = type(vars(collections.namedtuple("Pair", "first")).get("first"))
#: The C classes whose whole state can be read, each with its fields that refer to other objects.
FIELDS: dict[type, tuple[str, ...]] = {
    **dict.fromkeys((*PLAIN, *CONTAINERS, *C_METHODS, object, tuple, frozenset, _ITEM), ()),
    **dict.fromkeys((types.SimpleNamespace, types.MappingProxyType, re.Pattern, np.ndarray), ()),
    **dict.fromkeys((types.GetSetDescriptorType, types.MemberDescriptorType, np.ufunc), ()),
    **dict.fromkeys((types.ClassMethodDescriptorType, types.GenericAlias, types.UnionType), ()),
    **dict.fromkeys((operator.itemgetter, operator.attrgetter, datetime.timedelta), ()),
    **dict.fromkeys((type(sys.float_info), type(sys.version_info)), ()),
    collections.defaultdict: ("default_factory",),
    functools.partial: ("func", "args", "keywords"),
    types.MethodType: ("__func__", "__self__"),
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
    type(np.sum): ("_implementation",),
}
# Their state needs no guard: every replay reads it afresh, or it cannot affect a result.
OPAQUE = (Tensor, TracedFloat, logging.Logger, logging.LoggerAdapter, np.dtype, np.finfo, np.iinfo)
# Their `__dict__` holds only names and documentation.
_ONLY_NAMED = (np.ufunc, type(np.sum), staticmethod, classmethod)


def home_of(kind: type) -> str:
    module = type.__dict__["__module__"].__get__(kind)
    return module if type(module) is str else ""


def _is_in(kind: type, package: str) -> bool:
    """A public class gives its package as its module, so no more than that can be tested."""
    return f"{home_of(kind)}.".startswith(f"parallel_ad.{package}.")


def _is_opaque(kind: type) -> bool:
    if _is_in(kind, "optim"):
        return kind.__name__ != "Slot"
    return kind is ContainerView or _is_in(kind, "ops.patterns") or _is_in(kind, "engine.tape")


def _is_trusted(kind: type) -> bool:
    """The module alone proves nothing: `types` and `abc` give theirs to the classes they make."""
    home = home_of(kind)
    if is_ours(home) or _is_native(kind):
        return is_trusted(home) or kind in (*CONTAINERS, collections.defaultdict)
    return is_trusted(home) and getattr(sys.modules.get(home), kind.__name__, None) is kind


def _is_native(kind: type) -> bool:
    return not kind.__flags__ & 1 << 9 or any(  # Py_TPFLAGS_HEAPTYPE
        (type(x) in C_METHODS and x.__objclass__ is kind)
        or (type(x) is types.BuiltinFunctionType and x.__self__ is kind)
        for x in list(namespace_of(kind).values())
    )


class ClassLayout:
    """How to read a class's instances. It holds no user's class, so its cache keeps none alive."""

    def __init__(self, kind: type) -> None:
        bases, home = kind.__mro__, home_of(kind)
        self.is_native = _is_native(kind)
        self.is_trusted = _is_trusted(kind)
        natives = [base for base in bases if _is_native(base) and home_of(base) != "typing"]
        #: The class in C that it is built on.
        self.base: Any = natives[0]
        self.is_opaque = issubclass(kind, OPAQUE) or any(map(_is_opaque, bases))
        is_storage = _is_in(kind, "storage") or (is_ours(home) and kind.__name__ == "DataLoader")
        self.is_hidden = not self.is_opaque and (self.base not in FIELDS or is_storage)
        #: Whether trusted code, which is not watched, made its attributes and may read any.
        self.is_whole = not self.is_opaque and any(
            _is_trusted(base) and (base is kind or "__init__" in namespace_of(base))
            for base in bases
            if base not in natives and home_of(base) != "typing"
        )
        self.is_group = kind.__name__ == "Group" and _is_in(kind, "optim")
        self.is_schedule = any(x.__name__ == "Schedule" and _is_in(x, "optim") for x in bases)
        self.has_dict = bool(kind.__dictoffset__) and kind not in _ONLY_NAMED
        #: The names of the slots, each with the place in the MRO of the class that has it.
        self.slots = {
            name: k
            for k, base in enumerate(bases)
            if base not in natives and not (self.is_opaque and _is_trusted(base))
            for name, x in list(namespace_of(base).items())
            if type(x) is types.MemberDescriptorType
        }
        if kind is types.FunctionType:
            self.slots = dict.fromkeys(("__name__", "__qualname__", "__doc__"), 0)
        elif self.base is np.ndarray:
            self.slots["base"] = bases.index(np.ndarray)
        #: The attributes for which our base classes have defaults, and which they therefore read.
        self.defaults = frozenset(
            name
            for base in bases
            if is_ours(home_of(base)) and not self.is_opaque
            for name, x in list(namespace_of(base).items())
            if not name.startswith("__") and not hasattr(type(x), "__get__")
        ) | ({"_member_map_", "_value_"} if issubclass(kind, enum.Enum) else set())


layout_of = cached_by_identity(ClassLayout)
