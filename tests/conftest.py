import pytest

from parallel_ad.compiler.codegen import fusion


def pytest_addoption(parser):
    parser.addoption(
        "--always-generate",
        action="store_true",
        help="generate machine code for every plan, however small, which takes long",
    )


def pytest_configure(config):
    if config.getoption("--always-generate"):
        fusion.REPAYING_CALLS = 1e30


@pytest.fixture
def no_generated_code(monkeypatch):
    """For tests of the plans that the other passes make."""
    monkeypatch.setattr(fusion, "REPAYING_CALLS", 0)
