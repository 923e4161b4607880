"""Builds one function of LLVM IR, as text.

A pure line is written once, in the outermost block that has its operands, and only if something
uses it. So LLVM is spared its slow optimiser. No text of a user's ever gets here.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from parallel_ad.backends.cpu.codegen.machine import ENTRY

# The places of two functions in native/runner/plan.c's Host.
_MUST_STOP, _COMPLAIN = 0, 8
#: After a branch or a `select`, this says that its condition is nearly always false.
RARELY = ", !prof !0"
# LLVM's time grows with the square of a run of lines without a branch. So we insert this one,
# which is never taken.
_LONGEST_RUN = 160
_BREAK = (
    "%$.never = icmp eq ptr %host, null\n"
    f"br i1 %$.never, label %$.out, label %$.rest{RARELY}\n$.out:\nret void\n$.rest:"
)


@dataclass(eq=False)
class CodeBlock:
    """The function's body, a loop's or a branch's."""

    depth: int
    items: "list[Line | CodeBlock]" = field(default_factory=list)
    is_open: bool = True


@dataclass(eq=False, slots=True)
class Line:
    """In `text`, `%$` stands for the name of the result, and `$.x` for a label of its own."""

    name: str
    text: str
    uses: "list[Line]"
    block: CodeBlock

    def __str__(self) -> str:
        return self.name


class Code:
    def __init__(self) -> None:
        self.blocks = [CodeBlock(0)]
        self._numbers = itertools.count()
        self._pure: dict[str, Line] = {}
        self._prologue: list[Line] = []
        self._effects: list[Line] = []
        self._declarations: dict[str, None] = {}

    def literal(self, text: str) -> Line:
        return Line(text, "", [], self.blocks[0])

    def _line(self, text: str, uses: Sequence[Line], block: CodeBlock) -> Line:
        return Line(f"%v{next(self._numbers)}", text, list(uses), block)

    def pure(self, text: str, *uses: Line) -> Line:
        known = self._pure.get(text)
        if known is None or not known.block.is_open:
            known = self._pure[text] = self.within(0, text, *uses)
        return known

    def within(self, depth: int, text: str, *uses: Line) -> Line:
        """A line that cannot move out of the open block at this depth."""
        block = self.blocks[max([depth, *[line.block.depth for line in uses]])]
        block.items.append(line := self._line(text, uses, block))
        return line

    def here(self, text: str, *uses: Line) -> Line:
        return self.within(len(self.blocks) - 1, text, *uses)

    def effect(self, text: str, *uses: Line) -> Line:
        """A line that stays although nothing uses it."""
        self._effects.append(line := self.here(text, *uses))
        return line

    def at_entry(self, text: str, *uses: Line) -> Line:
        self._prologue.append(line := self._line(text, uses, self.blocks[0]))
        return line

    def declare(self, result: str, name: str, parameters: Sequence[str]) -> None:
        self._declarations[f"declare {result} @{name}({', '.join(parameters)})"] = None

    @contextmanager
    def block(self) -> Iterator[None]:
        self.blocks.append(CodeBlock(len(self.blocks)))
        yield
        (block := self.blocks.pop()).is_open = False
        self.blocks[-1].items.append(block)

    @contextmanager
    def loop(self, stop: Line | None, step: int = 1) -> Iterator[tuple[Line, str]]:
        """Gives the count so far, and a label to leave by. It runs at least one iteration."""
        with self.block():
            count = self.effect(
                "br label %$.enter\n$.enter:\nbr label %$.head\n$.head:\n"
                "%$ = phi i64 [0, %$.enter], [%$.next, %$.latch]"
            )
            yield count, f"{count}.exit"
            label = count.name[1:]
            more = f"icmp slt i64 {count}.next, {stop}" if stop else "or i1 true, true"
            self.effect(
                f"br label {count}.latch\n{label}.latch:\n"
                f"{count}.next = add nuw nsw i64 {count}, {step}\n%$ = {more}\n"
                f"br i1 %$, label {count}.head, label {count}.exit\n{label}.exit:",
                *filter(None, [stop]),
            )

    @contextmanager
    def when(self, condition: Line, rarely: bool = False) -> Iterator[None]:
        with self.block():
            text = f"br i1 {condition}, label %$.then, label %$.end{RARELY * rarely}\n$.then:"
            fork = self.effect(text, condition)
            yield
            self.effect(f"br label {fork}.end\n{fork.name[1:]}.end:")

    def leave_if(self, condition: Line, label: str) -> None:
        self.effect(f"br i1 {condition}, label {label}, label %$.on\n$.on:", condition)

    def fail_if(self, wrong: Line, error: type[Exception], message: str, *numbers: Line) -> None:
        """Raise an error whose class is never freed. Each `%lld` in `message` takes a number."""
        text = self.at_entry("")
        letters = [f"\\{letter:02X}" for letter in (*message.encode(), 0)]
        constant = f'[{len(letters)} x i8] c"{"".join(letters)}"'
        self._declarations[f"@{text.name[1:]} = private constant {constant}"] = None
        arguments = ", ".join(f"i64 {x}" for x in [*numbers, 0, 0, 0][:3])
        complain = self.loaded("ptr", "%host", _COMPLAIN)
        self.effect(
            f"br i1 {wrong}, label %$.fail, label %$.on{RARELY}\n$.fail:\n"
            f"call void {complain}({pointer_to(id(error))}, ptr @{text.name[1:]}, {arguments})\n"
            "ret void\n$.on:",
            *(wrong, complain, *numbers),
        )

    def stop_if_asked(self) -> None:
        """Return early after Ctrl-C, or after an error on another thread."""
        must_stop = self.loaded("ptr", "%host", _MUST_STOP)
        self.effect(
            f"%$ = call i1 {must_stop}(ptr %host)\n"
            "br i1 %$, label %$.stop, label %$.on\n$.stop:\nret void\n$.on:",
            must_stop,
        )

    def loaded(self, kind: str, parameter: str, offset: int) -> Line:
        """Load the value `offset` bytes into one of the function's parameters."""
        return self.pure(
            f"%$.at = getelementptr i8, ptr {parameter}, i64 {offset}\n%$ = load {kind}, ptr %$.at"
        )

    def text(self) -> str:
        live, pending = set[Line](), list(self._effects)
        while pending:
            if (line := pending.pop()) not in live:
                live.add(line)
                pending += line.uses

        written = itertools.count(1)

        def lines(items: Sequence[Line | CodeBlock]) -> Iterator[str]:
            for item in items:
                if isinstance(item, CodeBlock):
                    yield from lines(item.items)
                elif item in live:
                    text = item.text if next(written) % _LONGEST_RUN else f"{item.text}\n{_BREAK}"
                    yield text.replace("$", item.name[1:])

        return "\n".join(
            [
                *self._declarations,
                f"define void {ENTRY}(ptr %operands, ptr %sizes, ptr %unused, ptr %host) #0 {{",
                *[x.text.replace("$", x.name[1:]) for x in self._prologue if x in live],
                *lines(self.blocks[0].items),
                "ret void\n}",
                'attributes #0 = { nounwind "prefer-vector-width"="512" }',
                '!0 = !{!"branch_weights", i32 1, i32 2000}',
            ]
        )


def pointer_to(address: int) -> str:
    return f"ptr inttoptr (i64 {address} to ptr)"
