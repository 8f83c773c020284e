"""Compiles a program's kernels, and says on a terminal how far a long wait has got."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable

from ..backends.place import Place
from ..backends.workers import load_all
from ..planning.launch import Launch

_PATIENCE = 2.0  # seconds


def load_kernels(place: Place, launches: Iterable[Launch]) -> None:
    distinct = list({launch.signature: launch for launch in launches}.values())
    start, shown, on_terminal = time.monotonic(), False, bool(sys.stderr and sys.stderr.isatty())
    try:
        for count, _ in enumerate(load_all(place, distinct), 1):
            if on_terminal and (waited := time.monotonic() - start) >= _PATIENCE:
                line = f"dparrays: compiling kernel {count} of {len(distinct)}, {waited:.0f} s so far"
                print(f"\r{line}\033[K", end="", file=sys.stderr, flush=True)
                shown = True
    finally:
        if shown:
            print("\r\033[K", end="", file=sys.stderr, flush=True)
