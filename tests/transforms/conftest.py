import pytest

from parallel_ad.transforms import fallback


@pytest.fixture
def only_traced(monkeypatch):
    """A Python loop gives the right results too, and would hide a fault in tracing."""
    monkeypatch.setattr(fallback, "_in_python", lambda why, *_: pytest.fail(why))
