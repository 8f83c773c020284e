"""The library as a new process meets it: imports, the disk cache, the command and the wheel."""

import shutil

import pytest

from dparrays import cli, demo
from dparrays.backends import setup
from tests.support import ROOT, python

FIRST_CALL = "print(dparrays.activate(dparrays.asarray(numpy.float32([-1, 2])), 'relu'))"


@pytest.mark.parametrize(
    "modules", ["dparrays, dpnp, torch, onnxruntime", "onnxruntime, torch, dpnp, dparrays"]
)
def test_any_order_of_imports(modules):
    done = python("-c", f"import {modules}, numpy; {FIRST_CALL}; print(torch.ones(2, 2) @ torch.ones(2))")
    assert done.stdout.splitlines() == ["[0. 2.]", "tensor([2., 2.])"]


def test_importing_loads_no_vendor_package():
    assert (
        python("-c", "import dparrays, sys; print({'dpctl', 'dpnp', 'numba'} & sys.modules.keys())").stdout
        == "set()\n"
    )


def test_a_second_process_compiles_nothing_until_the_cache_is_cleared(tmp_path):
    variables = {"DPARRAYS_CACHE_DIR": str(tmp_path), "DPARRAYS_VERBOSE": "1"}
    script = f"import dparrays, numpy, sys; {FIRST_CALL}; print('numba' in sys.modules)"
    first, second = (python("-c", script, **variables) for _ in range(2))
    assert "compiled" in first.stderr
    assert "compiled" not in second.stderr
    assert second.stdout.splitlines() == ["[0. 2.]", "False"]
    (tmp_path / "notes.txt").write_text("not ours")
    assert "removed 1 kernels" in python("-m", "dparrays", "cache", "--clear", **variables).stdout
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_a_missing_compiler_is_explained(monkeypatch):
    monkeypatch.setattr(setup, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match="run `dparrays setup`"):
        setup.compiler_folder()


def test_the_wheel_works_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "dparrays", source / "dparrays")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source)
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "site", "zip")
    done = python(
        "-c", f"import dparrays, numpy; {FIRST_CALL}; print(dparrays.__file__)", cwd=tmp_path / "site"
    )
    assert done.stdout.splitlines() == ["[0. 2.]", str(tmp_path / "site/dparrays/__init__.py")]


def test_devices(capsys):
    assert cli.main(["devices"]) == 0
    assert "opencl:cpu:0" in capsys.readouterr().out


def test_the_demo_passes(capsys):
    assert cli.main(["demo"]) == 0
    assert capsys.readouterr().out.count(" ok\n") == len(demo.LAYERS)


def test_the_demo_fails_on_a_wrong_result(monkeypatch, capsys):
    def off_by_a_thousandth(rng):
        return demo.layers.unpooling(rng)._replace(pick=lambda y: y * 1.001)

    monkeypatch.setattr(demo, "LAYERS", [off_by_a_thousandth])
    assert cli.main(["demo"]) == 1
    assert "WRONG" in capsys.readouterr().out


def test_an_address_may_be_freed_and_used_again():
    script = """
import dparrays.lang as dl, dpnp
@dl.kernel
def fill(item, x):
    x[item.get_id(0)] = 2
for turn in range(3000):
    x = dpnp.empty(1 << 20, dtype="float32")
    dl.call_kernel(fill, dl.Range(64), x)
    last = turn == 2999 and float(x[63])
    del x
    litter = [bytes([255]) * size for size in range(520, 1500 - turn % 7 * 100, 16)]
print(last)
"""
    assert python("-c", script, MALLOC_PERTURB_="165").stdout == "2.0\n"
