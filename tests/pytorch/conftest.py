import pytest
import torch

from dparrays.torch import serving


@pytest.fixture
def served(monkeypatch):
    """Converted layers take even the small calls of tests, which they would leave to PyTorch."""
    monkeypatch.setattr(serving, "_is_forced", lambda: True)


@pytest.fixture
def fresh_start(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch._dynamo.reset()
    torch.manual_seed(0)
