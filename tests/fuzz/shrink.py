"""Makes a failing program smaller, for as long as it still fails in the same way."""

import ast
import copy
import dataclasses
import re
import time
import traceback

import numpy as np
from fuzz.checks import check
from fuzz.definitions import Unsettled
from fuzz.namespaces import PLAIN
from fuzz.oracle import Wrong
from fuzz.program import Input


def failure_of(program):
    """The exception, or None if the program is right or the oracle cannot tell."""
    try:
        check(program)
    except Unsettled:
        return None
    except Exception as error:
        return error
    return None


def kind_of(error):
    if error is None or isinstance(error, Wrong):
        return error and str(error).split(":")[0].split(" is ")[0]
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return type(error), frame.filename, frame.lineno


def shrunk(program, seconds=60):
    kind, end = kind_of(failure_of(program)), time.monotonic() + seconds
    improving = kind is not None
    while improving:
        improving = False
        for simplify in _SIMPLIFICATIONS:
            # What failed to help is not tried again in this round.
            tried = 0
            while time.monotonic() < end and (rest := list(simplify(program))[tried:]):
                for make in rest:
                    candidate = _tidied(make())
                    if candidate and kind_of(failure_of(candidate)) == kind:
                        program, improving = candidate, True
                        break
                    tried += 1
                    if time.monotonic() > end:
                        break
    return program


def _with_tree(program, tree):
    return dataclasses.replace(program, body=ast.unparse(ast.fix_missing_locations(tree)))


def _names(tree, context=ast.Load):
    return [x.id for x in ast.walk(tree) if isinstance(x, ast.Name) and isinstance(x.ctx, context)]


def _blocks(tree):
    return [x.body for x in ast.walk(tree) if isinstance(x, ast.Module | ast.FunctionDef | ast.For)]


def _tidied(program):
    """Without the statements and inputs that nothing reads."""
    if program is None:
        return None
    try:
        tree, changed = ast.parse(program.body), True
    except SyntaxError:  # A loop has lost its only line.
        return None
    while changed:
        read, changed = set(_names(tree)), False
        for block in _blocks(tree):
            kept = [x for x in block if not _is_dead(x, read)] or [ast.Pass()]
            changed |= len(kept) < len(block)
            block[:] = kept
    inputs = {name: x for name, x in program.inputs.items() if name in read}
    return dataclasses.replace(_with_tree(program, tree), inputs=inputs)


def _is_dead(statement, read):
    if isinstance(statement, ast.FunctionDef):
        return statement.name not in read
    binds = isinstance(statement, ast.Assign) and not isinstance(
        statement.targets[0], ast.Subscript
    )
    return binds and read.isdisjoint(_names(statement, ast.Store))


