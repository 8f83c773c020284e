"""A launch's PTX, and its machine code for one kind of card. Neither needs a GPU.

A driver refuses PTX from an NVVM newer than itself, but runs a cubin from any release of its major version.
"""

from __future__ import annotations

import functools
import os

from cuda import pathfinder
from cuda.bindings import nvjitlink

from ...plan import Launch
from .. import cache


@functools.cache
def _compiler() -> str:
    """NVVM tells only its IR's version, and may come from a wheel or a toolkit, so its file stands for it."""
    file = os.stat(pathfinder.load_nvidia_dynamic_lib("nvvm").abs_path)
    packages = cache.toolchain("ptx", "numba", "llvmlite", "numba-cuda")
    return f"{packages} nvvm={file.st_size}@{int(file.st_mtime)}"


def fetch_ptx(launch: Launch) -> cache.Binary:
    def compile_kernel(launch: Launch) -> cache.Binary:
        from . import compiler

        return compiler.compile_kernel(launch)

    return cache.fetch(launch, _compiler(), compile_kernel)


def fetch_cubin(launch: Launch, architecture: str) -> cache.Binary:
    """`architecture` is a name such as "sm_80" or "sm_90a"."""

    def compile_kernel(launch: Launch) -> cache.Binary:
        ptx = fetch_ptx(launch)
        return ptx._replace(code=link(ptx.code, architecture))

    linker = "nvjitlink={}.{}".format(*nvjitlink.version())
    return cache.fetch(launch, f"{architecture} {linker} from {_compiler()}", compile_kernel)


def link(ptx: bytes, architecture: str) -> bytes:
    handle = nvjitlink.create(1, [f"-arch={architecture}"])
    try:
        nvjitlink.add_data(handle, nvjitlink.InputType.PTX, ptx, len(ptx), "kernel")
        nvjitlink.complete(handle)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(handle))
        nvjitlink.get_linked_cubin(handle, cubin)
    except nvjitlink.nvJitLinkError as error:
        log = bytearray(nvjitlink.get_error_log_size(handle))
        nvjitlink.get_error_log(handle, log)
        reason = log.rstrip(b"\0\n").decode() or error
        raise RuntimeError(f"nvJitLink could not build a kernel for {architecture}: {reason}") from None
    finally:
        nvjitlink.destroy(handle)
    return bytes(cubin)
