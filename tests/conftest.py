import dataclasses
import gc
import os
import re

import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--full", action="store_true", help="add the wide random sweep, and the tests that are long or large"
    )
    parser.addoption("--device", help="run the operations on this device, such as cuda:0")


def pytest_configure(config):
    # Through the environment, because test modules draw their cases when they are imported.
    if config.getoption("--full"):
        os.environ["DPARRAYS_TEST_FULL"] = "1"
    if config.getoption("--device"):
        os.environ["DPARRAYS_TEST_DEVICE"] = config.getoption("--device")
    # Idle threads of NumPy and PyTorch would spin on the cores where the other workers compile.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")


def pytest_collection_finish():
    gc.freeze()  # or each full collection searches all of PyTorch


def pytest_ignore_collect(collection_path, config):
    """An NVIDIA device runs its own tests, ONNX's and some folders; any other device, all but NVIDIA's."""
    if not collection_path.name.startswith("test_"):
        return None
    own = collection_path.name == "test_cuda.py"
    if (config.getoption("--device") or "").startswith("cuda"):
        is_shared = collection_path.parent.name in ("graph", "lang", "ops", "pytorch")
        return not (own or is_shared or collection_path.name.startswith("test_onnx"))
    return own


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except TypeError as error:
        if item.config.getoption("--device") and (
            found := re.search(r"is (float\d+), which .* lacks", str(error))
        ):
            pytest.skip(f"the device has no {found[1]}")
        raise


@pytest.fixture
def pretend(monkeypatch):
    """`pretend(vector_bytes=32)` makes the SYCL device describe itself differently for one test."""
    from dparrays import backends
    from dparrays.backends.sycl import arrays
    from dparrays.runtime import operation

    def change(reads_host_memory=True, **description):
        place = backends.default_place()
        assert isinstance(place, arrays.SyclPlace)
        monkeypatch.setattr(place, "info", dataclasses.replace(place.info, **description))
        monkeypatch.setattr(place, "reads_host_memory", reads_host_memory)
        monkeypatch.setattr(operation, "_programs", {})

    return change
