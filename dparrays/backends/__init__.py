"""Compile, allocate and launch. A backend's packages are imported when it is first needed."""

from __future__ import annotations

import functools
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from .interrupts import import_whole
from .place import Place, Spec
from .sycl import driver as sycl_driver

Describer = Callable[[Any], tuple[int, Spec]]

sycl_driver.register_cpu_driver()


def _sycl_arrays() -> Any:
    return import_whole(f"{__name__}.sycl.arrays")


def has_cuda() -> bool:
    return bool(find_spec("numba_cuda"))


def cuda_arrays() -> Any:
    if not has_cuda():
        raise ImportError("NVIDIA devices need numba-cuda: install dparrays with its `cuda` extra")
    return import_whole(f"{__name__}.cuda.arrays")


def library_of(kind: type) -> set[str]:
    return {base.__module__.split(".")[0] for base in kind.__mro__ if base.__name__ in _ARRAY_NAMES}


_ARRAY_NAMES = ("dpnp_array", "usm_ndarray", "ndarray", "Tensor")


def find_describer(kind: type) -> Describer | None:
    """What gives the address and spec of this kind of device array, if a backend knows it."""
    describer: Describer | None = None
    if "dpnp" in library_of(kind):
        describer = _sycl_arrays().find_describer(kind)
    elif "cupy" in library_of(kind):
        describer = cuda_arrays().describe_cupy
    return describer


def find_place(device: object, tensor: bool = False) -> Place:
    """The place of new arrays on `device`, or of a PyTorch tensor that moves there."""
    place: Place
    if device is None:
        place = _sycl_arrays().find_place(None) if _sycl_devices() else default_place()
    elif str(device).startswith("cuda"):
        if not has_cuda():
            raise ValueError(f"device {device!r} needs numba-cuda: install dparrays with its `cuda` extra")
        place = cuda_arrays().find_place(str(device), tensor)
    elif sycl_driver.is_installed():
        place = _sycl_arrays().find_place(device)
    elif not isinstance(device, str):
        raise TypeError(f"device must be a name such as 'cuda:0', not {type(device).__name__}")
    else:
        raise ValueError(f"device {device!r} is not 'cuda:N', and other devices need dpctl and dpnp")
    return place


@functools.cache
def default_place() -> Place:
    """Where calls on host arrays alone are run: the CPU, where they lie, or else the first device."""
    if found := _sycl_devices():
        place: Place = _sycl_arrays().find_place(next(filter(sycl_driver.takes_cpu_kernels, found), None))
        return place
    if not list_devices():
        from . import diagnosis

        raise RuntimeError(" ".join(["no usable device was found.", *diagnosis.advice([])]))
    return find_place("cuda:0")


@functools.cache
def _sycl_devices() -> list[Any]:
    return list(_sycl_arrays().list_devices()) if sycl_driver.is_installed() else []


def list_devices() -> list[Any]:
    return [*_sycl_devices(), *(cuda_arrays().list_devices() if has_cuda() else [])]
