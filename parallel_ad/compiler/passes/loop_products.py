"""Takes products with a shared matrix out of a scan, where no step has to wait for them.

scan: h = f(x @ u + h)                p = xs @ u
      y = h @ v               =>      scan: h = f(p + h)
      dw += h.T @ g                   ys = hs @ v;  dw += hs.T @ gs

One tall product reads the matrix once, and can be shared among threads.
"""

from collections.abc import Callable, Sequence

from parallel_ad.compiler.passes.loop_parts import Carried, LoopParts
from parallel_ad.compiler.passes.markers import drop_markers
from parallel_ad.core.tensor import Value
from parallel_ad.ir.graph import Graph, Literal, Step, Var, in_dependency_order
from parallel_ad.ir.simplify import drop_dead_work
from parallel_ad.ops.arithmetic import Add
from parallel_ad.ops.matmul import Linear, MatMul, MatVec
from parallel_ad.ops.shapes import Transpose
from parallel_ad.transforms.batching import as_batch, replay_batched
from parallel_ad.transforms.masking import can_fail
from parallel_ad.transforms.pullbacks import derive
from parallel_ad.transforms.scan import Scan

_MIN_MATRIX_SIZE = 256
_MOST_STACKED_BYTES = 1 << 28


def batch_loop_products(graph: Graph) -> Graph:
    steps: list[Step] = []
    for step in graph.steps:
        if step.kind is Scan and step.settings["length"] > 1:
            mover = _Mover(step)
            mover.lift_inputs()
            mover.sink_sums()
            mover.sink_outputs()
            steps += mover.result() if mover.before or mover.after else [step]
        else:
            steps.append(step)
    return Graph(graph.inputs, steps, graph.outputs)


