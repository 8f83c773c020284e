"""The node cases that the `onnx` package generates. Their inputs are feeds, so they reach kernels."""

import collections
import functools
import importlib
import pkgutil
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.backend.test.case import node as generated
from onnx.reference import ReferenceEvaluator

import dparrays as dpa
from dparrays.graph.explanation import Left
from dparrays.onnx import InferenceSession
from dparrays.onnx.table import find_handler
from tests.support import DEVICE, FULL, assert_close

REFUSED = {"scan_sum": "Scan"}  # of opset 8


@functools.cache
def all_cases():
    """Importing an operator's module generates its cases."""
    np.random.seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for module in pkgutil.walk_packages(generated.__path__, f"{generated.__name__}."):
            importlib.import_module(module.name)
    return {case.name.removeprefix("test_"): case for case in generated._NodeTestCases}


def _unpacked(x):
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x


def assert_same(found, expected, rtol, atol):
    """By the rules of ONNX's own runner."""
    if isinstance(expected, list):
        assert len(found) == len(expected)
        for pair in zip(found, expected, strict=True):
            assert_same(*pair, rtol, atol)
        return
    if expected is None:
        assert found is None
        return
    found, expected = np.asarray(found), np.asarray(_unpacked(expected))
    assert found.shape == expected.shape
    if expected.dtype.kind in "OU":
        assert found.tolist() == expected.tolist()
        return
    assert found.dtype == expected.dtype
    if expected.dtype.kind in "biuc":
        np.testing.assert_array_equal(found, expected)
    else:
        rtol = max(rtol, 2**-6) if expected.dtype.name == "bfloat16" else rtol
        np.testing.assert_allclose(found.astype(float), expected.astype(float), rtol, atol)


def feeds_of(case):
    ((inputs, _),) = case.data_sets
    return {x.name: _unpacked(given) for x, given in zip(case.model.graph.input, inputs, strict=True)}


def run_case(case, device=DEVICE):
    """Its outputs, and where they were made: by "kernels", on the "host", or partly by the "reference"."""
    session, feeds = InferenceSession(case.model.SerializeToString(), device=device), feeds_of(case)
    outputs, steps = session.run(None, feeds), dpa.explain(session, feeds).steps
    is_left = any(isinstance(step, Left) for step in steps)
    return outputs, "reference" if is_left else "kernels" if steps else "host"


def check(name):
    """Gives where it ran."""
    case = all_cases()[name]
    if name in REFUSED:
        with pytest.raises(ValueError, match=REFUSED[name]):
            run_case(case)
        return "refused"
    (outputs, where), expected = run_case(case), list(case.data_sets[0][1])
    if name.startswith("bernoulli"):  # it expects one draw of some other generator
        assert_same([y * 0 for y in outputs], [y * 0 for y in expected], 0, 0)
        assert set(outputs[0].ravel()) <= {0, 1}
    elif name.startswith(("attention", "flexattention")) and outputs[0].dtype == "float16":
        # Its expected values are rounded after every step, which costs more than its tolerance allows.
        whole = all_cases()[name.partition("_expanded")[0]]
        wide = {key: x.astype(float) if x.dtype == "float16" else x for key, x in feeds_of(whole).items()}
        for y, exact in zip(outputs, ReferenceEvaluator(whole.model).run(None, wide), strict=True):
            assert_close(y, exact)
    elif name == "maxunpool_export_with_output_shape":  # onnx 1.23 gives it the indices of a smaller output
        peer = onnxruntime.InferenceSession(case.model.SerializeToString())
        assert_same(outputs, peer.run(None, feeds_of(case)), 0, 0)
    else:
        assert_same(outputs, expected, case.rtol, case.atol)
    return where


def _sample():
    """The last float32 case of each handler, which tends to have the most options."""
    chosen = {}
    for name, case in all_cases().items():
        (node, *others), opset = case.model.graph.node, case.model.opset_import[0].version
        found, is_plain = find_handler(node.op_type, opset), case.model.graph.input[:1]
        if (
            found
            and not others
            and all(x.type.tensor_type.elem_type == onnx.TensorProto.FLOAT for x in is_plain)
        ):
            chosen[found.function] = name
    return [*chosen.values()]


@pytest.mark.parametrize("name", all_cases() if FULL else _sample())
def test_node_case(name):
    check(name)


@pytest.mark.skipif(not FULL, reason="it runs them all")
def test_few_cases_need_the_reference():
    counts = collections.Counter(map(check, all_cases()))
    assert counts["kernels"] >= 1550, counts
    assert counts["reference"] < counts.total() / 6, counts
