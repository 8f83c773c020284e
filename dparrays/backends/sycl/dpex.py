"""Loads the kernel compiler of numba-dpex 0.23, and nothing else of it.

The package as a whole needs dpnp 0.15 and NumPy 1. Its kernel compiler is pure Python, and works
beside current releases once the parts that serve `dpjit` are replaced by empty modules.
"""

from __future__ import annotations

import importlib
import importlib.util
import shlex
import sys
import sysconfig
import warnings
from types import ModuleType
from typing import Any

COMPILER_PACKAGES = ("numba-dpex==0.23.0", "dpcpp-llvm-spirv==2024.2.0")


def install_command() -> list[str]:
    """Adds the compiler where pip will not: its newest wheels are marked for Python 3.11."""
    flags = ["--no-deps", "--python-version", "3.11", "--only-binary=:all:"]
    target = ["--target", sysconfig.get_path("platlib")]
    return [sys.executable, "-m", "pip", "install", *flags, *target, *COMPILER_PACKAGES]


def is_installed() -> bool:
    return all(
        name in sys.modules or importlib.util.find_spec(name) for name in ("numba_dpex", "dpcpp_llvm_spirv")
    )


def load() -> ModuleType:
    """The `numba_dpex` package, with `kernel` and `device_func` as its only contents."""
    if not is_installed():
        raise ImportError(
            "dparrays compiles its kernels with numba-dpex, which is not installed (pip leaves it "
            f"out on Python 3.12 and later). Add it with:\n  {shlex.join(install_command())}"
        )
    for stale in [name for name in sys.modules if name.split(".")[0] == "numba_dpex"]:
        del sys.modules[stale]  # left by a failed `import numba_dpex`
    spec = importlib.util.find_spec("numba_dpex")
    assert spec is not None
    package = sys.modules["numba_dpex"] = importlib.util.module_from_spec(spec)  # __init__ not run
    _replace_host_side()
    _bridge_newer_releases()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SyntaxWarning)  # from dpcpp-llvm-spirv
        _adjust_compiler()
    decorators = _part("core.decorators")
    vars(package).update(kernel=decorators.kernel, device_func=decorators.device_func)
    return package


def _part(name: str) -> Any:
    return importlib.import_module(f"numba_dpex.{name}")


def _replace(name: str, **contents: object) -> ModuleType:
    module = sys.modules[f"numba_dpex.{name}"] = ModuleType(f"numba_dpex.{name}")
    vars(module).update(contents)
    return module


def _replace_host_side() -> None:
    from numba.core import imputils
    from numba.core.typing import templates

    _replace("core.runtime._dpexrt_python", c_helpers={})  # the only binary; needs an old libsycl
    _replace("core.passes.parfor_legalize_cfd_pass", ParforLegalizeCFDPass=None)
    _replace("core.typing.dpnpdecl", registry=templates.Registry())
    ufuncs = _replace("dpnp_iface.dpnp_ufunc_db", _dpnp_ufunc_db={}, _lazy_init_dpnp_db=lambda: None)
    lowerings = _replace("dpnp_iface.dpnpimpl", registry=imputils.Registry())
    _replace("dpnp_iface", __path__=[], dpnpimpl=lowerings, dpnp_ufunc_db=ufuncs)


def _bridge_newer_releases() -> None:
    import dpctl
    import dpnp.tensor
    from numba.core import compiler, registry, types

    sys.modules["dpctl.tensor"] = dpctl.tensor = dpnp.tensor  # moved in dpnp 0.20
    vars(types).setdefault("float_", types.float32)  # gone under NumPy 2
    registry.cpu_target.target_context.refresh()  # imports Numba's lowerings of scalars

    def option(name: str, default: object) -> property:
        return property(
            lambda flags: flags._values.get(name, default),
            lambda flags, value: flags._values.__setitem__(name, value),
        )

    # Flags has __slots__ since Numba 0.61, so numba-dpex can no longer add these on the fly.
    extras = {"experimental": False, "inline_threshold": 2, "_compilation_mode": 1}
    for name, default in (extras | {"_parfor_body_args": None}).items():
        setattr(compiler.Flags, name, option(name, default))


def _adjust_compiler() -> None:
    from llvmlite import ir
    from numba.core import types

    from .emitter import call_spir

    context = _part("kernel_api_impl.spirv.target").SPIRVTargetContext
    context.replace_dpnp_ufunc_with_ocl_intrinsics = lambda _: None
    dispatcher = _part("kernel_api_impl.spirv.dispatcher")
    dispatcher.SPIRVKernelDispatcher._get_dispatcher_for_current_target = lambda self: self
    # Our kernels take bare pointers, which name no queue.
    dispatcher._SPIRVKernelCompiler.check_queue_equivalence_of_args = lambda *_: None
    _part("register_kernel_api_overloads").init_kernel_api_spirv_overloads()

    def read_id_by_call(_context: Any, _dimension: Any, name: str) -> Any:
        # Reading an id from its global variable crashes Intel's GPU compiler.
        def lower(_target: Any, builder: Any, _signature: Any, codes: Any) -> Any:
            return call_spir(builder, f"__spirv_{name}", "i", ir.IntType(64), list(codes))

        return types.int64(types.int32), lower

    ids = _part("kernel_api_impl.spirv.overloads._index_space_id_overloads")
    ids._intrinsic_spirv_global_index_const = read_id_by_call


if __name__ == "__main__" and not is_installed():
    import subprocess

    subprocess.run(install_command(), check=True)
