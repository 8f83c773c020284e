"""The kernels that drivers have loaded. Only the recent ones stay, besides those that a program holds."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import TypeVar

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")

LIMIT = 512

_lock = threading.Lock()


def find_or_load(loaded: dict[K, T], key: K, load: Callable[[], T]) -> T:
    """No lock is held while it loads, so a slow compile delays no other kernel."""
    kernel = loaded.get(key) or load()
    with _lock:
        kernel = loaded[key] = loaded.pop(key, kernel)
        while len(loaded) > LIMIT:
            del loaded[next(iter(loaded))]
    return kernel
