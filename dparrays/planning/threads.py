"""How many CPU cores a call may use."""

from __future__ import annotations

import math
import operator
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

CGROUPS, MY_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


class _Limits(threading.local):
    shared = 0  # set on the class, for all threads; zero until it is first needed
    own = sys.maxsize


limits = _Limits()


def _quota(folder: Path) -> float:
    """In cores, from version 2 of cgroups or else version 1."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # an unlimited quota is "max" or -1
            quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
            if quota > 0:
                return math.ceil(quota / period)
    return math.inf


def _cgroup_quota() -> float:
    """The least of this process's groups and their ancestors."""
    folders = []
    with suppress(OSError):
        for line in MY_CGROUPS.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                inner = Path(group.lstrip("/"))
                folders += [CGROUPS / controllers / part for part in (inner, *inner.parents)]
    return min(map(_quota, folders), default=math.inf)


def _asked_for() -> float:
    if text := os.environ.get("DPARRAYS_NUM_THREADS", "").strip():
        if not text.isdecimal() or not int(text):
            raise ValueError(f"DPARRAYS_NUM_THREADS must be a positive integer, not {text!r}")
        return int(text)
    outermost = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()  # others' variable: no error
    return (outermost.isdecimal() and int(outermost)) or math.inf


def get_num_threads() -> int:
    """The most CPU cores that a call uses.

    Until it is set, it is the least of the process's affinity, its cgroup quota and
    `DPARRAYS_NUM_THREADS`, or else `OMP_NUM_THREADS`.

    >>> import dparrays as dpa
    >>> dpa.get_num_threads() >= 1
    True
    """
    if not _Limits.shared:
        _Limits.shared = int(min(len(os.sched_getaffinity(0)), _cgroup_quota(), _asked_for()))
    return _Limits.shared


def set_num_threads(n: int) -> None:
    """Let each later call, from any thread, use at most `n` CPU cores.

    >>> import dparrays as dpa
    >>> before = dpa.get_num_threads()
    >>> dpa.set_num_threads(1)
    >>> dpa.get_num_threads()
    1
    >>> dpa.set_num_threads(before)
    """
    if isinstance(n, bool) or not hasattr(n, "__index__"):
        raise TypeError(f"n must be an integer, not {type(n).__name__}")
    if operator.index(n) < 1:
        raise ValueError(f"n must be at least 1, not {n}")
    _Limits.shared = operator.index(n)


def allowed() -> int:
    """For a call from this thread."""
    shared, own = _Limits.shared or get_num_threads(), limits.own
    return shared if shared < own else own


@contextmanager
def at_most(n: int) -> Iterator[None]:
    """A further limit on this thread's calls. Hot paths may set `limits.own` themselves."""
    before, limits.own = limits.own, n
    try:
        yield
    finally:
        limits.own = before
