import pytest

from parallel_ad.compiler.codegen import fusion


@pytest.fixture
def no_generated_code(monkeypatch):
    """For tests of the plans that the other passes make."""
    monkeypatch.setattr(fusion, "REPAYING_CALLS", 0)
