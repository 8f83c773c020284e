"""Delays the process's end while a daemon thread is inside a driver or a compiler, or it would abort."""

from __future__ import annotations

import atexit
import os
import threading
import time

_inside: list[int] = []  # threads, once for each block that they are in
_closer = 0  # the thread that is ending the process


class _Deferred:
    def __enter__(self) -> None:
        me = threading.get_ident()
        _inside.append(me)
        if _closer and _closer != me and _inside.count(me) == 1:
            _inside.remove(me)
            threading.Event().wait()  # as Python itself stops a daemon thread

    def __exit__(self, *_: object) -> None:
        _inside.remove(threading.get_ident())


exit_deferred = _Deferred()


@atexit.register
def _close() -> None:
    global _closer
    _closer = threading.get_ident()
    while set(_inside) - {_closer}:
        time.sleep(0.001)


os.register_at_fork(after_in_child=_inside.clear)
