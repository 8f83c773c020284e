"""`dparrays setup`: adds numba-dpex where pip will not, since its wheels stop at Python 3.11."""

from __future__ import annotations

import subprocess
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

COMPILER = "numba-dpex==0.23.0"
MISSING = "The kernel compiler, numba-dpex, is missing: run `dparrays setup`."


def has_compiler() -> bool:
    return find_spec("numba_dpex") is not None


def compiler_folder() -> Path:
    spec = find_spec("numba_dpex")
    if spec is None or spec.origin is None:
        raise ImportError(f"{MISSING} (pip leaves it out on Python 3.12 and later.)")
    return Path(spec.origin).parent


def install_compiler() -> None:
    """Its kernel compiler is pure Python, so the wheel for 3.11 serves. Nothing else is added or changed."""
    wheel = ["--no-deps", "--python-version=3.11", "--only-binary=:all:"]
    quiet = ["--quiet", "--disable-pip-version-check", "--root-user-action=ignore"]
    target = f"--target={sysconfig.get_path('platlib')}"
    if subprocess.run([sys.executable, "-m", "pip", "install", *wheel, *quiet, target, COMPILER]).returncode:
        raise RuntimeError(f"pip could not install {COMPILER}: see its message above")
