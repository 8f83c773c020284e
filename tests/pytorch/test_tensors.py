"""A call leaves PyTorch's tensors as PyTorch's own operations would, and reads the values that they show."""

import numpy as np
import pytest
import torch
from torch import nn

import dparrays as dpa
from dparrays import torch as dpt
from dparrays.planning import threads
from dparrays.runtime import Operation
from tests.pytorch.support import TORCH_DEVICE, flat, leaves


def randn(*shape):
    return leaves(shape, dtype=torch.float32)[0].detach()


def assert_resizable(*tensors):
    for tensor in tensors:
        storage = tensor.untyped_storage()
        storage.resize_(storage.nbytes() + 4096)


@pytest.mark.parametrize("width", [5, 50_000])
def test_operands_and_results_stay_resizable(width):
    x, weight, out = randn(2, 4, width), randn(4), randn(2, 4, width)
    lengths = torch.tensor([3, 2], dtype=torch.int16, device=TORCH_DEVICE)  # checked on the host
    y, stats = dpa.group_norm(x, 2, weight, lengths=lengths, return_stats=True)
    dpa.group_norm(x, 2, dpa.freeze(weight), lengths=lengths, out=out)
    dpa.asarray(x)
    torch.testing.assert_close(out, y)
    assert_resizable(x, weight, lengths, out, y, stats.mean, stats.count)


@pytest.mark.usefixtures("served")
@pytest.mark.parametrize(
    "layer", [nn.GroupNorm(2, 4), nn.ConvTranspose1d(4, 4, 4, 2), nn.LSTM(5, 7)], ids=type
)
def test_a_converted_layer_leaves_tensors_resizable(layer):
    x = randn(2, 4, 5).requires_grad_()
    results = flat(dpt.convert(layer.to(TORCH_DEVICE))(x))
    results[0].sum().backward()
    assert_resizable(x, x.grad, *results, *layer.parameters(), *(p.grad for p in layer.parameters()))


def test_out_is_a_write_for_autograd():
    weight, saved = randn(3).requires_grad_(), randn(3)
    loss = (weight * saved).sum()
    dpa.activate(randn(3), "relu", out=saved)
    assert saved._version == 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        assert dpa.activate(saved, "relu", out=randn(3)).equal(saved)


def test_a_lazily_negated_tensor_gives_its_values():
    z = torch.complex(randn(2, 4, 5).flip(0), randn(2, 4, 5))
    lazy, values = z.conj().imag, -z.imag
    assert lazy.is_neg()
    expected = torch.group_norm(values, 2, values[0, :, 0])
    for module in dpa, dpt:
        torch.testing.assert_close(module.group_norm(lazy, 2, lazy[0, :, 0]), expected)
    for converted in dpa.asnumpy(lazy), dpa.asnumpy(dpa.asarray(lazy)), np.asarray(dpa.freeze(lazy)):
        np.testing.assert_array_equal(converted, values.cpu())
    with pytest.raises(TypeError, match="out must not be a lazily negated"):
        dpa.activate(values, out=lazy)


def test_a_tensor_without_plain_memory_is_refused():
    freed = randn(3)
    freed.untyped_storage().resize_(0)
    for x in freed, randn(3).to_sparse(), randn(3).to("meta"):
        with pytest.raises(TypeError, match="tensors must be plain ones"):
            dpa.activate(x)


@pytest.mark.parametrize(
    "call",
    [
        lambda masked: dpa.activate(masked),
        lambda masked: dpa.activate(np.ones(2), out=masked),
        lambda masked: dpa.group_norm(np.ones((1, 2)), 1, masked),
        lambda masked: dpa.conv(np.ones((1, 1, 2)), [[masked]]),
        lambda masked: dpt.group_norm(randn(1, 2), 1, masked),
        dpa.asarray,
        dpa.asnumpy,
        dpa.freeze,
    ],
)
def test_a_masked_array_is_refused(call):
    with pytest.raises(TypeError, match="masked array"):
        call(np.ma.array([1.0, 2.0], mask=[False, True]))


@pytest.mark.skipif(TORCH_DEVICE != "cpu", reason="threads are the CPU's")
def test_both_passes_obey_pytorchs_thread_count(monkeypatch):
    allowed, run, before = [], Operation.__call__, torch.get_num_threads()
    monkeypatch.setattr(
        Operation, "__call__", lambda *given: allowed.append(threads.allowed()) or run(*given)
    )
    monkeypatch.setattr(threads._Limits, "shared", 2)
    torch.set_num_threads(1)
    try:
        dpt.group_norm(randn(2, 4, 5).requires_grad_(), 2).sum().backward()
    finally:
        torch.set_num_threads(before)
    assert (allowed, threads.allowed()) == ([1, 1], 2)


def test_numpy_numbers_are_options_of_a_compiled_call():
    def run(x, groups, window, eps):
        return dpt.avg_pool(dpt.group_norm(x, groups, eps=eps), (window,), stride=window)

    torch.compiler.reset()
    x, compiled = randn(2, 4, 6), torch.compile(run, fullgraph=True, backend="aot_eager")
    for groups, window in (2, 3), (4, 2):
        found = compiled(x, np.int64(groups), np.int32(window), np.float32(0.5))
        torch.testing.assert_close(found, torch.avg_pool1d(torch.group_norm(x, groups, eps=0.5), window))
