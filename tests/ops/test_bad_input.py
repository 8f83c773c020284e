import numpy as np
import pytest

import dparrays as dpa
from tests.support import on_device


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


CALLS = {
    "conv_transpose": ({"x": ones(2, 4, 3, 3), "weight": ones(4, 2, 2, 2)}, (2, 2, 4, 4)),
    "conv": ({"x": ones(2, 4, 3), "weight": ones(2, 4, 2)}, (2, 2, 2)),
    "conv_backward": ({"grad": ones(2, 2, 2), "x": ones(2, 4, 3), "weight": ones(2, 4, 2)}, None),
    "avg_pool": ({"x": ones(2, 4, 4), "window": 2}, (2, 4, 2)),
    "lstm_backward": (
        {"grad": None, "x": ones(2, 3, 5), "weight_ih": ones(8, 5), "weight_hh": ones(8, 2)},
        None,
    ),
    "group_norm": ({"x": ones(2, 4, 3), "groups": 2}, (2, 4, 3)),
    "group_norm_backward": ({"grad": ones(2, 4, 3), "x": ones(2, 4, 3), "groups": 2}, None),
    "avg_unpool": ({"x": ones(2, 4, 3), "window": 2}, (2, 4, 6)),
    "lstm_project": ({"x": ones(2, 3, 5), "weight": ones(8, 5)}, (2, 3, 8)),
    "lstm": ({"x": ones(2, 3, 5), "weight_ih": ones(2, 8, 5), "weight_hh": ones(2, 8, 2)}, None),
    "linear": ({"x": ones(2, 3), "weight": ones(4, 3)}, (2, 4)),
    "linear_backward": ({"grad": ones(2, 4), "x": ones(2, 3), "weight": ones(4, 3)}, None),
    "resize": ({"x": ones(2, 4, 3), "size": 5}, (2, 4, 5)),
    "resize_backward": ({"grad": ones(2, 4, 5), "x": ones(2, 4, 3), "size": 5}, None),
    "max_unpool": ({"x": ones(2, 4, 3), "indices": ones(2, 4, 3, dtype=int), "window": 2}, (2, 4, 6)),
    "max_pool": ({"x": ones(2, 4, 4), "window": 2}, (2, 4, 2)),
    "max_pool_backward": ({"grad": ones(2, 4, 2), "x": ones(2, 4, 4), "window": 2}, None),
    "batch_norm": ({"x": ones(2, 4, 3)}, (2, 4, 3)),
    "batch_norm_backward": ({"grad": ones(2, 4, 3), "x": ones(2, 4, 3)}, None),
    "layer_norm": ({"x": ones(2, 4, 3)}, (2, 4, 3)),
    "layer_norm_backward": ({"grad": ones(2, 4, 3), "x": ones(2, 4, 3)}, None),
    "rms_norm": ({"x": ones(2, 4, 3)}, (2, 4, 3)),
    "softmax": ({"x": ones(2, 3)}, (2, 3)),
    "log_softmax_backward": ({"grad": ones(2, 3), "x": ones(2, 3)}, None),
    "activate": ({"x": ones(3)}, (3,)),
    "reorder": ({"x": ones(1, 2, 3), "source": "ncw", "target": "nwc"}, None),
}

