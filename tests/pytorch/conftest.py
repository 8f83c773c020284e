import pytest

from dparrays.torch import serving


@pytest.fixture
def served(monkeypatch):
    """Converted layers take even the small calls of tests, which they would leave to PyTorch."""
    monkeypatch.setattr(serving, "_is_forced", lambda: True)
