import signal

import pytest
from fuzz.verifying import verify_every_pass

from parallel_ad.backends.cpu.codegen import fusion


def pytest_addoption(parser):
    parser.addoption(
        "--always-generate",
        action="store_true",
        help="generate machine code for every plan, however small, which takes long",
    )


def pytest_configure(config):
    # A background job is started with Ctrl-C ignored, and the tests of Ctrl-C would never end.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    verify_every_pass()
    if config.getoption("--always-generate"):
        fusion.REPAYING_CALLS = 1e30


@pytest.fixture
def no_generated_code(monkeypatch):
    """For tests of the plans that the other passes make."""
    monkeypatch.setattr(fusion, "REPAYING_CALLS", 0)
