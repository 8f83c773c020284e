"""Compile, allocate and launch. A backend's packages are imported when it is first needed."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from .place import Place, Spec
from .sycl import driver as sycl_driver

Describer = Callable[[Any], tuple[int, Spec]]

sycl_driver.register_cpu_driver()


def find_describer(kind: type) -> Describer | None:
    """What gives the address and spec of this kind of device array, if a backend knows it."""
    if any(base.__module__.startswith("dpnp") for base in kind.__mro__):
        from .sycl import arrays

        return arrays.find_describer(kind)
    return None


def find_place(device: object) -> Place:
    """The place of new arrays on `device`."""
    from .sycl import arrays

    return arrays.find_place(device)


@functools.cache
def default_place() -> Place:
    """Where calls on host arrays alone are run."""
    return find_place(None)


def list_devices() -> list[Any]:
    from .sycl import arrays

    return arrays.list_devices()
