"""Which attributes code could take from a module, so that `lib.random` is not `numpy.random`."""

from collections import defaultdict
from collections.abc import Iterable


class Receivers:
    """Attributes by the variable of a closure that they are taken from, or "" for anything else.

    A variable that the code itself binds may hold anything too. Modules go by their ids.
    """

    def __init__(self) -> None:
        self._taken = defaultdict[object, set[str]](set)
        self._bound: set[object] = {""}
        self._held = defaultdict[str, set[int]](set)
        # The attributes that may be taken from any module, and those of them that are not yet due.
        self._loose, self._fresh = set[str](), set[str]()
        self._due = defaultdict[int, set[str]](set)

    def hold(self, variable: str, module: int) -> None:
        if module not in self._held[""]:
            self._held[""].add(module)
            self._due[module] |= self._loose
        if module not in self._held[variable]:
            self._held[variable].add(module)
            self._due[module] |= self._taken[variable]

    def bind(self, variables: Iterable[object]) -> None:
        for variable in set(variables) - self._bound:
            self._bound.add(variable)
            self.take("", self._taken[variable])

    def take(self, variable: str, attributes: Iterable[str]) -> None:
        new = set(attributes) - self._loose
        if variable in self._bound:
            self._loose |= new
            self._fresh |= new
            return
        self._taken[variable] |= new
        for module in self._held[variable]:
            self._due[module] |= new

    def news(self) -> list[tuple[int, set[str]]]:
        """The modules from which code could take more than at the last call, with those names."""
        fresh, self._fresh = self._fresh, set()
        found = [*self._due.items(), *[(x, fresh) for x in (self._held[""] if fresh else ())]]
        self._due.clear()
        return found
