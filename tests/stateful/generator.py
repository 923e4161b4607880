"""Draws a program from a seed."""

import random
import re
from typing import NamedTuple

from stateful import statements
from stateful.program import Call, Program, Statement, Variable
from stateful.state import HOLDERS, KINDS

USUAL_SEEDS = range(1000)
_PLACES = ("global", "cell", "self", "self", "argument", "keyword")
_WAYS = [x for x in statements.CALLS if x not in ("under grad", "from three threads")]
# By this call, a pure function has been observed and is being replayed.
_FIRST_REPLAY = 3


class _Position(NamedTuple):
    depth: int = 0
    in_body: bool = False
    differentiated: bool = False
    pure: bool = False


def generate(seed):
    return _Generator(seed).program()


class _Generator:
    def __init__(self, seed):
        self.seed, self.random = seed, random.Random(seed)
        self.variables, self.count = [], 0
        family = self.random.random()
        self.pure, self.concurrent = family < 0.4, family > 0.93
        self.under_grad = family < 0.04
        self.sliding = 0.28 < family < 0.46
        self.new_arguments = self.random.choice([0, 0.3, 0.8])
        self.usual_way = self.random.choice(_WAYS) if self.chance(0.2) else "plainly"
        # Reading a value prevents replay, so most pure programs read none.
        self.branches = not self.pure or self.chance(0.2)

    def chance(self, probability):
        return self.random.random() < probability

    def program(self):
        position = _Position(differentiated=self.under_grad, pure=self.pure or self.concurrent)
        body = [self.statement(position) for _ in range(self.random.randint(1, 4))]
        if self.sliding:
            body.append(self.one_of("SLIDING", position))
        if self.concurrent:
            # First, so that a failure later on does not decide how many of them happen.
            body[:0] = [
                self.one_of("COMMUTING", position) for _ in range(self.random.randint(1, 3))
            ]
        count, watched = self.random.randint(6, 10), self.chance(0.75)
        resumed = self.random.randrange(1, count) if self.chance(0.3) else None
        is_live = any(x.kind.startswith("RESULTS: live") for x in body)
        calls = [
            Call(self.changes(k, is_live), self.way(k), watched, k == resumed) for k in range(count)
        ]
        frame = self.random.choice(list(statements.FRAMES))
        return Program(self.seed, self.pure, frame, tuple(body), tuple(calls))

    def way(self, index):
        if self.concurrent:
            return "from three threads" if self.chance(0.6) else "plainly"
        if self.under_grad and self.chance(0.7):
            return "under grad"
        is_unusual = self.chance(0.12 if index >= _FIRST_REPLAY else 0.03)
        return self.random.choice(_WAYS) if is_unusual else self.usual_way

    def changes(self, index, is_live):
        """What the caller does before a call."""
        found, late = [], index >= _FIRST_REPLAY
        if is_live and index and self.chance(0.6):
            text = "if last and getattr(last[2], 'requires_grad', False):\n    last[2].backward()"
            found.append(Statement("the caller's backward", text))
        if self.chance(self.new_arguments):
            found.append(self.expand("new arguments", "x, y = $vector, $vector"))
        if self.chance(0.15 if late or not index else 0.03):
            found.append(self.one_of("ARGUMENTS", _Position()))
        for variable in self.variables if self.sliding else ():
            if variable.kind == "float":
                found.append(self.expand("float: $it <- $c", "$it <- $c", it=variable))
        changeable = [x for x in self.variables if KINDS[x.kind].changes]
        while changeable and self.chance(0.4 if late else 0.03):
            variable = self.random.choice(changeable)
            template = self.random.choice(KINDS[variable.kind].changes)
            change = self.expand(f"{variable.kind}: {template}", template, it=variable)
            found.insert(self.random.randint(0, len(found)), change)
        return tuple(found)

    def statement(self, position):
        plain, writes = not position.differentiated, not position.pure
        nests = (2.5, 0.7, 0)[position.depth]
        weights = {
            "READS": 6 if position.pure else 3,
            "SLIDING": self.sliding * 6,
            "PLAIN_READS": plain * 0.8,
            "RESULTS": (plain and not position.in_body) * 0.9,
            "BRANCHES": self.branches * 1.2,
            "FAILURES": self.branches * 0.5 + 0.2,
            "WRITES": writes * 4,
            "PLAIN_WRITES": (writes and plain) * 3.5,
            "BLOCKS": nests * 0.5,
            "TRANSFORMS": nests * 0.8,
            "BRANCHING_BLOCKS": self.branches * nests / 6,
            "PLAIN_BLOCKS": (writes and plain) * nests / 6,
        }
        return self.one_of(self.random.choices(list(weights), weights.values())[0], position)

    def one_of(self, table, position):
        name, template = self.random.choice(list(getattr(statements, table).items()))
        return self.expand(f"{table}: {name}", template, position)

    def block(self, name, position):
        position = position._replace(depth=position.depth + 1)
        if name == "failure":
            return (self.one_of("FAILURES", position),)
        if name != "block":
            position = position._replace(
                in_body=True,
                differentiated=position.differentiated or name == "rule",
                pure=position.pure or self.chance(0.3),
            )
        made = tuple(self.statement(position) for _ in range(1 + self.chance(0.25)))
        # As docs/loops.md says, a traced loop that fails has drawn for its later steps too.
        is_unlike = name != "block" and ": dropout" in repr(made) and "FAILURES" in repr(made)
        return self.block(name, position._replace(depth=position.depth - 1)) if is_unlike else made

    def expand(self, kind, template, position=None, it=None):
        """The statement that a template stands for. `position` is None outside the step."""
        self.count += 1
        number, blocks, bound = self.count, [], {"it": it} if it else {}
        assigned = re.findall(r"\$(\w+) <- ", template)

        def variable(name):
            if name not in bound:
                bound[name] = self.variable(name, assigned=name in assigned)
            return bound[name]

        def block(match):
            blocks.append(self.block(match[2], position))
            declarations = f"{match[1]}$declarations\n" * (match[2] in ("body", "rule"))
            return f"{declarations}{match[1]}$block"

        def assignment(match):
            target = variable(match[1])
            return HOLDERS[target.holder].put.format(_root(target.name, target.place), match[2])

        def value(match):
            match match[1]:
                case "block" | "declarations":
                    return match[0]
                case "n":
                    return str(number)
                case "kept":
                    return "(h.detach() * 0.5)" if position.differentiated else "(h * 0.5)"
                case name if name == "it" or name in KINDS:
                    held = variable(name)
                    return HOLDERS[held.holder].get.format(_root(held.name, held.place))
                case name:
                    return self.constant(name)

        text = re.sub(r"(?m)^( *)\$(block|body|rule|failure)$", block, template)
        text = re.sub(r"\$([a-z]+)", value, re.sub(r"\$(\w+) <- (.*)", assignment, text))
        return Statement(kind, text, tuple(bound.values()), tuple(blocks))

    def constant(self, name):
        uniform = self.random.uniform
        match name:
            case "c":
                return f"{uniform(0.5, 1.2):.3f}"
            case "i":
                return str(self.random.randrange(3))
            case "far":
                return str(self.random.randrange(132_000))
            # A threshold has more digits than sums and products of a few constants, so none ties.
            case "t":
                return f"{uniform(-0.3, 0.6):.2f}07171317371"
            case "rare":
                return f"{uniform(0.4, 1.3):.2f}07171317371"
            case "vector":
                return f"np.array([{', '.join(f'{uniform(-1, 1):.4f}' for _ in range(3))}])"
        raise KeyError(name)

    def variable(self, kind, assigned):
        """An old variable or a new one. If it is `assigned`, the caller must see that."""
        old = [
            x
            for x in self.variables
            if x.kind == kind and not (assigned and _is_local(x.holder, x.place))
        ]
        if old and (KINDS[kind].single or self.chance(0.7)):
            return self.random.choice(old)
        weights = {
            name: 8 if name == "name" else 0.3 if self.pure and holder.hidden else 1
            for name, holder in HOLDERS.items()
            if kind in holder.kinds or not holder.kinds
        }
        holder = self.random.choices(list(weights), weights.values())[0]
        place = self.random.choice([x for x in _PLACES if not (assigned and _is_local(holder, x))])
        if self.sliding and kind == "float" and not assigned and self.chance(0.7):
            holder, place = "name", self.random.choice(["argument", "keyword"])
        initial = self.expand(kind, self.random.choice(KINDS[kind].initial))
        name = f"{kind}{len(self.variables)}"
        root = _root(name, place)
        setup = f"{root} = {HOLDERS[holder].make.format(root, initial.text)}"
        get = HOLDERS[holder].get.format(root)
        texts = [x.replace("$it", get) for x in (KINDS[kind].watched, KINDS[kind].closing)]
        self.variables.append(Variable(kind, name, place, holder, setup, *texts, initial.uses))
        return self.variables[-1]


def _root(name, place):
    return f"self.{name}" if place == "self" else name


def _is_local(holder, place):
    """Whether an assignment in the step would only rebind a parameter."""
    return place in ("argument", "keyword") and HOLDERS[holder].put.startswith("{0} = ")
