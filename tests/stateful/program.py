"""A program as a tree of statements, and as source."""

import re
from dataclasses import dataclass
from textwrap import indent

from stateful.state import DEFINITIONS
from stateful.statements import CALLS, FRAMES

_DEFINITIONS = {
    re.search(r"(?:class|def) (\w+)", text)[1]: text for text in DEFINITIONS.strip().split("\n\n")
}
_MODULES = (
    "array collections contextlib contextvars dataclasses functools io itertools math operator os "
    "queue random threading types typing weakref"
)
_IMPORTS = """\
from concurrent.futures import ThreadPoolExecutor
import numpy as np, parallel_ad as pad
from parallel_ad import nn"""


@dataclass(frozen=True)
class Variable:
    kind: str
    name: str
    place: str  # "global", "cell", "self", "argument" or "keyword"
    holder: str
    setup: str
    watched: str
    closing: str
    uses: tuple["Variable", ...]


@dataclass(frozen=True)
class Statement:
    kind: str
    text: str  # It has a line `$block` for each of the blocks.
    uses: tuple[Variable, ...] = ()
    blocks: tuple[tuple["Statement", ...], ...] = ()

    def __str__(self):
        blocks = iter(self.blocks)
        return re.sub(r"(?m)^( *)\$block$", lambda m: indent(_text(next(blocks)), m[1]), self.text)


@dataclass(frozen=True)
class Call:
    before: tuple[Statement, ...]
    way: str
    watched: bool  # Looking computes what is pending, so some programs look only at the end.
    resumes: bool = False  # Whether a resumed run compiles afresh here.


@dataclass(frozen=True)
class Program:
    """Its source defines a generator, `program`, that yields each call for the oracle to make."""

    seed: int
    pure: bool
    frame: str
    body: tuple[Statement, ...]
    calls: tuple[Call, ...]

    def statements(self):
        return list(_walk([*self.body, *(x for call in self.calls for x in call.before)]))

    def variables(self):
        """Each once, and after those that it is made from."""
        found = {}

        def add(variables):
            for variable in variables:
                add(variable.uses)
                found[variable.name] = variable

        add(variable for statement in self.statements() for variable in statement.uses)
        return list(found.values())

    def __str__(self):
        variables = self.variables()

        def names(*places):
            return [x.name for x in variables if x.place in places]

        def declared(keyword, place):
            return [f"{keyword} {', '.join(names(place))}"] if names(place) else []

        parameters = ", ".join(["x", "y", *names("argument"), *names("keyword")])
        others = ", ".join(["y", *names("argument"), *(f"{x}={x}" for x in names("keyword"))])
        step = ["$declarations", "h, out, live = (x + y) * 0.6, [], None", _text(self.body)]
        step = indent("\n".join([*step, "return np.tanh(h), out, live"]), "    ")
        watched = "".join(f"\n    {x.name!r}: {x.watched}," for x in variables)
        lines = [
            *declared("global", "global"),
            FRAMES[self.frame].format(parameters, step),
            *(x.setup for x in variables),
            "compiled, last = jit(target), None",
            "x, y = np.array([0.3183, -0.5772, 0.6931]), np.array([-0.4142, 0.7321, 0.2361])",
            f"state = lambda: {{'x': x, 'y': y,{watched}}}",
        ]
        for call in self.calls:
            lines += map(str, call.before)
            if call.resumes:
                lines.append("compiled = jit(target) if resumed else compiled")
            text = CALLS[call.way].format(f"compiled(x, {others})", f"compiled(v, {others})")
            lines.append(f"last = yield lambda: {text}, {'state' if call.watched else 'dict'}")
        lines += ["yield tuple, state", *(x.closing for x in variables if x.closing)]
        text = "def program(jit, vmap, per_sample_grad, resumed):\n"
        text += indent("\n".join(lines), "    ")
        declarations = declared("global", "global") + declared("nonlocal", "cell")
        text = re.sub(
            r"(?m)^( *)\$declarations\n",
            lambda m: "".join(f"{m[1]}{line}\n" for line in declarations),
            text,
        )
        words = set(re.findall(r"\w+", text))
        text = "\n".join([*(x for name, x in _DEFINITIONS.items() if name in words), text])
        words = set(re.findall(r"(\w+)\.", text))
        modules = ", ".join(name for name in _MODULES.split() if name in words or name == "types")
        return f"# Seed {self.seed}\nimport {modules}\n{_IMPORTS}\n{text}\n"


def _text(block):
    return "\n".join(map(str, block)) or "pass"


def _walk(block):
    for statement in block:
        yield statement
        for inner in statement.blocks:
            yield from _walk(inner)