def _fewer_settings(program):
    names = list(program.settings)
    for length in sorted({len(names), len(names) // 2, len(names) // 8, 1} - {0}, reverse=True):
        for start in range(0, len(names), length):
            kept = {x: program.settings[x] for x in names[:start] + names[start + length :]}
            yield lambda kept=kept: dataclasses.replace(program, settings=kept)


def _plainer_inputs(program):
    for name, x in program.inputs.items():
        if x.role != "argument" or not x.value.flags.c_contiguous:
            inputs = program.inputs | {name: Input(x.value.copy(), x.decoy.copy())}
            yield lambda inputs=inputs: dataclasses.replace(program, inputs=inputs)


def _statements_as_inputs(program):
    """What a statement at the top gives becomes an input, so all that led to it can go."""
    statements = ast.parse(program.body).body

    def make(place):
        values = PLAIN | {name: x.value for name, x in program.inputs.items()}
        try:
            with np.errstate(all="ignore"):
                exec(ast.unparse(ast.Module(statements[: place + 1], [])), values)
        except Exception:
            return None
        names = [x for x in _names(statements[place], ast.Store) if x[0] == "v" and x in values]
        inputs = program.inputs | {x: Input(*[np.array(values[x])] * 2) for x in names}
        tree = ast.Module(statements[:place] + statements[place + 1 :], [])
        return _with_tree(dataclasses.replace(program, inputs=inputs), tree)

    for place in reversed(range(len(statements))):
        if isinstance(statements[place], ast.Assign):
            yield lambda place=place: make(place)


def _without_second_names(program):
    """After `b = a`, the program says `a`."""
    for new, old in re.findall(r"^ *(v\d+) = ([av]\d+)$", program.body, re.MULTILINE):
        body = re.sub(rf"^ *{new} = {old}\n", "", program.body, flags=re.MULTILINE)
        body = re.sub(rf"\b{new}\b", old, body)
        yield lambda body=body: dataclasses.replace(program, body=body)


def _inner_functions_alone(program):
    """A function's body becomes the program, on the values of its first call."""
    for function in [x for x in ast.parse(program.body).body if isinstance(x, ast.FunctionDef)]:
        yield lambda function=function: _body_alone(program, function)


def _body_alone(program, function):
    values = PLAIN | {name: x.value for name, x in program.inputs.items()}
    *statements, last = function.body
    tree = ast.parse(program.body)
    twin = next(x for x in tree.body if getattr(x, "name", None) == function.name)
    twin.body[:] = ast.parse("raise StopIteration(locals())").body
    try:
        exec(ast.unparse(ast.Module(tree.body[:-1], [])), values)
    except StopIteration as called:
        given = {
            name: Input(*[np.array(x)] * 2) for name, x in called.value.items() if name[0] == "v"
        }
    except Exception:
        return None
    else:
        return None
    before = tree.body[: tree.body.index(twin)]
    results = last.value.elts if isinstance(last.value, ast.Tuple) else [last.value]
    returning = ast.parse(f"return [({ast.unparse(results[0])}).sum()]").body
    inner = dataclasses.replace(program, inputs=program.inputs | given)
    return _with_tree(inner, ast.Module([*before, *statements, *returning], []))


def _edits(program, edits_of):
    """`edits_of` gives functions, each of which changes the node that it is given."""
    tree = ast.parse(program.body)

    def make(number, edit):
        edit(list(ast.walk(own := copy.deepcopy(tree)))[number])
        return _with_tree(program, own)

    for number, node in enumerate(ast.walk(tree)):
        for edit in edits_of(node):
            yield lambda number=number, edit=edit: make(number, edit)


def _without_a_part(node):
    """A statement, or one of the results."""
    if isinstance(node, ast.Module | ast.FunctionDef):
        for k, statement in enumerate(node.body[:-1]):
            if not _names(statement, ast.Store) and not isinstance(statement, ast.FunctionDef):
                yield lambda node, k=k: node.body.pop(k)
    if isinstance(node, ast.Return) and isinstance(node.value, ast.List):
        for k in range(len(node.value.elts)) if len(node.value.elts) > 1 else ():
            yield lambda node, k=k: node.value.elts.pop(k)


def _with_a_simpler_part(node):
    """An expression gives way to a variable that it reads, or to one of its two operands."""
    for field, value in ast.iter_fields(node):
        for k, part in enumerate(value) if isinstance(value, list) else [(None, value)]:
            if not isinstance(part, ast.BinOp | ast.Call | ast.Subscript | ast.UnaryOp):
                continue
            if isinstance(getattr(part, "ctx", None), ast.Store):
                continue
            options = [x for x in dict.fromkeys(_names(part)) if x[0] in "av" and x[1:].isdigit()]
            if isinstance(part, ast.BinOp):
                options += [ast.unparse(x) for x in (part.left, part.right)]
            for text in dict.fromkeys(options):
                yield lambda node, place=(field, k), text=text: _replace(node, *place, text)


def _replace(node, field, position, text):
    new = ast.parse(text, mode="eval").body
    if position is None:
        setattr(node, field, new)
    else:
        getattr(node, field)[position] = new


_SIMPLIFICATIONS = (
    _fewer_settings,
    lambda program: _edits(program, _without_a_part),
    _statements_as_inputs,
    _inner_functions_alone,
    lambda program: _edits(program, _with_a_simpler_part),
    _without_second_names,
    _plainer_inputs,
)
