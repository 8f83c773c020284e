"""Delays the process's end while a daemon thread is inside a driver or a compiler, or it would abort.

A thread holds a lock of its own meanwhile. The one that ends the process waits for all those locks, and the
others stop at their next entry, as Python itself stops a daemon thread.
"""

from __future__ import annotations

import atexit
import os
import threading
import weakref
from typing import Any

_locks: weakref.WeakSet[threading.RLock] = weakref.WeakSet()
_joining = threading.RLock()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.exit_deferred = threading.RLock()
        with _joining:
            _locks.add(self.exit_deferred)


this_thread = _Thread()


def _own_lock_or_stop(thread: _Thread) -> Any:
    lock = vars(thread)["exit_deferred"]
    if not lock._is_owned():  # as it is for the closing thread, and for one that is inside
        threading.Event().wait()
    return lock


@atexit.register
def _close() -> None:
    this_thread.exit_deferred.acquire()
    _joining.acquire()
    # Only now does an entry cost a call. Without it, a busy thread could win its lock again and again.
    _Thread.exit_deferred = property(_own_lock_or_stop)  # type: ignore[assignment]
    for lock in list(_locks):
        lock.acquire()


def _forget_other_threads() -> None:
    global _joining, _locks
    _joining = threading.RLock()
    _locks = weakref.WeakSet([this_thread.exit_deferred])


os.register_at_fork(after_in_child=_forget_other_threads)
