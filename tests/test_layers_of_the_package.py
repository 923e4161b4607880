"""Imports point one way, and each job that must be done in one place is."""

import ast
import graphlib
import re
from collections import defaultdict
from pathlib import Path

import pytest

from parallel_ad.backends import cpu

PACKAGE = Path(__file__).parents[1] / "parallel_ad"
LAYERS = [
    "arrays errors native public_names suggestions version",
    "runtime",
    "kernels",
    "core",
    "state",
    "stand_ins",
    "trees",
    "observation",
    "ops",
    "engine",
    "ir",
    "transforms",
    "random",
    "backends",
    "compiler",
    "solvers",
    "array_api drawing integrate linalg nn optim optimize profiling sparse special stats tables",
    "numpy sharding storage",
    "architecture distributed scaling testing",
    "cli old_names",
    "__init__ __main__",
]
HEIGHT = {name: height for height, layer in enumerate(LAYERS) for name in layer.split()}
FILES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}
SOURCES = {name: path.read_text("utf-8") for name, path in FILES.items()}


def named_in(source):
    """The dotted names that it imports: for types too, inside functions, or by a string."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            assert not node.level
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.Call) and "import" in ast.unparse(node.func):
            yield from (x.value for x in node.args if isinstance(x, ast.Constant))


def imports_of(source):
    for name in named_in(source):
        package, _, module = str(name).partition(".")
        if package == "parallel_ad":
            while module and module not in FILES:
                module = module.rpartition(".")[0]
            yield module or "__init__"


IMPORTS = {name: set(imports_of(source)) for name, source in SOURCES.items()}


def part_of(module):
    return module.partition(".")[0]


def folder_of(module):
    """A module at the top of the package counts as a folder of its own."""
    folder = FILES[module].parent.relative_to(PACKAGE)
    return ".".join(folder.parts) or module


def test_every_part_has_a_layer():
    assert set(map(part_of, FILES)) == set(HEIGHT)


def test_no_part_imports_from_above():
    above = {
        (module, other)
        for module, others in IMPORTS.items()
        for other in others
        if part_of(other) != part_of(module) and HEIGHT[part_of(other)] >= HEIGHT[part_of(module)]
    }
    assert above == set()


def test_no_folders_import_in_a_circle():
    needs = defaultdict(set)
    for module, others in IMPORTS.items():
        needs[folder_of(module)] |= set(map(folder_of, others)) - {folder_of(module)}
    assert len(list(graphlib.TopologicalSorter(needs).static_order())) == len(needs)


def test_the_cpu_back_end_is_reached_only_through_its_seam():
    outside = [source for name, source in SOURCES.items() if not name.startswith("backends.cpu")]
    used = {name for source in outside for name in named_in(source) if ".backends." in str(name)}
    assert used == {f"parallel_ad.backends.cpu.{name}" for name in cpu.__all__}


@pytest.mark.parametrize("part", ["ops", "nn", "optim"])
def test_operations_layers_and_optimizers_never_ask_whether_they_are_traced(part):
    asking = [x for x, source in SOURCES.items() if part_of(x) == part and "tracer" in source]
    assert asking == []


def modules_with(pattern):
    return {name for name, source in SOURCES.items() if re.search(pattern, source)}


def test_one_module_reads_reference_counts():
    assert modules_with("getrefcount") == {"core.ownership"}


def test_one_module_chooses_between_c_and_python():
    assert modules_with(r"\b_extension\b|PARALLEL_AD_NATIVE|(if|not|and) extension[^.]") == {
        "native"
    }
