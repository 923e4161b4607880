"""Learns how a pure call depends on its float arguments, so that a replay can take other floats.

The call is repeated with stand-ins for them, and without its effects and draws. If that does just
what the real call did, the stand-ins have shown which of its constants come from those floats.
"""

import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any, NoReturn

import numpy as np

from parallel_ad.arrays import Array, DType
from parallel_ad.compiler.following.follower import Following
from parallel_ad.compiler.following.journal import Journal
from parallel_ad.compiler.following.recordings import Recordings
from parallel_ad.compiler.following.running import follow
from parallel_ad.compiler.programs.containers import (
    Test,
    flatten_call,
    in_arguments,
    is_container,
    replaced,
)
from parallel_ad.compiler.replaying import traced_math
from parallel_ad.compiler.replaying.formulas import Abandoned, Derivation, FloatStandIn, Formulas
from parallel_ad.compiler.replaying.signatures import CallSignature
from parallel_ad.core.operation import Operation
from parallel_ad.core.pending import Cell, Pending
from parallel_ad.ir.graph import Settings
from parallel_ad.observation import Observation, speculate
from parallel_ad.runtime.signals import raise_if_signalled

_SUM_IS_COMPENSATED = sys.version_info >= (3, 12)


class _Rehearsal(Following):
    """It keeps to the paths that are known, so no stand-in gets into a recording."""

    rehearsal = True

    def __init__(self, recordings: Recordings, journal: Journal, formulas: Formulas) -> None:
        super().__init__(recordings, journal, False)
        self.formulas = formulas
        #: The Cells that come from formulas, each with the place of its formula.
        self.derived: dict[Cell, int] = {}
        # The scalars of the current operation that have not become inputs, with their places.
        self._literals: list[tuple[Any, int]] = []

    def note_obstacle(self, why: str) -> NoReturn:
        self.formulas.abandon(f"{why}, given a float that varies")

    def may_record(self) -> NoReturn:
        self.formulas.abandon("needs the value of a float that varies")

    def own(self, value: Any) -> Pending:
        if type(value) is not FloatStandIn:
            return super().own(value)
        tensor = super().own(np.asarray(value._value))
        self.derived[tensor._cell] = value._place
        return tensor

    def apply(self, operation: Operation, inputs: Sequence[Any], settings: Settings) -> Any:
        self._literals, outer = [], self._literals
        result = self.apply_in_python(operation, self._real(inputs, range(len(inputs))), settings)
        for _, place in self._literals:
            self.formulas.pin(place)
        self._literals = outer
        return result

    def scalar_operand(self, operation: Operation, operands: Sequence[Any], position: int) -> Any:
        result = super().scalar_operand(operation, self._real(operands, [position]), position)
        if (place := self._taken(result)) is not None:
            self.formulas.pin(place)
        return result

    def _real(self, operands: Sequence[Any], used: Sequence[int]) -> list[Any]:
        real = [x._value if type(x) is FloatStandIn else x for x in operands]
        for k in used:
            if type(x := operands[k]) is FloatStandIn and type(real[k]) is np.ndarray:
                real[k] = self.own(x)
            elif type(x) is FloatStandIn:
                # An object of its own, since the function may also reach the caller's.
                real[k] = type(real[k])(np.asarray(real[k])[()])
                self._literals.append((real[k], x._place))
        return real

    def _taken(self, scalar: Any) -> int | None:
        for k, (x, place) in enumerate(self._literals):
            if x is scalar:
                del self._literals[k]
                return place
        return None

    def scalar_input(self, scalar: Any, array: Array) -> Cell:
        cell = super().scalar_input(scalar, array)
        if (place := self._taken(scalar)) is not None:
            self.derived[cell] = place
        return cell

    def note_equal(self, scalar: Any, earlier: Cell) -> None:
        if (place := self._taken(scalar)) != (first := self.derived.get(earlier)):
            places = [self.formulas.place_of(scalar) if k is None else k for k in (place, first)]
            self.formulas.require_same(*places)


def rehearse(
    function: Callable[..., Any],
    given: tuple[tuple[Any, ...], dict[str, Any]],
    signature: CallSignature,
    real: Following,
    seen: Observation,
) -> Derivation:
    """Make the journal of the real call take the floats that `signature` leaves open.

    If that cannot be done, this raises Abandoned, and the journal is as it was.
    """
    journal = real.journal
    assert journal is not None
    if seen.catches or seen.tests_identity:
        raise Abandoned("could tell a float that varies from a stand-in")
    if seen.prints or journal.calls_users:
        raise Abandoned("has floats that vary, and a print or an Operation not to be repeated")
    if any(map(seen.reached, (math, *traced_math.FUNCTIONS))):
        function = traced_math.with_traced_math(function, {})
    formulas = Formulas(signature.arguments, _SUM_IS_COMPENSATED and seen.reached(sum))
    call = _Rehearsal(real.recordings, rehearsed := Journal(signature.tensors()), formulas)
    returned: dict[int, int] = {}

    def stand_in(position: int, x: Any) -> Any:
        return FloatStandIn(formulas, position) if signature.key[2 + position] is float else x

    def real_result(position: int, y: Any) -> Any:
        if type(y) is not FloatStandIn or type(y._value) is np.ndarray:
            return call.own(y) if type(y) is FloatStandIn else y
        returned[position] = y._place
        return y._value

    def run(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = _each_leaf((args, kwargs), stand_in, in_arguments)
        # As roots, the dataclasses that hold stand-ins are watched for writes.
        copies: list[Any] = []
        flatten_call(args, kwargs, copies)
        roots = [function, *signature.objects(), *copies]
        result = speculate(partial(function, *args, **kwargs), roots)[0]
        return _each_leaf(result, real_result, is_container)

    try:
        follow(call, run, given, signature.arguments)
    except Exception as error:
        raise_if_signalled(error)
        formulas.obstacle = formulas.obstacle or f"raised {type(error).__name__} in a rehearsal"
    finally:
        derived, call.derived = call.derived, {}
        call.forget()
    if not seen.guards(lambda: None).hold():
        raise Abandoned("reads what another thread has changed")
    if formulas.obstacle:
        raise Abandoned(formulas.obstacle)
    # A stand-in that is still alive is held by something that a replay would use, as an effect is.
    if formulas.alive or rehearsed.fingerprint() != journal.fingerprint():
        raise Abandoned("needs the value of a float that varies")

    casts: dict[tuple[int, DType], int] = {}
    places = {}
    for cell, place in derived.items():
        value = formulas.values[place]
        if not (type(value) is np.ndarray or (type(value) is float and cell.dtype == np.float64)):
            place = casts.setdefault((place, cell.dtype), len(formulas.values) + len(casts))
        places[cell.number] = place
    journal.take_from_arguments(places, returned)
    return formulas.derivation(list(casts))


def _each_leaf(tree: Any, replace: Callable[[int, Any], Any], test: Test) -> Any:
    positions = count()
    return replaced(tree, lambda leaf: replace(next(positions), leaf), test=test)
