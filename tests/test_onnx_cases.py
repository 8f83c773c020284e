"""The node cases that the `onnx` package generates, through a small adapter for each operator."""

import collections
import importlib
import pkgutil

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node as generated

import dparrays as dpa


def window_options(attributes, rank):
    pads, word = attributes.get("pads", [0] * 2 * rank), attributes.get("auto_pad", b"NOTSET").decode()
    padding = list(zip(pads[:rank], pads[rank:], strict=True)) if word == "NOTSET" else word.lower()
    return {"stride": attributes.get("strides", 1), "padding": padding}


def conv_options(attributes, rank):
    return window_options(attributes, rank) | {
        "dilation": attributes.get("dilations", 1),
        "groups": attributes.get("group", 1),
    }


def conv(attributes, x, weight, bias=None):
    return [dpa.conv(x, weight, bias, **conv_options(attributes, x.ndim - 2))]


def conv_transpose(attributes, x, weight, bias=None):
    options = conv_options(attributes, x.ndim - 2) | {"output_padding": attributes.get("output_padding", 0)}
    if "output_shape" in attributes:
        padding = "same_upper" if options["padding"] == "same_upper" else "same_lower"
        options |= {"output_size": attributes["output_shape"], "padding": padding}
    return [dpa.conv_transpose(x, weight, bias, **options)]


def average_pool(attributes, x):
    flags = {name: attributes.get(name, 0) for name in ("ceil_mode", "count_include_pad")}
    return [dpa.avg_pool(x, attributes["kernel_shape"], **window_options(attributes, x.ndim - 2), **flags)]


def normalization(attributes, x, scale, bias):
    return [
        dpa.group_norm(
            x, attributes.get("num_groups", x.shape[1]), scale, bias, eps=attributes.get("epsilon", 1e-5)
        )
    ]


def channel_starts(x, cells):
    """ONNX numbers the cells of all channels together."""
    return cells * np.arange(np.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * (x.ndim - 2))


def max_pool(attributes, x):
    options = window_options(attributes, x.ndim - 2)
    options |= {"dilation": attributes.get("dilations", 1), "ceil_mode": attributes.get("ceil_mode", 0)}
    y, indices = dpa.max_pool(x, attributes["kernel_shape"], **options, return_indices=True)
    if attributes.get("storage_order"):
        indices = np.ravel_multi_index(np.unravel_index(indices, x.shape[2:]), x.shape[2:], order="F")
    return [y, indices + channel_starts(x, x[0, 0].size)]


def max_unpool(attributes, x, indices, shape=None):
    assert x.shape[:2] == (1, 1)
    options = window_options(attributes, x.ndim - 2) | {"output_size": None if shape is None else shape[2:]}
    return [dpa.max_unpool(x, indices, attributes["kernel_shape"], **options)]


def batch_norm(attributes, x, scale, bias, *running):
    given, kept = None if attributes.get("training_mode") else running, attributes.get("momentum", 0.9)
    y, stats = dpa.batch_norm(
        x, scale, bias, eps=attributes.get("epsilon", 1e-5), stats=given, return_stats=True
    )
    return [
        y,
        *(kept * old + (1 - kept) * new for old, new in zip(running, (stats.mean, stats.var), strict=True)),
    ]


def row_options(attributes, x):
    return {
        "axis": range(attributes.get("axis", -1) % x.ndim, x.ndim),
        "eps": attributes.get("epsilon", 1e-5),
    }


def layer_norm(attributes, x, scale, bias):
    options = row_options(attributes, x)
    rows = x.shape[: options["axis"].start]
    stats, shape = dpa.group_stats(x.reshape(np.prod(rows, dtype=int), -1), 1), rows + (1,) * scale.ndim
    y = dpa.layer_norm(x, scale, bias, **options)
    return [y, stats.mean.reshape(shape), (stats.var.reshape(shape) + options["eps"]) ** -0.5]


def gemm(attributes, a, b, c=None):
    a, weight = a.mT if attributes.get("transA") else a, b if attributes.get("transB") else b.T
    if c is not None:
        c = np.broadcast_to(c * attributes.get("beta", 1), (*a.shape[:-1], len(weight)))
    return [dpa.linear(a, weight * attributes.get("alpha", 1), residual=c)]


