"""Makes the CPU driver that pip installed visible to OpenCL. Imports no Intel package."""

from __future__ import annotations

import os
from importlib.util import find_spec
from pathlib import Path

_LIBRARY = "libintelocl.so"


def is_installed() -> bool:
    return find_spec("dpctl") is not None


def register_cpu_driver() -> None:
    """Must run before the process first asks for devices: an empty answer is never revised."""
    spec = find_spec("dpctl")
    # OCL_ICD_VENDORS would hide the system's GPU drivers; this list adds to them.
    listed = [path for path in os.environ.get("OCL_ICD_FILENAMES", "").split(":") if path]
    if spec is None or spec.origin is None:
        return
    if any(_LIBRARY in path and (os.sep not in path or Path(path).exists()) for path in listed):
        return
    # Wheels put their libraries in <prefix>/lib, above site-packages, or in lib/ under --target.
    for folder in Path(spec.origin).parents[1:5]:
        if (library := folder / "lib" / _LIBRARY).exists():
            os.environ["OCL_ICD_FILENAMES"] = ":".join([*listed, str(library)])
            return
