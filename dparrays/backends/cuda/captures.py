"""Keeps our code and tables for as long as a caller's CUDA graph uses them.

The driver tells of a graph's end by calling a function in a thread of its own. Python there could deadlock,
or crash at exit, so the function is C's `sem_post`, and we look at its semaphore later.
"""

from __future__ import annotations

import ctypes
import threading

from cuda.bindings import driver

from .library import check

_SEMAPHORE_BYTES = 64
_NO_DESTRUCTOR_SYNC = _MOVE = 1

_libc = ctypes.CDLL(None)
_libc.malloc.restype = ctypes.c_void_p  # Python would free its own memory before the driver ends
_lock = threading.Lock()
_kept: dict[int, tuple[ctypes.c_void_p, set[object]]] = {}  # by the capture's id


def keep(thing: object, stream: int) -> None:
    """Until the graph that the stream is capturing has been destroyed, with all that was made from it."""
    info = driver.cuStreamGetCaptureInfo(stream)
    check(info)
    capture, graph = int(info[2]), info[3]
    with _lock:
        if capture not in _kept:
            ended = ctypes.c_void_p(_libc.malloc(_SEMAPHORE_BYTES))
            _libc.sem_init(ended, 0, 0)
            post = driver.CUhostFn(ctypes.cast(_libc.sem_post, ctypes.c_void_p).value)
            watcher = check(driver.cuUserObjectCreate(ended.value, post, 1, _NO_DESTRUCTOR_SYNC))
            check(driver.cuGraphRetainUserObject(graph, watcher, 1, _MOVE))
            _forget_ended()
            _kept[capture] = ended, set()
        _kept[capture][1].add(thing)


def _forget_ended() -> None:
    for capture, (ended, _) in list(_kept.items()):
        if _libc.sem_trywait(ended) == 0:
            del _kept[capture]
            _libc.free(ended)


def forget_ended() -> None:
    with _lock:
        _forget_ended()
