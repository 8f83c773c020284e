"""What no window covers has no effect, and no weight meets the zeros around an image."""

import itertools

import numpy as np
import pytest

import dparrays as dpa
from dparrays.backends import default_place
from dparrays.kernels.blocks.gemm.gpu.hopper.fallback import cell_at, has_nested_axes, plan_fallback
from dparrays.language import kernel
from dparrays.layout import Space, Tensor
from dparrays.planning.plan import Plan
from dparrays.problems import Convolution, Window
from tests.ops.test_fast_convolution import assert_alike, on_cpu, plain_sums, plan_of  # noqa: F401
from tests.support import DEVICE, FULL, assert_close, kernels_for, normal, on_device, viewed

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the oracle's, about NaN


def formula(x, weight, grad, transposed=False, stride=1, padding=0, dilation=1, groups=1):
    """The result and the gradients of x and the weight, tap by tap over the cells that exist."""
    x, weight, grad = (a.astype(float) for a in (x, weight, grad))
    y, dx, dw = np.zeros(grad.shape), np.zeros(x.shape), np.zeros(weight.shape)
    near, far = (x, y) if transposed else (y, x)

    def product(a, b, axes):
        return (a * b).sum(axes)  # a matrix product may skip zeros, or pad with them

    for tap, group in itertools.product(np.ndindex(weight.shape[2:]), range(groups)):
        places = [
            np.arange(n) * stride - padding + k * dilation for n, k in zip(near.shape[2:], tap, strict=True)
        ]
        kept = [np.flatnonzero((p >= 0) & (p < n)) for p, n in zip(places, far.shape[2:], strict=True)]
        cells = kept, [p[k] for p, k in zip(places, kept, strict=True)]
        inputs, outputs = (np.split(np.arange(a.shape[1]), groups)[group] for a in (x, y))
        source = np.ix_(range(len(x)), inputs, *cells[not transposed])
        target = np.ix_(range(len(x)), outputs, *cells[transposed])
        own = (inputs if transposed else outputs, slice(None), *tap)
        matrix = (weight[own] if transposed else weight[own].T)[(..., *[None] * len(tap))]
        a, g = x[source][:, :, None], grad[target][:, None]
        y[target] += product(a, matrix, 1)
        dx[source] += product(g, matrix, 2)
        sums = product(a, g, (0, *range(3, x.ndim + 1)))
        dw[own] = sums if transposed else sums.T
    return y, dx, dw


def with_infinities(rng, array):
    """In the first and the last corner of the spatial axes, where the padding is."""
    array = array.copy()
    for corner, value in (0, np.inf), (-1, -np.inf), (0, np.nan):
        array[(*rng.integers(array.shape[:2]), *[corner] * (array.ndim - 2))] = value
    return array


PADDED = {  # x, weight, options, view
    "dense": ((2, 40, 9, 11), (24, 40, 3, 3), {"padding": 1}, "last"),
    "few outputs": ((2, 5, 9, 21), (3, 5, 3, 3), {"padding": 1}, "first"),
    "depthwise": ((2, 24, 9, 21), (24, 1, 3, 3), {"padding": 1, "groups": 24}, "last"),
    "three channels": ((3, 3, 19, 22), (24, 3, 3, 5), {"padding": 2, "stride": 2}, "last"),
    "small groups": ((3, 48, 9, 11), (72, 4, 3, 3), {"padding": 1, "groups": 12}, "last"),
    "transposed": ((2, 16, 7, 9), (16, 4, 4, 4), {"padding": 1, "stride": 2, "transposed": True}, "first"),
    "filters": ((2, 9, 9, 21), (9, 1, 4, 4), {"stride": 2, "groups": 9, "transposed": True}, "first"),
    "signals": ((3, 12, 50), (12, 1, 5), {"padding": 7, "dilation": 3, "groups": 12}, "last"),
    "volumes": ((1, 6, 4, 5, 6), (14, 6, 2, 3, 2), {"padding": 1}, "reversed"),
}


@pytest.mark.parametrize("name", list(PADDED)[: None if FULL or DEVICE else 3])
def test_infinite_weights_and_gradients_do_not_meet_the_padding(name):
    rng, (x_shape, weight_shape, options, view) = np.random.default_rng(0), PADDED[name]
    given = {key: value for key, value in options.items() if key != "transposed"}
    op, backward = (
        getattr(dpa, "conv" + "_transpose" * (given != options) + end) for end in ("", "_backward")
    )
    x, weight = normal(rng, x_shape), normal(rng, weight_shape)
    bad_weight = with_infinities(rng, weight)
    grad = normal(rng, op(viewed(x, view), weight, **given).shape)
    y, dx, _ = formula(x, bad_weight, grad, **options)
    for each in kernels_for(op, viewed(x, view), bad_weight, **given):
        with dpa.use_kernel(each):
            for form in bad_weight, dpa.freeze(on_device(bad_weight)):
                assert_alike(op(viewed(x, view), form, **given), y)
    # The weight's gradient pads the operand that the windows slide over, and multiplies by the other.
    operands = (with_infinities(rng, x), grad) if given != options else (x, with_infinities(rng, grad))
    dw = formula(operands[0], weight, operands[1], **options)[2]
    for each in kernels_for(backward, viewed(grad, view), viewed(x, view), weight, **given):
        with dpa.use_kernel(each):
            assert_alike(backward(viewed(grad, view), viewed(x, view), bad_weight, wrt=("x",), **given).x, dx)
            spoiled = (viewed(a, view) for a in operands[::-1])
            assert_alike(backward(*spoiled, weight, wrt=("weight",), **given).weight, dw)