MISTAKES = [
    ("conv_transpose", {"weight": ones(6, 2, 2, 2)}, ValueError, "weight.* 4 channels.*not 6"),
    ("conv_transpose", {"weight": ones(4, 2, 2)}, ValueError, "weight.*2 spatial axes"),
    ("conv_transpose", {"weight": None}, TypeError, "weight"),
    ("conv_transpose", {"weight": ones(4, 2, 2, 2, dtype=int)}, TypeError, "weight.*int64"),
    ("conv_transpose", {"groups": 3}, ValueError, "groups must divide the 4.*3"),
    ("conv_transpose", {"groups": 0}, ValueError, "groups.*at least 1"),
    ("conv_transpose", {"stride": 0}, ValueError, "stride.*at least 1, not 0"),
    ("conv_transpose", {"stride": 1.0}, TypeError, "stride.*integer"),
    ("conv_transpose", {"stride": (1, 1, 1)}, ValueError, "stride.*2 spatial axes, not 3"),
    ("conv_transpose", {"dilation": (1, 0)}, ValueError, "dilation"),
    ("conv_transpose", {"padding": -1}, ValueError, "padding.*at least 0"),
    ("conv_transpose", {"padding": 2}, ValueError, "output size.*padding"),
    ("conv_transpose", {"padding": "full"}, ValueError, "padding 'full'"),
    ("conv_transpose", {"padding": [(1, 1, 1), 0]}, ValueError, "padding.*pair"),
    ("conv_transpose", {"output_size": 0}, ValueError, "output_size"),
    ("conv_transpose", {"bias": ones(4)}, ValueError, r"bias.*\(2,\).*\(4,\)"),
    ("conv_transpose", {"residual": ones(1, 2, 4, 4)}, ValueError, "residual"),
    ("conv_transpose", {"layout": "nchq"}, ValueError, "layout 'nchq'"),
    ("conv_transpose", {"layout": "nchh"}, ValueError, "layout 'nchh'"),
    ("conv_transpose", {"layout": "ncw"}, ValueError, "layout.*3 axes.*4"),
    ("conv_transpose", {"layout": 4}, TypeError, "layout"),
    ("conv_transpose", {"x": ones(2, 4, 3, 3, dtype="int32")}, TypeError, "x.*int32"),
    ("conv_transpose", {"x": ones(2, 4)}, ValueError, "x must have 3 to 5 axes"),
    ("conv_transpose", {"x": "image"}, TypeError, "x.*str"),
    ("conv", {"weight": ones(2, 3, 2)}, ValueError, "weight.* 4 channels.*not 3"),
    ("conv", {"weight": ones(3, 2, 2), "groups": 2}, ValueError, "groups must divide the 3 output"),
    ("conv", {"dilation": 3}, ValueError, "window of 4 cells does not fit 3"),
    ("conv", {"stride": 0}, ValueError, "stride"),
    ("conv", {"precision": "int4"}, ValueError, "precision.*'direct'.*not 'int4'"),
    ("conv", {"precision": None}, TypeError, "precision"),
    ("conv_transpose", {"precision": np.float32}, TypeError, "precision"),
    ("conv_backward", {"precision": "fast"}, ValueError, "precision"),
    ("conv", {"stride": 2**32 + 1}, ValueError, "stride must be at most 4294967296"),
    ("conv", {"padding": [(0, 2**40)]}, ValueError, "padding must be at most 4294967296"),
    ("conv", {"weight": ones(2, 4, 4), "dilation": 2**31}, ValueError, "dilation.*2147483648 for 4 taps"),
    ("conv_backward", {"dilation": 2**62}, ValueError, "dilation must be at most"),
    ("conv_transpose", {"stride": 10**400}, ValueError, "stride must be at most.*about 1e400"),
    ("conv_transpose", {"output_padding": 2**33}, ValueError, "output_padding must be at most"),
    ("avg_pool", {"window": 2**33, "padding": "same"}, ValueError, "window must be at most"),
    ("avg_unpool", {"stride": 2**33}, ValueError, "stride must be at most"),
    ("group_norm", {"eps": 10**400}, ValueError, "eps must fit a float"),
    ("group_norm", {"out_scale": 10**400}, ValueError, "out_scale must fit a float"),
    ("group_norm_backward", {"eps": -(10**400)}, ValueError, "eps must fit a float.*about -1e400"),
    ("lstm", {"clip": 10**400}, ValueError, "clip must fit a float"),
    ("conv_backward", {"grad": ones(2, 2, 3)}, ValueError, r"grad.*\(2, 2, 2\)"),
    ("conv_backward", {"wrt": ("weights",)}, ValueError, "wrt.*'weights'"),
    ("avg_pool", {"padding": 2}, ValueError, "padding must be below"),
    ("avg_pool", {"window": 5}, ValueError, "does not fit"),
    ("lstm_backward", {"grad": ones(2, 3, 8)}, ValueError, "grad"),
    ("lstm_backward", {"grad_state": (ones(2, 3), None)}, ValueError, "grad_state"),
    ("lstm_backward", {"saved": "record"}, TypeError, "saved"),
    ("group_norm", {"lengths": [1, 4]}, ValueError, r"lengths\[1\] is 4"),
    ("group_norm", {"x": ones(2, 4, 3, dtype="int16")}, TypeError, "x.*int16"),
    ("group_norm", {"dtype": "int32"}, TypeError, "dtype.*int32"),
    ("group_norm", {"dtype": "int8"}, TypeError, "out must have the type"),
    ("group_norm", {"out_scale": 0.5}, ValueError, "out_scale.*int8"),
    ("group_norm_backward", {"x": ones(2, 4, 3, dtype="int8")}, TypeError, "x.*int8"),
    ("group_norm", {"groups": 3}, ValueError, "groups must divide the 4.*3"),
    ("group_norm", {"x": ones(2, 0, 3)}, ValueError, "at least one channel"),
    ("group_norm", {"weight": ones(2)}, ValueError, "weight"),
    ("group_norm", {"bias": [[1], [2, 3]]}, ValueError, "bias"),
    ("group_norm", {"eps": -1}, ValueError, "eps"),
    ("group_norm", {"stats": (0, 1)}, TypeError, "stats.*GroupStats"),
    ("group_norm", {"stats": dpa.GroupStats(ones(2, 2), ones(2))}, ValueError, "stats.var"),
    ("group_norm_backward", {"grad": ones(2, 4, 2)}, ValueError, "grad"),
    ("group_norm_backward", {"saved": dpa.GroupStats(ones(2), ones(2))}, ValueError, "saved.mean"),
    ("avg_unpool", {"window": 0}, ValueError, "window"),
    ("avg_unpool", {"stride": 0}, ValueError, "stride"),
    ("avg_unpool", {"padding": 2}, ValueError, "padding must be below"),
    ("avg_unpool", {"output_size": 4}, ValueError, "output_size must be above 4"),
    ("avg_unpool", {"divide": "no"}, TypeError, "divide"),
    ("lstm_project", {"lengths": [1, -1]}, ValueError, r"lengths\[1\] is -1"),
    ("lstm_project", {"lengths": [4, 1]}, ValueError, r"3 steps.*lengths\[0\] is 4"),
    ("lstm_project", {"lengths": [2**32 + 1, 1]}, ValueError, "lengths"),
    ("lstm_project", {"lengths": [1.0, 2.0]}, TypeError, "lengths.*integers"),
    ("lstm_project", {"lengths": [1]}, ValueError, "lengths"),
    ("lstm_project", {"weight": ones(8, 4)}, ValueError, r"weight.*\(8, 5\)"),
    ("lstm_project", {"weight": ones(7, 5)}, ValueError, "weight.*4H"),
    ("lstm", {"lengths": [0, 4]}, ValueError, "lengths"),
    ("lstm", {"weight_hh": ones(2, 8, 3)}, ValueError, "weight_hh"),
    ("lstm", {"weight_ih": None}, ValueError, "x must have 4H = 8"),
    ("lstm", {"x": ones(2, 3, 1, 5)}, ValueError, "x must be"),
    ("lstm", {"state": (ones(2, 2), ones(2, 2))}, ValueError, "state"),
    ("lstm", {"state": ones(2, 2, 2)}, TypeError, "state.*pair"),
    ("lstm", {"reverse": [True]}, ValueError, "reverse"),
    ("lstm", {"gates": "ifgg"}, ValueError, "gates"),
    ("lstm", {"clip": -1}, ValueError, "clip"),
    ("lstm", {"peephole": ones(2, 8)}, ValueError, "peephole"),
    ("activate", {"activation": "rellu"}, ValueError, "activation 'rellu'.*relu"),
    ("activate", {"activation": "pow"}, ValueError, "1 parameters, not 0"),
    ("activate", {"activation": ("elu", 10**400)}, ValueError, "must fit a float"),
    ("activate", {"activation": ("relu", 1)}, ValueError, "0 parameters, not 1"),
    ("activate", {"activation": ("clamp", 6, 0)}, ValueError, "lower limit"),
    ("activate", {"activation": 3}, TypeError, "activation"),
    ("reorder", {"target": "nhc"}, ValueError, "same axes"),
    ("reorder", {"source": "nc?"}, ValueError, "source"),
    ("reorder", {"source": "hwc", "target": None}, ValueError, "same axes"),
    ("activate", {"activation": ("elu", 10**400)}, ValueError, "parameter"),
    ("conv", {"padding_mode": "mirror"}, ValueError, "padding_mode.*'reflect'.*not 'mirror'"),
    ("conv", {"padding_mode": None}, TypeError, "padding_mode"),
    ("conv", {"x": ones(2, 4, 0), "padding": 2, "padding_mode": "wrap"}, ValueError, "at least one cell"),
    ("conv", {"x": ones(2, 4, 3, dtype="int32")}, TypeError, "x.*uint16.*not int32"),
    ("conv", {"x": ones(2, 3), "weight": ones(2, 1, 2), "layout": "nw"}, ValueError, "no channel axis"),
    ("conv", {"x": ones(2, 4), "layout": "nc"}, ValueError, "must name a spatial axis"),
    ("conv", {"x": ones(4, 3)}, ValueError, "layout such as 'hw'"),
    ("conv", {"layout": ""}, ValueError, "layout ''"),
    ("linear", {"weight": ones(3, 4)}, ValueError, r"weight must be \(outputs, 3\).*\(3, 4\)"),
    ("linear", {"x": ones()}, ValueError, "at least one axis"),
    ("linear", {"bias": ones(3)}, ValueError, r"bias.*\(4,\)"),
    ("linear", {"residual": ones(4)}, ValueError, "residual"),
    ("linear", {"precision": "int4"}, ValueError, "precision"),
    ("linear_backward", {"grad": ones(2, 3)}, ValueError, r"grad.*\(2, 4\)"),
    ("linear_backward", {"activation": abs}, TypeError, "no known derivative"),
    ("resize", {"scale": 2}, ValueError, "exactly one of size and scale"),
    ("resize", {"size": None}, ValueError, "exactly one of size and scale"),
    ("resize", {"size": 0}, ValueError, "size must be at least 1"),
    ("resize", {"size": 2.0}, TypeError, "size must be an integer"),
    ("resize", {"size": None, "scale": 0.1}, ValueError, "scale 0.1 leaves none of 3"),
    ("resize", {"size": None, "scale": float("inf")}, ValueError, "scale must be above 0 and at most"),
    ("resize", {"size": None, "scale": float("nan")}, ValueError, "scale"),
    ("resize", {"size": None, "scale": 10**400}, ValueError, "scale must fit a float"),
    ("resize", {"size": None, "scale": (2, 2)}, ValueError, "scale must have one entry"),
    ("resize", {"mode": "bilinear"}, ValueError, "mode.*'linear'.*not 'bilinear'"),
    ("resize", {"align_corners": True}, ValueError, "align_corners.*not 'nearest'"),
    ("resize", {"x": ones(2, 4, 0)}, ValueError, "at least one cell"),
    ("resize_backward", {"grad": ones(2, 4, 3)}, ValueError, r"grad.*\(2, 4, 5\)"),
    ("max_unpool", {"indices": ones(2, 4, 3)}, TypeError, "indices.*integers, not float32"),
    ("max_unpool", {"indices": None}, TypeError, "indices.*not None"),
    ("max_unpool", {"indices": ones(2, 4, 2, dtype=int)}, ValueError, r"indices.*\(2, 4, 3\)"),
    ("max_unpool", {"output_size": 0}, ValueError, "output_size"),
    ("max_pool", {"window": 0}, ValueError, "window must be at least 1"),
    ("max_pool", {"dilation": 4}, ValueError, "window of 5 cells does not fit 4"),
    ("max_pool", {"dilation": 2**33}, ValueError, "dilation must be at most"),
    ("max_pool", {"padding": 2}, ValueError, "padding must be below"),
    ("max_pool", {"return_indices": "yes"}, TypeError, "return_indices"),
    ("max_pool", {"ceil_mode": None}, TypeError, "ceil_mode"),
    ("max_pool", {"x": ones(2, 4, 4, dtype="int32")}, TypeError, "x.*uint16.*not int32"),
    ("max_pool", {"x": ones(2, 4, 0)}, ValueError, "at least one cell"),
    ("max_pool_backward", {"grad": ones(2, 4, 4)}, ValueError, r"grad.*\(2, 4, 2\)"),
    ("batch_norm", {"stats": (ones(4), ones(3))}, ValueError, r"stats.var.*\(4,\).*each channel"),
    ("batch_norm", {"stats": (ones(4),)}, TypeError, "stats.*pair.*tuple of 1"),
    ("batch_norm", {"stats": (ones(4), None)}, TypeError, "stats.*not None"),
    ("batch_norm", {"stats": dpa.GroupStats(ones(2, 4), ones(2, 4))}, ValueError, r"stats.mean.*\(4,\)"),
    ("batch_norm", {"weight": ones(3)}, ValueError, r"weight.*\(4,\)"),
    ("batch_norm", {"x": ones(4)}, ValueError, "x must have 2 to 5 axes"),
    ("batch_norm", {"x": ones(2, 4, 3, dtype="uint8")}, TypeError, "x.*uint8"),
    ("batch_norm", {"eps": float("nan")}, ValueError, "eps"),
    ("batch_norm_backward", {"grad": ones(2, 4)}, ValueError, "grad"),
    ("batch_norm_backward", {"saved": (ones(4), ones(4))}, TypeError, "saved.*GroupStats"),
    ("layer_norm", {"axis": 3}, ValueError, "axis must be at most 2, not 3"),
    ("layer_norm", {"axis": (0, 2)}, ValueError, "axis.*adjacent"),
    ("layer_norm", {"axis": (2, -1)}, ValueError, "axis.*named once"),
    ("layer_norm", {"axis": ()}, ValueError, "axis"),
    ("layer_norm", {"axis": 1.0}, TypeError, "axis.*integer"),
    ("layer_norm", {"axis": (1, 2), "bias": ones(12)}, ValueError, r"bias.*\(4, 3\)"),
    ("layer_norm", {"residual": ones(3)}, ValueError, "residual"),
    ("layer_norm", {"eps": 10**400}, ValueError, "eps must fit a float"),
    ("layer_norm_backward", {"activation": abs}, TypeError, "no known derivative"),
    ("rms_norm", {"weight": ones(4)}, ValueError, r"weight.*\(3,\)"),
    ("rms_norm", {"eps": -1}, ValueError, "eps"),
    ("softmax", {"axis": -3}, ValueError, "axis must be at least -2"),
    ("softmax", {"axis": (0, 1)}, TypeError, "axis.*integer"),
    ("softmax", {"x": ones(2, 3, dtype=int)}, TypeError, "x.*int64"),
    ("log_softmax_backward", {"grad": ones(3)}, ValueError, r"grad.*\(2, 3\)"),
]


