"""Each change that we make to another package still fits its release, and reaches nothing else."""

import importlib
import inspect
import re

import llvmlite.binding
import numpy as np
import pytest

import dparrays as dpa
import dparrays.lang as dl
from dparrays.backends import setup
from dparrays.backends.cuda import binaries
from dparrays.backends.cuda import patches as cuda_patches
from dparrays.backends.lowering import shortcuts
from dparrays.backends.sycl import patches
from tests.backends.imagined import H100, ImaginedPlace, run_on
from tests.lang.test_arrays import relax
from tests.support import python


def source_of(name):
    path = setup.compiler_folder().joinpath(*name.split("."))
    return (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text()


@pytest.mark.parametrize("name", patches.STAND_INS)
def test_each_stand_in_replaces_a_part_of_numba_dpex(name):
    text = source_of("kernel_api_impl.spirv.target" if name == "spirv_kernel_target" else name)
    assert all(re.search(rf"\b{member}\b", text) for member in patches.STAND_INS[name])


@pytest.mark.parametrize(
    ("module", "use"),
    [
        ("kernel_api_impl.spirv.target", "self.replace_dpnp_ufunc_with_ocl_intrinsics("),
        ("kernel_api_impl.spirv.codegen", "def _finalize_specific(self)"),
        ("kernel_api_impl.spirv.target", "self.insert_func_defn(mathimpl.registry.functions)"),
        ("kernel_api_impl.spirv.dispatcher", "self._get_dispatcher_for_current_target()"),
        ("kernel_api_impl.spirv.dispatcher", "self.check_queue_equivalence_of_args("),
        ("kernel_api_impl.spirv.dispatcher", "self._compile_to_spirv("),
        ("core.passes.passes", "class QualNameDisambiguationLowering(NativeLowering)"),
        ("core.descriptor", "options = DpexTargetOptions"),
        ("core.decorators", "target_registry[DPEX_TARGET_NAME]"),
    ],
)
def test_numba_dpex_still_uses_what_we_replace(module, use):
    assert use in source_of(module)


def test_numba_cuda_is_as_before_after_our_changes():
    cuda_patches.load()
    dispatcher = importlib.import_module("numba.cuda.dispatcher")
    ask = dispatcher.get_current_device
    assert "get_current_device().compute_capability" in inspect.getsource(dispatcher)
    with cuda_patches.imagined_card((8, 6)):
        assert dispatcher.get_current_device().compute_capability == (8, 6)
    assert dispatcher.get_current_device is ask
    network = importlib.import_module("numba.cuda.core.typeinfer").ConstraintNetwork
    append = network.append
    with cuda_patches.numbas_errors_caught():
        assert network.append is not append
    assert network.append is append
    assert hasattr(np, "row_stack") == (np.lib.NumpyVersion(np.__version__) < "2.5.0")


def test_a_users_own_njit_code_compiles_as_it_would_without_us():
    script = """
import math, re, sys, numba, numpy as np
if len(sys.argv) > 1:
    import dparrays.lang as dl
    from dparrays.backends.cuda import compiler
    dl.call_kernel(dl.kernel(lambda x: None), dl.Range(1), np.ones(1, "float32"))
@numba.njit
def mine(x, n):
    return max(x[0] * 0.1, n) + math.sqrt(x[-1]) + np.sum(np.exp(x)) / len(x) + 1 // n
print(mine(np.float32([3, 2]), 1), mine.nopython_signatures)
print(re.findall(r" = (f[a-z]+|call (?:float|double)) ", mine.inspect_llvm(mine.signatures[0])))
try:
    mine(np.float32([3, 2]), 0)
except ZeroDivisionError as error:
    print(error)
try:
    import numba_dpex
except Exception as error:
    print(type(error).__name__, "numba_dpex" in sys.modules)
"""
    alone, beside = (
        python("-c", script, *more, DPARRAYS_CACHE_DIR="/dev/null/x").stdout for more in ([], ["1"])
    )
    assert "-> float64" in alone
    assert "division by zero" in alone
    assert beside == alone


def test_a_cubin_is_linked_for_each_card_and_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("DPARRAYS_CACHE_DIR", str(tmp_path))
    place, u = run_on(ImaginedPlace(H100), monkeypatch), np.ones((4, 40), "float32")
    dl.call_kernel(relax, dl.Range(2, 38), u, u.copy(), 0.2)
    cubins = [binaries.fetch_cubin(*place.launches, card).code for card in ("sm_80", "sm_90a", "sm_80")]
    assert [cubin[:4] for cubin in cubins] == [b"\x7fELF"] * 3
    assert cubins[0] == cubins[2] != cubins[1]
    assert len(list(tmp_path.iterdir())) == 3
    monkeypatch.setattr(binaries, "_compiler", lambda: "another NVVM")
    binaries.fetch_cubin(*place.launches, "sm_80")
    assert len(list(tmp_path.iterdir())) == 5
    with pytest.raises(RuntimeError, match=r"(?s)nvJitLink could not build a kernel for sm_80: .*nonsense"):
        binaries.link(b".address_size 64\n.entry k() { nonsense; }", "sm_80")


def test_spirv_with_a_stale_block_id_is_made_again(monkeypatch, tmp_path):
    """Even if this process gets it wrong every time, as an old one can."""
    emit, emitted = llvmlite.binding.TargetMachine.emit_object, []

    def emit_stale(machine, module):
        words = np.frombuffer(emit(machine, module), np.uint32).copy()
        first, second = np.flatnonzero(words == (2 << 16 | 248))[:2]  # OpLabel
        words[second + 1] = words[first + 1]
        emitted.append(words)
        return words.tobytes()

    monkeypatch.setattr(llvmlite.binding.TargetMachine, "emit_object", emit_stale)
    monkeypatch.setenv("DPARRAYS_CACHE_DIR", str(tmp_path))
    with dpa.use_kernel("reference"):
        y = dpa.activate(np.array([2.0, 3.0]), lambda v: v * v * v - v + abs(v))
    assert y.tolist() == [8, 27]
    assert emitted


@pytest.mark.parametrize("core", ["numba.core", "numba.cuda.core"])
def test_numba_is_as_before_after_our_shortcuts(core):
    def members():
        names = ("compiler_machinery", "postproc", "typeinfer")
        passes, post, typing = (importlib.import_module(f"{core}.{name}") for name in names)
        calls = typing.types.functions.BaseFunction.get_call_type
        return passes.PassManager._runPass, post.PostProcessor.run, typing.ConstraintNetwork.propagate, calls

    before = members()
    with shortcuts.taken(core):
        assert not set(members()) & set(before)
    assert members() == before
