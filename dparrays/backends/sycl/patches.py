"""Every change that dparrays makes to numba-dpex 0.23, each with its reason.

The package as a whole needs dpnp 0.15, NumPy 1 and Numba 0.60. Its kernel compiler is pure Python, and
works beside current releases with these changes. They are made to a private copy of its modules, so
`import numba_dpex` is as it would be without dparrays, and Numba itself only gains a target.
"""

from __future__ import annotations

import builtins
import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from numba.core import cpu, datamodel, imputils, target_extension
from numba.core.typing import templates

from ..lowering import variables
from ..setup import compiler_folder
from . import printing

_COPY = "dparrays_numba_dpex"
_SPIRV = "kernel_api_impl.spirv"


class _Unused:
    """In place of a class that only `dpjit` and numba-dpex's own array types need."""


# The parts that are not loaded, with what the others take from them.
STAND_INS: dict[str, dict[str, Any]] = {
    # `dpjit`, whose binary needs an old libsycl.
    "core.targets.dpjit_target": {
        "DPEX_TARGET_NAME": _COPY,
        "DpexTargetContext": _Unused,
        "DpexTypingContext": _Unused,
    },
    "core.passes.parfor_legalize_cfd_pass": {"ParforLegalizeCFDPass": _Unused},
    # Its types of dpnp's arrays and functions. They need `dpctl.tensor`, which is gone, and would enter
    # Numba's own tables. Our arrays are `lang.Array`.
    "core.types": {"IntEnumLiteral": _Unused, "USMNdArray": _Unused},
    "core.datamodel.models": {"_init_kernel_data_model_manager": datamodel.default_manager.copy},
    "core.typing.dpnpdecl": {"registry": templates.Registry()},
    "dpnp_iface.dpnp_ufunc_db": {"_dpnp_ufunc_db": {}, "_lazy_init_dpnp_db": lambda: None},
    "dpnp_iface.dpnpimpl": {"registry": imputils.Registry()},
    "dpctl_iface.dpctlimpl": {"registry": imputils.Registry()},
    f"{_SPIRV}.arrayobj": {"populate_array": None},
    # Its launcher, and its call of llvm-spirv, which cannot read the bitcode of Numba 0.62 and later.
    "core.utils.call_kernel_builder": {"SPIRVKernelModule": _Unused},
    f"{_SPIRV}.spirv_generator": {},
    # A name that its `__init__` gives a module, and that its `math` functions import.
    "spirv_kernel_target": {"CC_SPIR_FUNC": "spir_func"},
    # Its `print` puts text where the CPU driver cannot read it.
    f"{_SPIRV}.printimpl": {"registry": printing.registry},
}
# Numba imports these for its CPU target, and numba-dpex counts on that having happened.
_NUMBA_LOWERINGS = (
    "builtins",
    "enumimpl",
    "iterators",
    "numbers",
    "rangeobj",
    "slicing",
    "tupleobj",
    "unicode",
)


def _import(name: str, scope: Any = None, local: Any = None, names: Any = (), level: int = 0) -> Any:
    """The `import` statement of the copy."""
    if name == "dpnp":  # only named in the part that is replaced below, and slow to import
        return SimpleNamespace()
    if level or name.split(".")[0] != "numba_dpex":
        if not level:
            return builtins.__import__(name, scope, local, names)
        name = importlib.util.resolve_name("." * level + name, scope["__package__"]).replace(
            _COPY, "numba_dpex"
        )
    inner = name.removeprefix("numba_dpex").lstrip(".")
    module = part(inner)
    for wanted in names or ():
        if wanted not in vars(module):
            part(f"{inner}.{wanted}".lstrip("."))
    return module


@functools.cache
def part(name: str) -> Any:
    """A module of the copy. Packages are empty: their `__init__` would import everything."""
    path = compiler_folder().joinpath(*name.split("."))
    module = ModuleType(f"{_COPY}.{name}".rstrip("."))
    module.__package__ = module.__name__.rpartition(".")[0]
    if name in STAND_INS:
        vars(module).update(STAND_INS[name])
    elif not path.is_dir():
        _execute(module, path.with_suffix(".py"))
    if name:
        parent, _, last = name.rpartition(".")
        setattr(part(parent), last, module)
    return module


def _execute(module: ModuleType, file: Path) -> None:
    spec = importlib.util.spec_from_file_location(module.__name__, file)
    assert spec is not None
    assert spec.loader is not None
    vars(module).update(__builtins__=vars(builtins) | {"__import__": _import}, __file__=str(file))
    sys.modules[module.__name__] = module
    spec.loader.exec_module(module)


class _Options(cpu.CPUTargetOptions):  # type: ignore[misc]
    """numba-dpex's own would add attributes to Numba's flags, which have had slots since Numba 0.61."""

    @classmethod
    def parse_as_flags(cls, flags: Any, options: dict[str, Any]) -> Any:
        known = {name: value for name, value in options.items() if hasattr(cls, name)}
        # Kernels have no heap. Counting references would only take every record apart at each assignment.
        return super().parse_as_flags(flags, known | {"error_model": "numpy", "_nrt": False})


def load(to_spirv: Callable[[Any, Any], object]) -> SimpleNamespace:
    """The compiler. `to_spirv(library, description)` finishes a kernel."""
    for name in _NUMBA_LOWERINGS:
        importlib.import_module(f"numba.cpython.{name}")

    # It calls dpnp's ufuncs by name.
    part(f"{_SPIRV}.target").SPIRVTargetContext.replace_dpnp_ufunc_with_ocl_intrinsics = lambda _: None
    # It would link each helper into each caller, and optimize with a pass manager that llvmlite has dropped.
    library = part(f"{_SPIRV}.codegen").SPIRVCodeLibrary
    library._ensure_finalized = library._finalize_specific
    descriptor = part("core.descriptor")
    descriptor.DpexKernelTarget.options = _Options

    # For speed alone: see `variables`.
    part("core.passes.passes").QualNameDisambiguationLowering.lowering_class = variables.Lower

    dispatcher = part(f"{_SPIRV}.dispatcher")
    # Numba 0.61 dropped this method.
    dispatcher.SPIRVKernelDispatcher._get_dispatcher_for_current_target = lambda self: self
    # Our arrays name no queue: the launcher has checked that they share one.
    dispatcher._SPIRVKernelCompiler.check_queue_equivalence_of_args = lambda *_: None

    dispatcher._SPIRVKernelCompiler._compile_to_spirv = lambda _, *compiled: to_spirv(*compiled[:2])

    # Each refresh of the context would file these again, and so forget which lowering fits which types.
    descriptor.dpex_kernel_target.target_context.refresh()
    part(f"{_SPIRV}.math.mathimpl").registry.functions.clear()

    # Importing the decorators files `dpjit` under a target, which has to exist.
    target_extension.target_registry[_COPY] = type("NoDpjit", (target_extension.Generic,), {})
    decorators = part("core.decorators")
    return SimpleNamespace(
        kernel=decorators.kernel, device_func=decorators.device_func, target=descriptor.dpex_kernel_target
    )
