"""Makes the CPU driver that pip installed visible to OpenCL, and notices forks. Imports no Intel package."""

from __future__ import annotations

import ctypes
import os
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

_LIBRARY = "libintelocl.so"

_in_use = _inherited = False


def is_installed() -> bool:
    return find_spec("dpctl") is not None


def takes_cpu_kernels(device: Any) -> bool:
    """They need Intel's driver. Under another, such as PoCL, a CPU gets the portable kernels of a GPU."""
    return bool(device.is_cpu and "Intel" in device.sycl_platform.name)


def _listed() -> list[str]:
    return [path for path in os.environ.get("OCL_ICD_FILENAMES", "").split(":") if path]


def find_cpu_driver() -> str | None:
    spec = find_spec("dpctl")
    if spec is None or spec.origin is None:
        return None
    for path in _listed():
        if _LIBRARY in path and (os.sep not in path or Path(path).exists()):
            return path
    # Wheels put their libraries in <prefix>/lib, above site-packages, or in lib/ under --target.
    libraries = (folder / "lib" / _LIBRARY for folder in Path(spec.origin).parents[1:5])
    return next((str(library) for library in libraries if library.exists()), None)


def register_cpu_driver() -> None:
    """Must run before the process first asks for devices: an empty answer is never revised."""
    # OCL_ICD_VENDORS would hide the system's GPU drivers; this list adds to them.
    if (library := find_cpu_driver()) and library not in _listed():
        os.environ["OCL_ICD_FILENAMES"] = ":".join([*_listed(), library])
    if library and os.environ.get("ONEAPI_DEVICE_SELECTOR"):
        # The wheel's OpenCL loader cannot find these itself. Usually another backend has loaded them first.
        for name in ("libintlc.so.5", "libimf.so", "libsvml.so", "libirng.so"):
            with suppress(OSError):
                ctypes.CDLL(str(Path(library).with_name(name)))


def note_use() -> None:
    global _in_use
    _in_use = True


def is_inherited() -> bool:
    return _inherited


def refuse_if_forked() -> None:
    if _inherited:  # the driver's threads are gone, so a launch or a copy would hang
        raise RuntimeError(
            "a forked child cannot use its parent's device: fork before the first call, or start processes "
            "with multiprocessing's 'spawn' or 'forkserver' method"
        )


def _note_fork() -> None:
    global _inherited
    # The parent may have used the device through dpnp alone, which notes its work in dpctl's order manager.
    manager = getattr(sys.modules.get("dpctl.utils"), "SequentialOrderManager", None)
    _inherited = _in_use or bool(manager and manager._map.get())


os.register_at_fork(after_in_child=_note_fork)
