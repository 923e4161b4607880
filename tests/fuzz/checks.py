"""Runs a program in the library, eagerly and compiled, and holds the results against the oracle."""

import dataclasses
import functools
import re
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from fuzz.definitions import Unsettled
from fuzz.namespaces import library_for, widened
from fuzz.oracle import Oracle, Wrong, WrongSlope, compare
from fuzz.program import Input, defined
from fuzz.thresholds import applied
from many_cores import engine_with_cores
from ways import ways

import parallel_ad as pad
from parallel_ad import trees

_WORKERS = 1, 3
# The reasons for which a program need not be replayed. None may ever run eagerly.
_ONLY_FOLLOWED = (
    "returns a graph that is not that of one plan",
    "reads more than is worth comparing",
    "give gradients to different Tensors",
    "a shape that depends on traced values",
    "a shape that depends on values, after an effect or a draw",  # A mask after dropout.
    "A mask or a count in a loop",
    "could take anything from",  # Some samples use `getattr`.
)


class Mode(NamedTuple):
    check: Callable
    weight: float
    #: Roughly the most that a program has, which bounds the time to compile it.
    statements: int
    differentiates: bool = True
    compiles: bool = True


def check(program):
    """Raises Wrong, or what the library raises. Unsettled means that the oracle cannot tell."""
    with applied(program.settings), np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        _ = pad.Parameter(0.0)  # While one exists, `zeros` gives arrays that take Tensors.
        try:
            MODES[program.mode].check(_Run(program))
        except WrongSlope:
            # The differences are those of the float64 program, which may take another branch.
            if (wide := _in_double_precision(program)) is None:
                raise
            MODES[program.mode].check(_Run(wide))
            raise Unsettled("Single precision decides a derivative.") from None


def _in_double_precision(program):
    """None if it has no other."""
    body = program.body.replace("float32", "float64").replace("complex64", "complex128")
    if body == program.body and all(x.dtype == widened(x.dtype) for x in program.values):
        return None
    inputs = {
        name: Input(*[array.astype(widened(array.dtype)) for array in x[:2]], x.role)
        for name, x in program.inputs.items()
    }
    return dataclasses.replace(program, body=body, inputs=inputs)


@functools.cache
def _engine(workers):
    return engine_with_cores(workers)


def _arrays(results):
    leaves = trees.flatten(results)[0]
    return [np.asarray(y.data if isinstance(y, pad.Tensor) else y) for y in leaves]


class _Run:
    """The program as a function of its arguments alone, which closes over its other inputs."""

    def __init__(self, program):
        self.program, self.oracle, self.values = program, Oracle(program), program.values
        try:
            self.expected = self.oracle.results(self.values)
        except Exception as error:
            raise Unsettled("NumPy refuses the program.") from error
        inputs = list(program.inputs.values())
        self.places = [k for k, x in enumerate(inputs) if x.role == "argument"]
        self.arguments = [inputs[k].value for k in self.places]
        self.decoys = [inputs[k].decoy for k in self.places]
        #: The arguments that have a gradient.
        self.varied = tuple(k for k, x in enumerate(self.arguments) if x.dtype.kind in "fc")
        self._before = [x.tobytes() for x in self.values]
        fixed = [_frozen(x.value) if x.role == "frozen" else x.value for x in inputs]
        whole, places = defined(program.source, library_for(program.source)), self.places

        def function(*arguments):
            given = [dict(zip(places, arguments, strict=True)).get(*x) for x in enumerate(fixed)]
            return whole(*[x if isinstance(x, pad.Tensor) else pad.array(x) for x in given])

        self.function = function

    def loss(self):
        function = self.function
        return lambda *arguments: function(*arguments)[0]

    def direction(self):
        """For the varied arguments, and the same by the places of the program's inputs."""
        if not self.varied:
            raise Unsettled("Nothing has a gradient.")
        by_place = self.oracle.direction(self.values, [self.places[k] for k in self.varied])
        return list(by_place.values()), by_place

    def with_varied(self, function, arguments):
        """`function` as one of the varied arguments alone."""
        varied = self.varied

        def partial(*values):
            new = dict(zip(varied, values, strict=True))
            return function(*[new.get(*x) for x in enumerate(arguments)])

        return partial

    def check_values(self, what, found):
        again = functools.partial(self.oracle.rounded_otherwise, self.values)
        compare(what, _arrays(found), self.expected, self.program.tolerance, again)

    def check_gradients(self, gradients, *earlier):
        """Of the loss, or of its derivative along the `earlier` direction."""
        direction, by_place = self.direction()
        for gradient, x in zip(gradients, direction, strict=True):
            if (gradient.shape, gradient.dtype) != (x.shape, x.dtype):
                raise Wrong(f"a gradient is {gradient.dtype}{gradient.shape}: {x.dtype}{x.shape}")
        pairs = zip(gradients, direction, strict=True)
        terms = np.concatenate([(np.conj(a) * b).real.astype(float).ravel() for a, b in pairs])
        self.oracle.check_slope(terms.sum(), np.linalg.norm(terms), self.values, *earlier, by_place)

    def compiled(self, function, arguments=None, decoys=None, around=lambda function: function):
        """The results on other values than were recorded, which must have the same bits in a
        followed call and in replays at several worker counts."""
        if decoys is None:
            arguments, decoys = self.arguments, self.decoys
        function = around(compiled := pad.jit(function))
        results = [_arrays(function(*arguments))]
        function(*decoys)
        for workers in _WORKERS:
            with _engine(workers).activate():
                results.append(_arrays(function(*arguments)))
        how, text = ways(compiled), compiled.explain()
        gives_bools = re.search("allclose|array_equal|array_equiv", self.program.body)  # Python's.
        if how.eager or not (how.replayed or gives_bools or any(x in text for x in _ONLY_FOLLOWED)):
            raise Wrong(f"it was not replayed: {text}")
        for followed, first, other in zip(*results, strict=True):
            if not np.array_equal(first, other, equal_nan=True):
                raise Wrong("the bits depend on the workers: 1 and 3 differ")
            if not np.array_equal(followed, first, equal_nan=True):
                raise Wrong("the bits depend on the way: a followed call and a replay differ")
        if [x.tobytes() for x in self.values] != self._before:
            raise Wrong("an input has changed: the call wrote to it")
        return results[0]

    def check_like_eager(self, found, function, eager, arguments=None):
        def again():
            return _arrays(function(*map(self.oracle.shaken, arguments or self.arguments)))

        try:
            compare("compiled code", found, eager, 10 * self.program.tolerance, again)
        except Wrong:
            self.oracle.check_conditioning(self.values)
            raise

    def both_ways(self, function, *arguments_and_decoys):
        """The eager results, once the compiled ones are known to be the same."""
        arguments = arguments_and_decoys[0] if arguments_and_decoys else self.arguments
        eager = _arrays(function(*arguments))
        found = self.compiled(function, *arguments_and_decoys)
        self.check_like_eager(found, function, eager, arguments)
        return eager


