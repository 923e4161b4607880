"""Which places to lift into a trace's inputs, so that a new value in them needs no new trace."""

import threading
from collections.abc import Collection, Hashable, Iterator, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from parallel_ad.compiler.cache import draws
from parallel_ad.compiler.cache.origins import is_users
from parallel_ad.compiler.cache.places import PLAIN, Identity, Place
from parallel_ad.compiler.cache.signatures import Identical, describe
from parallel_ad.compiler.cache.survey import Finding, Survey
from parallel_ad.graph import trees
from parallel_ad.graph.node import Leaf
from parallel_ad.graph.tensor import Tensor
from parallel_ad.graph.views import Follower

#: Comparing this many bytes of arrays at each call takes about two microseconds.
_CHEAP_BYTES = 64 * 1024
#: A larger int is no counter, and its arithmetic might not fit in 64 bits.
_LARGEST_COUNT = 2**31
Key = tuple[Hashable, ...]


class Ambition(Enum):
    """How much to lift, in the order of trying. Code that needs real values fails on stand-ins."""

    USUAL = auto()  # What is written, what has changed before, and what is dear to compare.
    ALL_ARRAYS = auto()  # Also arrays that may be written by another name, or indexed by a draw.
    LEAST = auto()  # Only generators, and the arrays that are written.


class Choice(NamedTuple):
    #: Places whose values each call passes as further arguments.
    inputs: frozenset[Identity] = frozenset()
    #: Places whose arrays are read where they lie, even by NumPy calls on them alone.
    live: frozenset[Identity] = frozenset()
    #: The ids of the lists and dicts inside the inputs. The function is given copies of these.
    copied: frozenset[int] = frozenset()


class Input(NamedTuple):
    place: Place
    name: str
    #: Whether the function writes it. Then an int is an input too, and so are the items of a list.
    is_state: bool


def choose(survey: Survey, changed: Collection[Identity], ambition: Ambition) -> Choice:
    # Another thread that merely reads a place must never find a stand-in there.
    may_add = ambition is not Ambition.LEAST and is_only_thread()
    inputs = {x for generator in survey.generators.values() for x in generator.holders if x}
    for identity, finding in survey.findings.items():
        if finding.read and (finding.written or (may_add and identity in changed)):
            leaves, _ = leaves_of(finding.value, finding.written)
            numbers = any(map(_is_real, leaves)) or (finding.written and _is_count(finding.value))
            if any(map(is_array, leaves)) or (numbers and ambition is not Ambition.LEAST):
                inputs.add(finding)
    live: set[Finding] = set()
    dear = sum(array.value.nbytes for array in survey.arrays.values()) > _CHEAP_BYTES
    for key, array in survey.arrays.items():
        for finding in filter(None, array.holders) if may_add and is_array(array.value) else ():
            suspect = ambition is Ambition.ALL_ARRAYS and (
                finding.owned or inputs or survey.generators
            )
            if dear or suspect or (key, ...) in changed:
                live.add(finding)
    copied = frozenset(key for x in inputs if x.written for key in _containers_in(x.value))

    def identities(findings: set[Finding]) -> frozenset[Identity]:
        return frozenset(x.place.identity for x in findings if id(x.place.holder) not in copied)

    return Choice(identities(inputs), identities(live - inputs), copied)


def gather(inputs: Sequence[Input], arguments: list[Any]) -> tuple[list[int], list[Key]]:
    """Append the inputs' values to `arguments`. Returns the traced positions, and their keys."""
    traced: list[int] = []
    keys: list[Key] = []
    for place, _, is_state in inputs:
        leaves, structure = leaves_of(place.get(), is_state)
        key = [structure]
        for leaf in leaves:
            entry: Hashable
            if is_state and structure is None and type(leaf) is int and _is_count(leaf):
                entry, is_input = int, True
            elif is_array(leaf) or isinstance(leaf, PLAIN) or draws.is_random(leaf):
                entry, is_input = describe(leaf)
            else:
                entry, is_input = Identical(id(leaf)), False
            if is_input:
                traced.append(len(arguments))
            key.append(entry)
            arguments.append(leaf)
        keys.append(tuple(key))
    return traced, keys


def leaves_of(value: Any, is_state: bool) -> tuple[list[Any], trees.Structure]:
    if is_state:
        return trees.flatten(value)
    if type(value) is not tuple and not hasattr(type(value), "_fields"):
        return [value], None
    parts = [leaves_of(part, False) for part in value]
    children = tuple(structure for _, structure in parts)
    kind: Any = type(value)
    return [leaf for leaves, _ in parts for leaf in leaves], (kind, None, children)


def is_array(value: Any) -> bool:
    """An array or a Tensor that only its values matter of, unlike a Parameter."""
    if issubclass(type(value), Tensor):
        return type(value) is not Follower and not isinstance(value._node, Leaf)
    return type(value) is np.ndarray and value.dtype.kind in "biufc"


def is_only_thread() -> bool:
    """Our helpers do not count, nor do those that such packages as Jupyter and tqdm keep."""

    def may_run_users_code(thread: threading.Thread) -> bool:
        if thread.name.startswith(("parallel_ad_", "IOPub")):
            return False
        return type(thread).__module__ == "threading" or is_users(type(thread))

    others = set(threading.enumerate()) - {threading.current_thread()}
    return not any(map(may_run_users_code, others))


def _is_real(value: Any) -> bool:
    return type(value) in (float, complex) or isinstance(value, np.inexact)


def _is_count(value: Any) -> bool:
    return (type(value) is int or isinstance(value, np.integer)) and abs(
        int(value)
    ) < _LARGEST_COUNT


def _containers_in(value: Any) -> Iterator[int]:
    if isinstance(value, dict | list | tuple):
        yield id(value)
        for part in value.values() if isinstance(value, dict) else value:
            yield from _containers_in(part)
