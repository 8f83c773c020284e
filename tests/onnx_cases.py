"""The node cases that the `onnx` package generates, and how one is judged."""

import functools
import importlib
import pkgutil
import warnings

import numpy as np
import onnx
from onnx.backend.test.case import node as generated

import dparrays as dpa
from dparrays.graph.explanation import Left
from dparrays.onnx import InferenceSession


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


def run_case(case, device=None):
    """Its outputs, and where they were made: by "kernels", on the "host", or partly by the "reference"."""
    session = InferenceSession(case.model.SerializeToString(), device=device)
    ((inputs, _),) = case.data_sets
    feeds = {x.name: _unpacked(given) for x, given in zip(case.model.graph.input, inputs, strict=True)}
    outputs, steps = session.run(None, feeds), dpa.explain(session, feeds).steps
    return outputs, "reference" if any(
        isinstance(step, Left) for step in steps
    ) else "kernels" if steps else "host"
