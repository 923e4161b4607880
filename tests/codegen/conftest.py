import pytest

from parallel_ad.backends.cpu.codegen import fusion, machine


@pytest.fixture(autouse=True)
def needs_llvm():
    if not machine.is_available():
        pytest.skip("llvmlite or the C extension is missing")


@pytest.fixture
def always(monkeypatch):
    """Generate code for everything that can have it, however small."""
    monkeypatch.setattr(fusion, "REPAYING_CALLS", 1e30)
