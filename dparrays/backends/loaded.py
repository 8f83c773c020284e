"""The kernels that drivers have loaded. Only the recent ones stay, besides those that a program holds."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from ..planning.launch import Launch

D = TypeVar("D", bound=Hashable)
T = TypeVar("T")

LIMIT = 512

kernels: dict[tuple[Hashable, str], Any] = {}  # by device and signature
_lock = threading.Lock()


def find_or_load(device: D, launch: Launch, load: Callable[[D, Launch], T]) -> T:
    """No lock is held while it loads, so a slow compile delays no other kernel."""
    key = device, launch.signature
    kernel: T = kernels.get(key) or load(device, launch)
    with _lock:
        kernel = kernels[key] = kernels.pop(key, kernel)
        while len(kernels) > LIMIT:
            del kernels[next(iter(kernels))]
    return kernel
