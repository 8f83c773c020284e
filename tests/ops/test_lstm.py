from typing import NamedTuple

import numpy as np
import pytest
import torch

import dparrays as dpa
from tests import oracles
from tests.ops.autograd import checked_at_once
from tests.support import (
    DRAWS,
    assert_close,
    check_into_guarded_out,
    normal,
    on_device,
    results_of,
    usual,
    viewed,
)


class Case(NamedTuple):
    directions: int
    dtype: str
    view: str
    separate: bool = False  # an input for each direction
    time_major: bool = False
    reverse: tuple = (False, True)
    cell: tuple = ()


CASES = [
    Case(2, "float32", "first"),
    Case(
        2,
        "float32",
        "padded",
        separate=True,
        time_major=True,
        reverse=(True, False),
        cell=(("gates", "figo"),),
    ),
    Case(
        1, "float16", "stepped", reverse=(True,), cell=(("gates", "iofg"), ("clip", 0.8), ("peephole", True))
    ),
    Case(2, "float64", "yxfb", separate=True, reverse=(False, False), cell=(("input_forget", True),)),
]


def draw(rng, case):
    """x as (B, T, D, I), with NaN past each length, and as the call takes it."""
    batch, steps, inputs = rng.integers(1, [rng.choice([9, 130]), 14, 70])
    hidden, lengths = int(rng.choice([1, 7, 32, 41])), rng.integers(0, steps + 1, batch)
    x = normal(rng, (batch, steps, case.directions if case.separate else 1, inputs), case.dtype)
    x[np.arange(steps) >= lengths[:, None]] = np.nan
    given = x if case.separate else x[:, :, 0]
    weight = normal(rng, (case.directions, 4 * hidden, inputs), case.dtype, inputs**-0.5)
    bias = normal(rng, weight.shape[:2], case.dtype)
    projected = oracles.lstm_project(np.repeat(x, case.directions // x.shape[2], 2), weight, bias, lengths)
    return viewed(swap(given, case), case.view), weight, bias, lengths, projected


def swap(sequences, case):
    return sequences.swapaxes(0, 1) if case.time_major else sequences


@pytest.mark.parametrize("case", usual(CASES, but=[2, 3]), ids=str)
def test_every_projection_kernel_matches_the_oracle(case):
    rng = np.random.default_rng(1)
    for _ in range(2 * DRAWS):
        x, weight, bias, lengths, expected = draw(rng, case)
        args = (x, viewed(weight, case.view), bias)
        options = {"lengths": lengths, "time_major": case.time_major}
        check_into_guarded_out(dpa.lstm_project, args, options, swap(expected, case), case.dtype, case.view)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_kernel_matches_the_oracle(case):
    rng = np.random.default_rng(2)
    for _ in range(2 * DRAWS):
        x, weight_ih, bias, lengths, projected = draw(rng, case)
        hidden, cell = weight_ih.shape[1] // 4, dict(case.cell)
        weight_hh = normal(rng, (case.directions, 4 * hidden, hidden), case.dtype, hidden**-0.5)
        state = normal(rng, (2, case.directions, len(lengths), hidden), case.dtype)
        if "peephole" in cell:
            cell["peephole"] = normal(rng, (case.directions, 3 * hidden), case.dtype)
        y, last = oracles.lstm(projected, weight_hh, lengths, state=state, reverse=case.reverse, **cell)
        args = (x, viewed(weight_ih, case.view), viewed(weight_hh, case.view), viewed(bias, case.view))
        options = {
            "lengths": on_device(lengths),
            "state": [viewed(a, case.view) for a in state],
            "reverse": case.reverse,
        }
        for found, found_last in results_of(dpa.lstm, *args, time_major=case.time_major, **options, **cell):
            assert found.dtype == found_last[0].dtype == found_last[1].dtype == case.dtype
            assert found.flags.c_contiguous
            for array, expected in zip((found, *found_last), (swap(y, case), *last), strict=True):
                assert_close(array, expected, context=f"for {y.shape}")


@pytest.mark.parametrize("hidden", [1, 100, 300])
def test_matches_pytorch_on_packed_sequences(hidden):
    torch.manual_seed(0)
    layer, lengths = (torch.nn.LSTM(9, hidden, bidirectional=True, batch_first=True).double(), [3, 7, 1, 5])
    x = torch.randn(4, 7, 9).double()
    with torch.no_grad():
        y, last = layer(
            torch.nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        )
    y = torch.nn.utils.rnn.pad_packed_sequence(y, batch_first=True)[0].reshape(4, 7, 2, hidden)
    weight_ih, weight_hh, *biases = (
        torch.stack(p).detach().float().numpy() for p in zip(*layer.all_weights, strict=True)
    )
    x = on_device(x.float().numpy())
    projected = dpa.lstm_project(x, weight_ih, sum(biases), lengths=lengths)
    results = results_of(dpa.lstm, x, weight_ih, weight_hh, sum(biases), lengths=lengths)
    for found, found_last in results + results_of(dpa.lstm, projected, None, weight_hh, lengths=lengths):
        for array, expected in zip((found, *found_last), (y, *last), strict=True):
            assert_close(array, expected)


def one_unit(rows, **options):
    x = on_device(np.array(rows, "float32")[..., None])
    return results_of(dpa.lstm, x, np.ones((4, 1), "float32"), np.full((4, 1), 0.5, "float32"), **options)


def test_length_zero_keeps_its_state():
    state = np.array([[[0.3], [0]], [[0.7], [0]]], "float32")
    for y, (h, c) in one_unit([[1], [1]], lengths=[0, 1], state=tuple(state)):
        assert_close(y, [[[0]], [[0.369606]]])
        assert_close(h, [[0.3], [0.369606]])
        assert dpa.asnumpy(c)[0] == state[1, 0]


def test_unsorted_lengths():
    for _, (h, _) in one_unit([[1, 2, 3]] * 3, lengths=[1, 3, 2]):
        assert_close(h.ravel(), [0.369606, 0.948218, 0.791236])


def test_reversal_leaves_the_padding_behind():
    for y, _ in one_unit([[1, 2, 9]], lengths=[2], reverse=True):
        assert_close(y.ravel(), [0.686811, 0.608283, 0])


def test_lengths_default_to_every_step():
    for y, _ in one_unit([[1, 2, 3]]):
        assert_close(y.ravel(), [0.369606, 0.791236, 0.948218])


def test_no_steps_returns_the_initial_state():
    state = np.array([[[0.25]], [[0.5]]], "float32")
    for y, last in one_unit([[]], state=tuple(state)):
        assert y.shape == (1, 0, 1)
        assert [dpa.asnumpy(a).item() for a in last] == [0.25, 0.5]


@checked_at_once
@pytest.mark.parametrize("length", [-1, 3, 2**32 + 1])
def test_a_program_refuses_a_length_out_of_range(length):
    x, weight = (on_device(np.ones(shape, "float32")) for shape in ((2, 2, 1), (4, 1)))
    for call in (
        lambda x, lengths: dpa.lstm(x, weight, weight, lengths=lengths)[0],
        lambda x, lengths: dpa.group_norm(x, 1, lengths=lengths, layout="nwc"),
    ):
        with pytest.raises(ValueError, match=f"the steps of x, but one is {length}"):
            dpa.jit(call)(x, on_device(np.array([1, length])))
