"""Why a kind of device is missing, and what to install for it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from . import setup
from .sycl import driver

CARDS = Path("/sys/class/drm")
NVIDIA_DRIVER = Path("/proc/driver/nvidia/version")
_INTEL, _NVIDIA = "0x8086", "0x10de"


def _vendors() -> set[str]:
    try:
        return {path.read_text().strip() for path in CARDS.glob("*/device/vendor")}
    except OSError:
        return set()


def _sycl_advice(devices: Sequence[Any]) -> Iterator[str]:
    if not driver.is_installed():
        yield "CPUs and Intel GPUs need dparrays' dependencies: `pip install dpctl dpnp intel-opencl-rt`."
        return
    if selector := os.environ.get("ONEAPI_DEVICE_SELECTOR"):
        yield f"ONEAPI_DEVICE_SELECTOR={selector} hides every device that it does not name."
    if not any(device.is_cpu for device in devices):
        if library := driver.find_cpu_driver():
            yield f"{library} gave no CPU device: import dparrays before the first use of dpnp or dpctl."
        else:
            yield "The CPU needs its driver: `pip install intel-opencl-rt`."
    if _INTEL in _vendors() and not any(device.is_gpu for device in devices):
        yield (
            "There is an Intel GPU, but no driver for it answered: install libze1 and libze-intel-gpu1, "
            "from Intel's compute-runtime releases if your system lacks them, "
            "and join the group that owns /dev/dri/renderD*."
        )
    if not setup.has_compiler():
        yield setup.MISSING


def _cuda_advice() -> Iterator[str]:
    has_card = NVIDIA_DRIVER.exists() or _NVIDIA in _vendors()
    if has_card and not find_spec("numba_cuda"):
        yield "The NVIDIA GPU needs numba-cuda and CuPy: install dparrays with its `cuda` extra."
    elif find_spec("numba_cuda"):
        yield "No NVIDIA GPU answered. If there is one, install its driver and check CUDA_VISIBLE_DEVICES."


def advice(devices: Sequence[Any]) -> list[str]:
    """A sentence for each thing that is missing, given the devices that were found."""
    sycl = [device for device in devices if not isinstance(device, str)]
    return [*_sycl_advice(sycl), *(_cuda_advice() if len(sycl) == len(devices) else ())]
