import pytest

from dparrays.numpy.function import Jitted


@pytest.fixture
def traces(monkeypatch):
    """Gains an entry whenever a `jit` function is traced."""
    entries, trace = [], Jitted._trace
    monkeypatch.setattr(Jitted, "_trace", lambda *call: entries.append(None) or trace(*call))
    return entries