def _frozen(value):
    parameter = pad.Parameter(value)
    parameter.requires_grad = False
    return parameter


def _eager_values(run):
    run.check_values("eager mode", run.function(*run.arguments))


def _values(run):
    _eager_values(run)
    with pad.no_grad():  # Or else a frozen weight would give the results a graph.
        run.check_values("compiled code", run.compiled(run.function))


def _with_gradients(function, varied):
    def with_rest(*arguments):
        loss, *rest = function(*arguments)
        return loss, rest

    return pad.value_and_grad(with_rest, varied, has_aux=True)


def _check_both(run, results):
    run.check_values("eager mode", results[: len(run.expected)])
    run.check_gradients(results[len(run.expected) :])


def _eager_gradients(run):
    run.direction()
    _check_both(run, _arrays(_with_gradients(run.function, run.varied)(*run.arguments)))


def _gradients(run):
    run.direction()
    _check_both(run, run.both_ways(_with_gradients(run.function, run.varied)))


def _gradients_of_jit(run):
    """The forward and the backward are compiled apart."""
    run.direction()
    eager = _with_gradients(run.function, run.varied)
    expected = _arrays(eager(*run.arguments))
    found = run.compiled(run.function, around=functools.partial(_with_gradients, varied=run.varied))
    run.check_like_eager(found, eager, expected)
    _check_both(run, expected)


def _backward(run):
    """Parameters, and a `backward` within the compiled step, as in training."""
    run.direction()
    parameters = [pad.Parameter(run.arguments[k]) for k in run.varied]
    loss, with_varied = run.loss(), run.with_varied

    def training(step):
        def function(*arguments):
            for parameter, k in zip(parameters, run.varied, strict=True):
                parameter.data, parameter.grad = arguments[k].copy(), None
            step(*arguments)
            return [np.zeros_like(p.data) if p.grad is None else p.grad for p in parameters]

        return function

    def step(*arguments):
        (with_varied(loss, arguments)(*parameters) + 0 * parameters[0].real.sum()).backward()

    eager = _arrays(training(step)(*run.arguments))
    run.check_like_eager(run.compiled(step, around=training), training(step), eager)
    run.check_gradients(eager)


def _forward_mode(run):
    direction, by_place = run.direction()
    loss, with_varied, varied = run.loss(), run.with_varied, run.varied

    def slope(*arguments):
        primals = tuple(arguments[k] for k in varied)
        return pad.jvp(with_varied(loss, arguments), primals, tuple(direction))[1]

    (found,) = run.both_ways(slope)
    gradients = _arrays(pad.grad(loss, varied)(*run.arguments))
    size = np.linalg.norm([np.linalg.norm(gradient) for gradient in gradients])
    run.oracle.check_slope(float(found), size, run.values, by_place)


def _second_order(run):
    direction, by_place = run.direction()
    first = pad.grad(run.loss(), run.varied)

    def slope(*arguments):
        pairs = zip(first(*arguments), direction, strict=True)
        return sum((np.conj(a) * b).real.sum() for a, b in pairs)

    run.check_gradients(run.both_ways(pad.grad(slope, run.varied)), by_place)


def _batch_of_gradients(run):
    run.direction()
    single = _with_gradients(run.function, run.varied)
    pairs = list(zip(run.arguments, run.decoys, strict=True))
    # Some arguments are shared, and the member that is checked has neighbours that differ from it.
    axes = tuple(0 if k == 0 or (k + run.program.seed) % 3 else None for k in range(len(pairs)))
    arguments, decoys = (
        [x[0] if axis is None else np.stack([x[1], *x]) for x, axis in zip(xs, axes, strict=True)]
        for xs in (pairs, [x[::-1] for x in pairs])
    )
    results = run.both_ways(pad.vmap(single, axes), arguments, decoys)
    _check_both(run, [y[1, ...] for y in results])


MODES = {
    "values": Mode(_values, 26, 18, differentiates=False),
    "eager values": Mode(_eager_values, 2, 18, differentiates=False, compiles=False),
    "gradients": Mode(_gradients, 36, 10),
    "eager gradients": Mode(_eager_gradients, 2, 12, compiles=False),
    "gradients of jit": Mode(_gradients_of_jit, 5, 8),
    "backward": Mode(_backward, 6, 8),
    "forward mode": Mode(_forward_mode, 5, 7),
    "second order": Mode(_second_order, 10, 6),
    "batch of gradients": Mode(_batch_of_gradients, 8, 7),
}
