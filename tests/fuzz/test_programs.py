"""Random programs are right, and between them reach every Operation and most of the compiler."""

import importlib
import pkgutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import coverage
import pytest
from fuzz.checks import check
from fuzz.definitions import Unsettled
from fuzz.generator import USUAL_SEEDS, generate
from fuzz.shrink import failure_of, shrunk

import parallel_ad as pad
from parallel_ad.backends.cpu.codegen import machine
from parallel_ad.backends.cpu.lowering import translation
from parallel_ad.compiler.following.follower import Following
from parallel_ad.core.operation import Builtin
from parallel_ad.ir.recorder import Recorder

pytestmark = pytest.mark.timeout(1200)
MEASURED = {
    "passes": ["compiler/passes", "backends/cpu/passes"],
    "lowering": [f"backends/cpu/{x}" for x in (".", "instructions", "lowering", "tasks")],
    "code generator": ["backends/cpu/codegen"],
}
MEASURED_PROGRAMS = 700  # Measuring doubles their time.
NOT_EXPECTED = {
    "Graphs hold their plain forms": "FrozenLinear FrozenMatMul LayerNorm GruSweep LstmSweep",
    "it only marks a value": "Detach",
    "only the second derivatives of one function have each": "CofactorSlope UnknownAtTies",
    "it stands for a node that ran eagerly": "RecordedRule",
    "their gradients are no derivatives, or no arrays": "ForwardOnlyScale GammaSample SparseLookup",
    "only eager graphs have them": "_EagerRule _Overwrite",
}


@pytest.fixture(scope="module")
def run():
    root = Path(pad.__file__).parent
    files = {
        name: [str(path) for folder in folders for path in (root / folder).glob("*.py")]
        for name, folders in MEASURED.items()
    }
    paths = [path for paths in files.values() for path in paths]
    measure = coverage.Coverage(data_file=None, branch=True, include=paths, config_file=False)
    found = SimpleNamespace(wrong=[], unsettled=[], reached=set(), branches={})
    record, lowering_of = Recorder._record, translation.lowering_of
    follow = Following.apply_in_python

    def recording(self, operation, *rest):
        found.reached.add(type(operation))
        return record(self, operation, *rest)

    def following(self, operation, *rest):
        found.reached.add(type(operation))
        return follow(self, operation, *rest)

    def lowering(kind):
        found.reached.add(kind)
        return lowering_of(kind)

    def check_all(seeds):
        for program in map(generate, seeds):
            try:
                check(program)
            except Unsettled:
                found.unsettled.append(program.seed)
            except Exception:
                found.wrong.append(program)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Recorder, "_record", recording)
        patch.setattr(Following, "apply_in_python", following)
        patch.setattr(translation, "lowering_of", lowering)
        with measure.collect():
            check_all(USUAL_SEEDS[:MEASURED_PROGRAMS])
        check_all(USUAL_SEEDS[MEASURED_PROGRAMS:])
    for name, paths in files.items():
        found.branches[name] = counts = Counter()
        for exits, taken in (x for path in paths for x in measure.branch_stats(path).values()):
            counts.update(all=exits, taken=taken)
    return found


def test_every_program_is_right(run):
    if run.wrong:
        small = shrunk(run.wrong[0])
        seeds = [program.seed for program in run.wrong]
        raise AssertionError(f"Seeds {seeds} fail. The first:\n{small}") from failure_of(small)


def test_the_oracle_settles_nearly_every_program(run):
    assert len(run.unsettled) < len(USUAL_SEEDS) / 100


@pytest.mark.skipif(not machine.is_available(), reason="llvmlite or the C extension is missing")
@pytest.mark.parametrize("part", MEASURED)
def test_the_programs_take_nine_in_ten_branches(part, run):
    print(part, run.branches[part])
    assert run.branches[part]["taken"] >= 0.9 * run.branches[part]["all"] > 0


def families(kind):
    yield kind
    for subclass in kind.__subclasses__():
        yield from families(subclass)


def test_the_programs_trace_every_operation(run):
    packages = [f"{pad.__name__}.{name}" for name in ("ops", "nn", "transforms", "solvers", "ir")]
    for package in map(importlib.import_module, packages):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)
    missing = {
        kind.__name__
        for kind in families(Builtin)
        if kind.__module__.startswith(tuple(packages)) and not kind.__subclasses__()
        if kind not in run.reached
    }
    expected = {name for names in NOT_EXPECTED.values() for name in names.split()}
    assert missing <= expected, "Give each a record, or a statement in the generator."