class _Mover:
    def __init__(self, step: Step) -> None:
        self.loop = LoopParts(step)
        self.before: list[Step] = []
        self.after: list[Step] = []

    def result(self) -> list[Step]:
        # A stack that one moved Step reads may have left the loop later, with another.
        return in_dependency_order([*self.before, self.loop.joined(), *self.after])

    def lift_inputs(self) -> None:
        loop = self.loop
        carried = loop.body.depending_on(carry.old for carry in loop.carries)
        for step in list(loop.steps):
            (y, *_) = step.outputs
            if y not in carried and self._shares_matrix(step) and self._fits(y):
                work = drop_dead_work(Graph((), loop.steps, [y]))
                if not can_fail(work):
                    loop.rows[y] = self._for_all_steps(work, self.before)
                    loop.steps = [other for other in loop.steps if other is not step]

    def sink_outputs(self) -> None:
        loop = self.loop
        needed = drop_dead_work(Graph((), loop.steps, [x.new for x in loop.carries])).steps
        waited_for = {var for step in needed for var in step.outputs}
        free = [step for step in loop.steps if waited_for.isdisjoint(step.outputs)]
        products = [step for step in free if self._shares_matrix(step)]
        later = Graph((), free, ()).depending_on(step.outputs[0] for step in products)
        free = [step for step in free if not later.isdisjoint(step.outputs)]
        for y, stack in list(loop.ys):
            work = drop_dead_work(Graph((), free, [y]))
            if y in later and not can_fail(work) and all(map(self._fits, work.read())):
                loop.ys.remove((y, stack))
                self._name(self._for_all_steps(work, self.after), stack)

    def sink_sums(self) -> None:
        loop = self.loop
        body = Graph((), loop.steps, loop.body.outputs)
        makers, readers = body.makers(), body.readers()

        def terms(var: Var) -> list[Var]:
            step = makers.get(var)
            if (
                step
                and step.kind is Add
                and readers[var] == 1
                and all(_alike(x, var) for x in step.inputs)
            ):
                return [term for x in step.inputs for term in terms(x)]
            return [var]

        for position, carry in enumerate(loop.carries):
            summed = terms(carry.new)
            thin = [x for x in summed if readers[x] == 1 and self._is_thin(makers.get(x))]
            if not thin or carry.old not in summed or readers[carry.old] > 1:
                continue
            new = _sum([x for x in summed if x not in thin], loop.steps)
            loop.carries[position] = Carried(
                carry.init, carry.old, new, final := carry.final.twin()
            )
            totals = [self._summed_over_steps(makers[x], makers) for x in thin]
            self._name(_sum([final, *totals], self.after), carry.final)

    def _name(self, var: Var, name: Var) -> None:
        """Give a result that comes after the loop the name that the loop's result had."""
        self.after = [
            step._replace(outputs=tuple([name if y is var else y for y in step.outputs]))
            for step in (x.reading({var: name}) for x in self.after)
        ]

    def _fits(self, var: Var) -> bool:
        return var in self.loop.constants or self.loop.length * var.nbytes <= _MOST_STACKED_BYTES

    def _shares_matrix(self, step: Step) -> bool:
        if not issubclass(step.kind, MatMul | MatVec | Linear):
            return False
        shared = [x for x in step.inputs[:2] if x in self.loop.constants or type(x) is Literal]
        return len(shared) == 1 and len(shared[0].shape) == 2 and shared[0].size >= _MIN_MATRIX_SIZE

    def _is_thin(self, step: Step | None) -> bool:
        if step is None or not issubclass(step.kind, MatMul):
            return False
        (a, b), (y,) = step.inputs, step.outputs
        thin = len(y.shape) == 2 and y.size >= _MIN_MATRIX_SIZE and a.size + b.size <= 2 * y.size
        return thin and self._fits(a) and self._fits(b)

    def _outside(self, var: Var) -> Var:
        """A constant, or the stack of what this is at each step."""
        loop = self.loop
        known = dict(loop.ys) | loop.constants | loop.rows
        if var not in known and type(var) is not Literal:
            loop.ys.append((var, known.setdefault(var, loop.stacked(var))))
        return known.get(var, var)

    def _for_all_steps(self, work: Graph, into: list[Step]) -> Var:
        made = {var for step in work.steps for var in step.outputs}
        read = [x for step in work.steps for x in step.inputs]
        inputs = [x for x in dict.fromkeys(read) if x not in made and type(x) is not Literal]
        work, length = Graph(inputs, work.steps, work.outputs), self.loop.length

        def batched(*values: Value) -> list[Value]:
            return [as_batch(replay_batched(work, values)[0], work.outputs[0], length)]

        return _inline(batched, list(map(self._outside, inputs)), into)

    def _summed_over_steps(self, product: Step, makers: dict[Var, Step]) -> Var:
        (a, b), length = product.inputs, self.loop.length
        # What is stacked should lie in memory as it was computed.
        maker = makers.get(a)
        turned = maker is not None and maker.kind is Transpose and maker.settings["axes"] == (1, 0)
        a = maker.inputs[0] if maker and turned else a

        def total(lefts: Value, rights: Value) -> list[Value]:
            lefts, rights = as_batch(lefts, a, length), as_batch(rights, b, length)
            left = (lefts if turned else lefts.mT).reshape(length * len(rights[0]), -1)
            return [product.kind.apply(left.T, rights.reshape(len(left), -1))]

        return _inline(total, [self._outside(a), self._outside(b)], self.after)


def _alike(a: Var, b: Var) -> bool:
    return (a.shape, a.dtype) == (b.shape, b.dtype)


def _sum(terms: Sequence[Var], into: list[Step]) -> Var:
    total = terms[0]
    for term in terms[1:]:
        into.append(Step(Add, {}, (total, term), (total := total.twin(),)))
    return total


def _inline(function: Callable[..., list[Value]], inputs: list[Var], into: list[Step]) -> Var:
    (result,) = drop_markers(derive(function, inputs)[0]).inlined(inputs, into)
    return result
