"""The node cases that the `onnx` package generates, through a small adapter for each operator."""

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
}


def attributes_of(node):
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


def collect():
    """Importing an operator's module generates its cases. Importing them all would take a minute."""
    np.random.seed(0)
    for module in pkgutil.iter_modules(generated.__path__):
        if any(name.lower().startswith(module.name.replace("_", "")) for name in ADAPTERS):
            importlib.import_module(f"{generated.__name__}.{module.name}")
    for case in generated._NodeTestCases:
        node, *others = case.model.graph.node
        dilated = node.op_type == "AveragePool" and max(attributes_of(node).get("dilations", [1])) > 1
        if node.op_type in ADAPTERS and not others and not dilated:
            yield case


CASES = list(collect())


def test_every_operator_has_cases():
    assert {case.model.graph.node[0].op_type for case in CASES} == ADAPTERS.keys()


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
