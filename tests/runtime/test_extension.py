"""The extension's stub, the built module, its fallback and the Python twins agree."""

import ast
import importlib
from pathlib import Path

import numpy as np
import pytest

from parallel_ad import native
from parallel_ad.native import fallback

needs_extension = pytest.mark.skipif(not native.IS_BUILT, reason="the C extension is not built")
PACKAGE = Path(native.__file__).parents[1]
# Callers reach these only after something else has shown that the extension is there.
WITHOUT_FALLBACK = {
    *("Plan", "Replay", "Shortcut", "in_tiles", "inner_loop", "queue_access"),
    *("follow", "shape_of", "dtype_of", "ndim_of"),
}


def public(names):
    return {name for name in names if not name.startswith("_")}


def declared(body):
    statements = {getattr(x, "name", None) or x.target.id: x for x in body if is_declaration(x)}
    return {name: statements[name] for name in public(statements)}


def is_declaration(statement):
    return isinstance(statement, ast.FunctionDef | ast.ClassDef | ast.AnnAssign)


STUB = declared(ast.parse((PACKAGE / "native/_extension.pyi").read_text()).body)


@pytest.fixture(scope="module")
def twins():
    for file in PACKAGE.rglob("[!_]*.py"):
        if "twin" in (text := file.read_text()) and "parallel_ad.native" in text:
            importlib.import_module(
                ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts)
            )
    assert "Scheduler" in native.DEFINITIONS
    return native.DEFINITIONS


@needs_extension
def test_the_stub_declares_all_of_the_module_but_its_ufuncs():
    built = {name: x for name, x in vars(native.extension).items() if not isinstance(x, np.ufunc)}
    assert set(STUB) == public(built)
    for name, statement in STUB.items():
        assert isinstance(built[name], type) == isinstance(statement, ast.ClassDef), name
        if isinstance(statement, ast.ClassDef):
            assert set(declared(statement.body)) == public(vars(built[name])), name
        elif isinstance(statement, ast.FunctionDef):
            assert callable(built[name]), name


def test_every_twin_has_its_c_side(twins):
    assert set(twins) <= set(STUB)


def test_each_name_has_a_replacement_without_the_extension(twins):
    replacements = public(vars(fallback)) - {"operator"}
    assert set(STUB) == {*replacements, *twins, *WITHOUT_FALLBACK}
