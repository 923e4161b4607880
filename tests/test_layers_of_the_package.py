"""Imports point one way."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "parallel_ad"
LAYERS = [
    "arrays errors native",
    "threads",
    "runtime",
    "kernels",
    "graph",
    "observation",
    "ops",
    "engine",
    "ir",
    "transforms",
    "compiler",
    "solvers",
    "array_api drawing integrate linalg nn optim optimize profiling sparse special stats",
    "sharding storage",
    "architecture distributed scaling testing",
    "cli",
    "__init__ __main__",
]
HEIGHT = {name: height for height, layer in enumerate(LAYERS) for name in layer.split()}


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for name in names:
            package, part, *_ = [*name.split("."), ""]
            if package == "parallel_ad":
                yield part if part in HEIGHT else "public API"


@pytest.mark.parametrize("part", HEIGHT)
def test_no_part_imports_from_above(part):
    files = [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]
    assert files
    # What is imported on first use may be built on the public API.
    heights = {**HEIGHT, "public API": HEIGHT["storage"] + 0.5}
    above = {
        (path.name, other)
        for path in files
        for other in imported_parts(path)
        if other != part and heights[other] >= HEIGHT[part] and not part.startswith("__")
    }
    assert above == set()


def test_every_part_has_a_layer():
    parts = {
        path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")
    }
    assert parts == set(HEIGHT)


@pytest.mark.parametrize("part", ["ops", "nn", "optim"])
def test_operations_layers_and_optimizers_never_ask_whether_they_are_traced(part):
    files = PACKAGE.glob(f"{part}/**/*.py")
    assert [path.name for path in files if "tracer" in path.read_text("utf-8").lower()] == []