def resize(attributes, x, _roi, scales, sizes=None):
    given = scales if sizes is None else sizes
    given = given[np.argsort(attributes["axes"])] if "axes" in attributes else given[2:]
    if pick := {b"not_larger": min, b"not_smaller": max}.get(attributes.get("keep_aspect_ratio_policy")):
        given = np.floor(pick(given / x.shape[2:]) * np.array(x.shape[2:]) + 0.5).astype(int)
    options = {"scale" if sizes is None else "size": given}
    if attributes["mode"] != b"nearest":
        corners = attributes.get("coordinate_transformation_mode") == b"align_corners"
        return [dpa.resize(x, mode=attributes["mode"].decode(), align_corners=corners, **options)]
    step = 1 if sizes is None else -1  # in a mirror, ties go to the earlier cell, as they do in ONNX
    return [dpa.resize(x[..., ::step, ::step], mode="nearest-exact", **options)[..., ::step, ::step]]


def lstm(attributes, x, weight_ih, weight_hh, bias=None, lengths=None, h=None, c=None, peephole=None):
    batch_first = attributes.get("layout", 0)
    y, state = dpa.lstm(
        x,
        weight_ih,
        weight_hh,
        None if bias is None else sum(np.split(bias, 2, 1)),
        lengths=lengths,
        state=[s.swapaxes(0, 1) if batch_first and s is not None else s for s in (h, c)],
        reverse=True if attributes.get("direction") == b"reverse" else None,
        gates="iofg",
        peephole=peephole,
        clip=attributes.get("clip"),
        input_forget=attributes.get("input_forget", 0),
        time_major=not batch_first,
    )
    return [y, *(s.swapaxes(0, 1) for s in state)] if batch_first else [y.swapaxes(1, 2), *state]


ADAPTERS = {
    "AveragePool": average_pool,
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "GroupNormalization": normalization,
    "InstanceNormalization": normalization,
    "LSTM": lstm,
    "BatchNormalization": batch_norm,
    "Gemm": gemm,
    "LayerNormalization": layer_norm,
    "LogSoftmax": lambda attributes, x: [dpa.log_softmax(x, attributes.get("axis", -1))],
    "MaxPool": max_pool,
    "MaxUnpool": max_unpool,
    "RMSNormalization": lambda attributes, x, scale: [dpa.rms_norm(x, scale, **row_options(attributes, x))],
    "Resize": resize,
    "Softmax": lambda attributes, x: [dpa.softmax(x, attributes.get("axis", -1))],
}


def attributes_of(node):
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


def lacking(case):
    """What the case needs that our options cannot say, if anything."""
    (node,), ((inputs, _),) = case.model.graph.node, case.data_sets
    attributes = attributes_of(node)
    if node.op_type == "AveragePool" and max(attributes.get("dilations", [1])) > 1:
        return "dilated averages"
    if len(attributes.get("kernel_shape", ())) > 3:
        return "four spatial axes"
    if node.op_type != "Resize":
        return None
    coordinates = attributes.get("coordinate_transformation_mode", b"half_pixel").decode()
    if coordinates == "align_corners" and inputs[-1].min() < 1:
        return "corners aligned to a fractional size"
    others = [name for name in ("antialias", "exclude_outside", "nearest_mode") if name in attributes]
    return next(iter(others), None if coordinates in ("half_pixel", "align_corners") else coordinates)


def collect():
    """Importing an operator's module generates its cases. Importing them all would take a minute."""
    np.random.seed(0)
    for module in pkgutil.iter_modules(generated.__path__):
        if any(name.lower().startswith(module.name.replace("_", "")) for name in ADAPTERS):
            importlib.import_module(f"{generated.__name__}.{module.name}")
    for case in generated._NodeTestCases:
        node, *others = case.model.graph.node
        if node.op_type in ADAPTERS and not others:
            yield case


ALL_CASES = list(collect())
CASES = [case for case in ALL_CASES if not lacking(case)]


def test_every_operator_has_cases():
    assert {case.model.graph.node[0].op_type for case in CASES} == ADAPTERS.keys()


def test_few_cases_are_left_out():
    left_out = collections.Counter(case.model.graph.node[0].op_type for case in ALL_CASES if lacking(case))
    assert left_out.keys() <= {"AveragePool", "MaxUnpool", "Resize"}
    assert left_out.total() < len(CASES) / 5


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_node_case(case):
    (node,), ((inputs, outputs),) = case.model.graph.node, case.data_sets
    given = iter(inputs)
    results = ADAPTERS[node.op_type](
        attributes_of(node), *(next(given) if name else None for name in node.input)
    )
    wanted = [result for result, name in zip(results, node.output, strict=False) if name]
    for result, expected in zip(wanted, outputs, strict=True):
        np.testing.assert_allclose(result, expected, rtol=case.rtol, atol=case.atol, strict=True)
