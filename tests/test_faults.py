"""What real programs do to a library: threads, forks, interrupts, long lives and missing drivers."""

import numpy as np
import pytest

import dparrays as dpa
from dparrays import backends, cli
from dparrays.backends import cache, diagnosis
from tests import oracles
from tests.support import FULL, assert_close, finish, python, start_python
from tests.test_processes import FIRST_CALL


def program(name, *arguments, **variables):
    return python("-m", f"tests.programs.{name}", *arguments, **variables).stdout


def test_eight_threads_make_their_first_calls_at_once(tmp_path):
    assert program("threads", DPARRAYS_CACHE_DIR=str(tmp_path)) == "28\n"


def test_four_processes_share_an_empty_cache(tmp_path):
    script, folder = f"import dparrays, numpy; {FIRST_CALL}", tmp_path / "cache"
    processes = [start_python("-c", script, DPARRAYS_CACHE_DIR=str(folder)) for _ in range(4)]
    assert [finish(process).stdout for process in processes] == ["[0. 2.]\n"] * 4
    assert cache.count_kernels(folder.iterdir()) == 1


@pytest.mark.parametrize(
    ("before", "answer"),
    [
        ("dpa.activate(dpa.asarray(x), 'relu')", "'spawn'"),
        ("dpnp.ones(1 << 20)", "'spawn'"),
        ("dpa.devices(), dpnp.empty(3)", "works"),
    ],
)
def test_a_forked_child(before, answer):
    assert [answer in line for line in program("fork", before).splitlines()] == [True] * 3


def test_ctrl_c_leaves_the_library_usable(tmp_path):
    assert program("interrupts", DPARRAYS_CACHE_DIR=str(tmp_path)) == "usable\n"


def test_memory_stays_flat_over_changing_shapes():
    resident = list(map(float, program("many_shapes", 100_000 if FULL else 8_000).split()))
    print(resident)
    # The pool's idle blocks come and go, so the lowest points are compared.
    assert min(resident[-3:]) < min(resident[2:5]) + 16


@pytest.mark.skipif(not FULL, reason="needs 9 GB of memory: run `make test-full`")
@pytest.mark.parametrize("layout", ["ncw", "nwc"])
def test_more_than_2_to_the_31_elements(layout):
    """The samples are alike, and the last lies wholly beyond the reach of a 32-bit index."""
    rng, options = np.random.default_rng(0), {"layout": layout}
    sample, weight = (rng.standard_normal(shape).astype("float16") for shape in ((1, 16, 2**13), (16, 16, 8)))
    shown = (lambda a: a) if layout == "ncw" else (lambda a: a.swapaxes(1, 2))
    x = np.ascontiguousarray(shown(sample)).repeat(2**11 + 2, 0)

    def check(y, expected):
        assert y[:-1].size > 2**31
        assert_close(shown(y[[0, -1]]), expected[[0, 0]], "float16")

    y = dpa.conv_transpose(x, weight, stride=8, **options)
    check(
        y,
        oracles.conv_transpose(
            sample, weight, None, stride=[8], before=[0], size=[2**16], dilation=[1], groups=1
        ),
    )
    expected = oracles.group_norm(shown(y[:1]), 4)
    check(dpa.group_norm(y, 4, out=y, **options), expected)
    check(dpa.avg_unpool(x, 8, out=y, **options), sample.repeat(8, 2) / 8)
    assert_close(shown(dpa.avg_pool(y, 8, **options)[-1:]), sample / 8, "float16")


def test_no_device_is_explained():
    hidden = {"ONEAPI_DEVICE_SELECTOR": "!*:*", "CUDA_VISIBLE_DEVICES": ""}
    call = python("-c", "import dparrays, numpy; dparrays.activate(numpy.ones(1))", status=1, **hidden)
    assert "RuntimeError: no usable device was found. ONEAPI_DEVICE_SELECTOR=!*:* hides" in call.stderr
    assert (
        "No usable device was found.\nONEAPI"
        in python("-m", "dparrays", "devices", status=1, **hidden).stdout
    )


def test_missing_drivers_are_named(tmp_path, monkeypatch, capsys):
    for card, vendor in enumerate(("0x8086", "0x10de")):
        (tmp_path / f"card{card}/device").mkdir(parents=True)
        (tmp_path / f"card{card}/device/vendor").write_text(vendor + "\n")
    monkeypatch.setattr(diagnosis, "CARDS", tmp_path)
    monkeypatch.setattr(diagnosis, "find_spec", lambda _: None)
    monkeypatch.setattr(diagnosis.driver, "find_cpu_driver", lambda: None)
    monkeypatch.setattr(diagnosis.setup, "has_compiler", lambda: False)
    monkeypatch.setattr(backends, "list_devices", list)
    assert cli.main(["devices"]) == 1
    said = capsys.readouterr().out
    assert all(
        cure in said
        for cure in (
            "pip install intel-opencl-rt",
            "libze-intel-gpu1",
            "libze1",
            "dparrays setup",
            "`cuda` extra",
        )
    )


def test_the_process_may_end_during_daemon_threads_calls():
    for process in [start_python("-m", "tests.programs.daemons") for _ in range(3 if FULL else 1)]:
        assert finish(process).stderr == ""


def test_the_cpu_can_be_selected_alone():
    call = python("-c", f"import dparrays, numpy; {FIRST_CALL}", ONEAPI_DEVICE_SELECTOR="opencl:cpu")
    assert call.stdout == "[0. 2.]\n"