UNCOVERED = [  # the lengths of x, the weight, options
    ((2002, 2004, 2006, 2008), (128, 128, 7), {"stride": 2}),
    ((2002, 2005, 40, 21), (128, 128, 7), {"stride": 2, "dilation": 2}),
    ((2002, 2005), (128, 128, 7), {"stride": 2, "dilation": 3}),
    ((302, 305, 330), (128, 128, 7), {"dilation": 50}),
    ((500, 501, 502), (128, 128, 7), {"padding": 9}),
    ((20, 30), (128, 128, 7), {"padding": 200, "dilation": 50}),
    ((500, 501, 502), (128, 128, 7), {"padding": 9, "transposed": True}),
]


@on_cpu
@pytest.mark.parametrize(("lengths", "filters", "options"), UNCOVERED, ids=str)
def test_huge_values_that_no_tap_joins_have_no_effect(lengths, filters, options):
    rng, given = (
        np.random.default_rng(1),
        {key: value for key, value in options.items() if key != "transposed"},
    )
    op, backward = (
        getattr(dpa, "conv" + "_transpose" * (given != options) + end) for end in ("", "_backward")
    )
    weight, ones = normal(rng, filters), np.ones((1, 1, filters[2]))
    frozen = dpa.freeze(weight)
    for length in lengths:
        x = normal(rng, (1, filters[1], length))
        y = op(x, frozen, **given)
        grad = normal(rng, y.shape)
        gradients = backward(grad, x, frozen, **given)
        reached, covered, _ = formula(np.ones(x[:, :1].shape), ones, np.ones(grad[:, :1].shape), **options)
        huge_x, huge_grad = np.where(covered, x, np.float32(1e9)), np.where(reached, grad, np.float32(1e9))
        assert_close(op(huge_x, frozen, **given), y)
        found = backward(huge_grad, huge_x, frozen, **given)
        assert_close(found.x, gradients.x)
        assert_close(found.weight, gradients.weight)
        if given == options:
            assert_close(y, plain_sums(x, weight, **given))


@on_cpu
@pytest.mark.parametrize("border", ["zeros", "reflect", "wrap"])
@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize(
    ("shape", "filters", "options"),
    [
        ((1, 3, 3000, 3000), (32, 3, 3, 3), {"padding": 1}),
        ((1, 3, 3000, 3000), (3, 3, 5, 5), {"padding": 2}),
        ((1, 3, 3000, 3000), (16, 3, 1, 1), {}),
        ((2, 4, 2000, 3000), (4, 2, 3, 3), {"padding": 1, "groups": 2}),
        ((1, 3, 3000, 3000), (301, 301), {"padding": 150}),
        ((1, 3, 3000, 3000), (16, 3, 3, 3), {"padding": 1000}),
        ((1, 32, 2, 300_000), (32, 32, 3, 3), {"padding": 1}),
    ],
    ids=str,
)
def test_scratch_does_not_follow_the_size_of_an_image(shape, filters, options, layout, border, plan_of):  # noqa: F811
    x = np.empty([shape["nchw".index(axis)] for axis in layout], "uint8")
    weight = dpa.freeze(np.zeros(filters, "float32"))
    assert (
        plan_of(dpa.conv, x, weight, padding_mode=border, layout=layout, **options).scratch_bytes < 64 << 20
    )


@on_cpu
@pytest.mark.parametrize("border", ["zeros", "reflect"])
@pytest.mark.parametrize(("outputs", "stride"), [(32, 1), (32, 2), (3, 1)])
def test_an_image_that_is_converted_in_pieces(outputs, stride, border, monkeypatch):
    monkeypatch.setattr("dparrays.kernels.convolution.pieces._COPY_BYTES", 20_000)
    rng = np.random.default_rng(2)
    x, weight = rng.integers(0, 256, (2, 32, 11, 90), "uint8"), normal(rng, (outputs, 32, 3, 3))
    padded = np.pad(x, [(0, 0), (0, 0), (4, 4), (4, 4)], border.replace("zeros", "constant"))
    found = dpa.conv(viewed(x, "last"), weight, stride=stride, padding=4, padding_mode=border)
    assert_close(found, plain_sums(padded, weight, stride=stride))


@kernel
def find_cells(item, offsets, cells, fallback):
    index = item.get_global_id(0)
    if index < offsets.shape[0]:
        n, c, d, h, w = cell_at(offsets.at(index)[0], fallback)
        cells[index] = (((n * 10 + c) * 10 + d) * 10 + h) * 10 + w


@on_cpu
@pytest.mark.parametrize("strides", [(60, 1, 7, 15, 3), (-100, 31, 0, -7, 1), (1, 2, 1, 6, -24)])
def test_hopper_finds_the_cell_of_an_offset(strides):
    """Its fallback's only arithmetic of its own, on a device that every run of the tests has."""
    place, y = default_place(), Tensor("y", "float32", (2, 3, 1, 4, 5), strides)
    plan, cells = Plan(place.info, "float32"), np.indices(y.shape).reshape(5, -1)
    conv = Convolution(y, plan.filled((1, 3, 3, 1, 1, 1)), y, (Window(),) * 3, Space(0, 0, 0))
    offsets, found = plan.table(np.dot(strides, cells)), np.zeros(y.size, np.int64)
    fallback = plan_fallback(plan, conv, plan.filled((3,)))
    plan.launch_items(
        find_cells, y.size, offsets.array(), Tensor("y", "int64", (y.size,), (1,)), sizes=fallback
    )
    (launch,), tables = plan.launches, np.frombuffer(plan.tables, np.uint8)
    slots = [(int(t.buffer == "y"), t.offset * t.itemsize) for t in launch.tensors]
    place.bind([(launch, slots)])([tables.ctypes.data, found.ctypes.data])
    assert has_nested_axes(y)
    assert found.tolist() == np.dot(10 ** np.arange(5)[::-1], cells).tolist()
