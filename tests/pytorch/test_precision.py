"""`precision=` reaches the kernels, by every way that leads to a convolution."""

import pytest
import torch

import dparrays as dpa
from dparrays import torch as dpt
from dparrays.planning import selector
from dparrays.problems import ConvolutionBackward
from dparrays.runtime import operation
from tests.pytorch.support import leaves


@pytest.fixture
def asked(monkeypatch):
    """The convolutions that kernels are chosen for."""
    problems, choose = [], selector.choose

    def spy(name, implementations, problem, *rest, **options):
        if name.startswith("conv"):
            problems.append(problem.forward if isinstance(problem, ConvolutionBackward) else problem)
        return choose(name, implementations, problem, *rest, **options)

    monkeypatch.setattr(selector, "choose", spy)
    monkeypatch.setattr(operation, "_programs", {})
    return problems


@pytest.mark.parametrize("precision", ["float32", "direct", "tf32"])
@pytest.mark.parametrize(
    ("name", "stream"), [("conv", dpa.ConvStream), ("conv_transpose", dpa.ConvTransposeStream)]
)
def test_precision_reaches_the_kernels(name, stream, precision, asked):
    x, weight = leaves((2, 4, 5), (4, 4, 2))
    y = getattr(dpt, name)(x, weight, precision=precision)
    y.sum().backward()
    stream(weight.detach(), precision=precision).push(x.detach()[:1])
    assert len(asked) == 3
    assert {each.precision for problem in asked for each in (problem, problem.adjoint())} == {precision}
    torch.testing.assert_close(y, getattr(torch.nn.functional, f"{name}1d")(x, weight))
