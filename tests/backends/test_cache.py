import errno
import os

import numpy as np
import pytest

import dparrays as dpa
from dparrays.backends import cache, loaded
from dparrays.backends.sycl import opencl
from dparrays.kernels.lstm.reference import lstm_project
from dparrays.planning.launch import Launch
from dparrays.runtime import operation
from tests.support import viewed

LAUNCH = Launch(lstm_project, 1, 1, (), (), "float32")
BINARY = cache.Binary("entry", b"code\nwith lines")


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """Fetches a kernel, and says whether it had to be compiled."""
    monkeypatch.setenv("DPARRAYS_CACHE_DIR", str(tmp_path / "cache"))

    def fetch(toolchain="tools"):
        before = cache.activity.compiled
        assert cache.fetch(LAUNCH, toolchain, lambda _: BINARY) == BINARY
        return cache.activity.compiled > before

    return fetch


def test_an_entry_serves_only_its_own_source_and_toolchain(compiles, monkeypatch):
    assert [compiles(), compiles(), compiles("newer tools")] == [True, False, True]
    monkeypatch.setattr(cache, "_source_digest", lambda: "edited")
    assert compiles()
    assert cache.folder().stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"?"])
def test_a_damaged_entry_is_replaced(compiles, damage):
    compiles()
    (path,) = cache.entries()
    path.write_bytes(damage(path.read_bytes()))
    assert [compiles(), compiles()] == [True, False]


def test_an_unusable_folder_only_costs_time(compiles):
    cache.folder().write_text("a file in the way")
    assert [compiles(), compiles()] == [True, True]


def test_the_size_is_bounded(compiles, monkeypatch):
    monkeypatch.setattr(cache, "LIMIT_BYTES", 1000)
    for version in range(20):
        compiles(f"tools {version}")
    assert 0 < sum(path.stat().st_size for path in cache.entries()) <= 1000


@pytest.mark.parametrize("view", ["first", "last"])
@pytest.mark.parametrize(
    "call",
    [
        lambda x: dpa.conv_transpose(x, np.ones((32, 48, 4, 4), "float32"), stride=2, padding=1),
        lambda x: dpa.conv_transpose(x, np.ones((32, 3, 4, 4), "float32"), stride=2, padding=1),
        lambda x: dpa.group_norm(x, 4),
        lambda x: dpa.avg_unpool(x, 2),
        lambda x: dpa.lstm(x[:, 0].swapaxes(1, 2)[..., :2], *np.ones((2, 8, 2), "float32")),
    ],
)
def test_new_sizes_need_no_new_kernels(call, view, monkeypatch):
    monkeypatch.setattr(loaded, "kernels", {})
    monkeypatch.setattr(operation, "_programs", {})
    rng, counts = np.random.default_rng(0), set()
    for _ in range(20):
        call(viewed(np.ones((rng.integers(1, 9), 32, *rng.integers(2, 70, 2)), "float32"), view))
        counts.add(len(loaded.kernels))
    assert len(counts) <= 2


def test_an_entry_that_others_could_have_written_is_not_run(compiles):
    compiles()
    (path,) = cache.entries()
    assert path.stat().st_mode & 0o077 == 0
    path.chmod(0o666)
    assert [compiles(), compiles()] == [True, False]


@pytest.mark.parametrize(("step", "code"), [("tempfile.mkstemp", errno.EROFS), ("os.replace", errno.ENOSPC)])
def test_a_read_only_or_full_folder_only_costs_time(compiles, monkeypatch, step, code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    compiles("earlier tools")
    monkeypatch.setattr(step, fail)
    assert [compiles(), compiles(), compiles("earlier tools")] == [True, True, False]
    assert len(list(cache.folder().iterdir())) == 1


def test_the_cpus_machine_code_is_kept_and_replaced_if_the_driver_refuses_it(tmp_path, monkeypatch):
    monkeypatch.setenv("DPARRAYS_CACHE_DIR", str(tmp_path))
    built, compile_spirv = [], opencl.Device.compile
    monkeypatch.setattr(opencl.Device, "compile", lambda *given: built.append(1) or compile_spirv(*given))

    def builds_in_a_new_process():
        monkeypatch.setattr(loaded, "kernels", {})
        monkeypatch.setattr(operation, "_programs", {})
        built.clear()
        assert dpa.activate(np.float32([-2, 3]), "relu").tolist() == [0, 3]
        return len(built)

    assert [builds_in_a_new_process(), builds_in_a_new_process()] == [1, 0]
    (program,) = loaded.kernels.values()
    cache.store(program.launch, program.toolchain, BINARY)
    assert [builds_in_a_new_process(), builds_in_a_new_process()] == [1, 0]