@pytest.mark.parametrize(
    ("op", "change", "error", "message"), MISTAKES, ids=lambda v: v if isinstance(v, str) else ""
)
def test_a_mistake_is_named_and_nothing_is_written(op, change, error, message):
    arguments, shape = CALLS[op]
    arguments = {k: on_device(v) if isinstance(v, np.ndarray) else v for k, v in (arguments | change).items()}
    if shape:
        arguments["out"] = on_device(np.full(shape, 7, "float32"))
    with pytest.raises(error, match=message):
        getattr(dpa, op)(**arguments)
    if shape:
        assert (dpa.asnumpy(arguments["out"]) == 7).all()


@pytest.mark.parametrize("op", [op for op, (_, shape) in CALLS.items() if shape])
def test_a_wrong_out(op):
    arguments, shape = CALLS[op]
    broadcast = np.lib.stride_tricks.as_strided(ones(1), shape, [0] * len(shape))
    read_only = ones(*shape)
    read_only.flags.writeable = False
    for out, error, message in [
        (ones(*shape, 1), ValueError, "out must have shape"),
        (ones(*shape, dtype=int), TypeError, "out.*int64"),
        (ones(*shape, dtype="uint16"), TypeError, "out.*uint16"),
        (broadcast, ValueError, "out.*broadcast"),
        (read_only, ValueError, "out.*read-only"),
        (ones(*shape).tolist(), TypeError, "out.*list"),
        (on_device(ones(*shape)), TypeError, "out must be a host array"),
    ]:
        with pytest.raises(error, match=message):
            getattr(dpa, op)(**arguments, out=out)


@pytest.mark.parametrize(("device", "error"), [("tpu", ValueError), ("cpu:7", ValueError), (3.5, TypeError)])
def test_an_unknown_device(device, error):
    with pytest.raises(error, match="device"):
        dpa.asarray(ones(2), device)


@pytest.mark.parametrize("move", [on_device, np.asarray])
@pytest.mark.parametrize("size", [2**19, 2**22, 2**40])
def test_no_room_is_found_before_anything_is_compiled(move, size, monkeypatch):
    x = move(ones(1, 1, 1, 1))
    with monkeypatch.context() as patch:
        patch.setattr("dparrays.runtime.operation.Program", None)
        with pytest.raises(MemoryError, match="has no room for"):
            dpa.conv_transpose(x, ones(1, 1, 1, 1), output_size=size)
    assert dpa.asnumpy(dpa.activate(x)) == 1
