"""Delays the process's end while a daemon thread is inside a driver or a compiler, or it would abort.

A thread holds a lock of its own meanwhile. The one that ends the process takes all the others' for good, so
that they stop at their next entry, as Python itself stops a daemon thread.
"""

from __future__ import annotations

import atexit
import os
import threading
import weakref

_locks: weakref.WeakSet[threading.RLock] = weakref.WeakSet()
_joining = threading.RLock()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.exit_deferred = threading.RLock()
        with _joining:
            _locks.add(self.exit_deferred)


this_thread = _Thread()


@atexit.register
def _close() -> None:
    _joining.acquire()
    for lock in list(_locks):
        lock.acquire()


def _forget_other_threads() -> None:
    global _joining, _locks
    _joining = threading.RLock()
    _locks = weakref.WeakSet([this_thread.exit_deferred])


os.register_at_fork(after_in_child=_forget_other_threads)
