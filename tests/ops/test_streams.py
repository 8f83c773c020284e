import numpy as np
import pytest

import dparrays as dpa
from tests.support import FULL, assert_close, normal, on_device


def test_no_clicks_between_chunks():
    stream = dpa.ConvTransposeStream(
        np.array([[[1, 10, 100]]], "float32"), np.array([0.5], "float32"), stride=2
    )
    for _ in range(2):  # flush resets it
        parts = [stream.push(on_device(np.array([[chunk]], "float32"))) for chunk in ([1], [2, 3])] + [
            stream.flush()
        ]
        assert [dpa.asnumpy(p).ravel().tolist() for p in parts] == [
            [1.5, 10.5],
            [102.5, 20.5, 203.5, 30.5],
            [300.5],
        ]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("size", "options"),
    [
        (4, {"stride": 2, "padding": 1}),
        (2, {"stride": 5, "padding": [(0, 3)]}),
        (3, {"dilation": 3, "padding": [(9, 2)]}),
        (4, {"padding": "same_lower", "dilation": 2}),
        (2, {"padding": "same", "stride": 3}),
    ],
    ids=str,
)
def test_chunks_of_any_size_join_to_the_one_shot_result(size, options, transposed):
    rng, options = np.random.default_rng(size), options | {"layout": "nwc"}
    weight, bias = normal(rng, (16, 16, size)), normal(rng, 16)
    op, make = (dpa.conv_transpose, dpa.ConvTransposeStream) if transposed else (dpa.conv, dpa.ConvStream)
    stream = make(weight, bias, **options)
    for _ in range(20 if FULL else 5):
        x = normal(rng, (2, rng.integers(12, 40), 16))
        chunks = np.split(x, np.sort(rng.integers(0, x.shape[1], rng.integers(0, 20))), 1)
        parts = [dpa.asnumpy(stream.push(on_device(chunk))) for chunk in chunks] + [
            dpa.asnumpy(stream.flush())
        ]
        assert_close(np.concatenate(parts, 1), dpa.asnumpy(op(on_device(x), weight, bias, **options)))


def test_a_bad_chunk_leaves_the_stream_as_it_was():
    stream, chunk = dpa.ConvStream(np.ones((1, 1, 2), "float32")), np.ones((1, 1, 1), "float32")
    with pytest.raises(ValueError, match="channels"):
        stream.push(np.ones((1, 2, 1), "float32"))
    assert stream.push(chunk).shape == (1, 1, 0)
    chunk[...] = 2  # the stream has its own copy
    for bad, error in (
        (np.ones((2, 1, 1), "float32"), ValueError),
        (chunk[0], ValueError),
        (chunk.astype("f2"), TypeError),
    ):
        with pytest.raises(error, match="chunk"):
            stream.push(bad)
    assert stream.push(chunk).item() == 3


@pytest.mark.parametrize("make", [dpa.ConvStream, dpa.ConvTransposeStream])
@pytest.mark.parametrize("option", [{"precision": "int4"}, {"stride": 2**33}, {"padding": 2**33}], ids=str)
def test_a_bad_option_is_refused_before_the_first_chunk(make, option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be"):
        make(np.ones((1, 1, 3)), **option)


def test_same_padding_that_depends_on_the_length_is_refused():
    with pytest.raises(ValueError, match="depends on the signal's length"):
        dpa.ConvStream(np.ones((1, 1, 3)), stride=2, padding="same")
