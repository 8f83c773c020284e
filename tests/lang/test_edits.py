"""An edit is never served from a stale cache, and recompiles nothing else."""

import re
import shutil
import sys
import types

import numpy as np

import dparrays.lang as dl
from tests.support import DEVICE, ROOT, python

HELPERS = """
import dparrays.lang as dl
SHIFT = 1
@dl.device_func
def shifted(v):
    return v + SHIFT
"""
PROGRAM = """
import numpy as np, dparrays.lang as dl, helpers
from dparrays.backends import cache
SCALE = 2
@dl.kernel
def fill(item, x):
    x[0] = helpers.shifted(10) * SCALE
x = np.zeros(1, "float32")
dl.call_kernel(fill, dl.Range(1), x)
print(int(x[0]), cache.activity.compiled > 0)
"""


def test_edits_between_processes(tmp_path):
    files = {"helpers.py": HELPERS, "program.py": PROGRAM}

    def run(name="program.py", old="", new=""):
        files[name] = files[name].replace(old, new)
        for file, text in files.items():
            (tmp_path / file).write_text(text)
        variables = {"DPARRAYS_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": str(ROOT)}
        return python("-B", tmp_path / "program.py", **variables).stdout.strip()

    assert run() == "22 True"
    assert run("program.py", "SCALE = 2", "# a comment\nSCALE = 2") == "22 False"
    assert run("helpers.py", "SHIFT = 1", "SHIFT = 3") == "26 True"
    assert run("helpers.py", "v + SHIFT", "v - SHIFT") == "14 True"


def test_edits_within_a_process(monkeypatch):
    helpers, program = types.ModuleType("helpers"), {}
    exec(HELPERS, vars(helpers))
    monkeypatch.setitem(sys.modules, "helpers", helpers)
    exec(PROGRAM, program)

    def run():
        dl.call_kernel(program["fill"], dl.Range(1), program["x"])
        return program["x"][0]

    program["SCALE"] = 3
    assert run() == 33
    helpers.SHIFT = 2
    assert run() == 36
    exec(HELPERS.replace("v + SHIFT", "v * v"), vars(helpers))
    assert run() == 300


def test_closures_over_other_values():
    def filler(value):
        @dl.kernel
        def fill(item, x):
            x[0] = value

        return fill

    x = np.zeros(1, "float32")
    for value in (0.0, -0.0, 1):
        dl.call_kernel(filler(value), dl.Range(1), x)
        assert x.tobytes() == np.float32(value).tobytes()


def test_editing_one_of_our_kernels_recompiles_no_other(tmp_path):
    shutil.copytree(ROOT / "dparrays", tmp_path / "dparrays", ignore=shutil.ignore_patterns("__pycache__"))
    script = f"""
import numpy as np, dparrays as dpa
x = dpa.asarray(np.ones((1, 2, 4), "float32"), {DEVICE!r})
with dpa.use_kernel("reference"):
    dpa.activate(x, "abs"), dpa.avg_pool(x, 2)
"""
    variables = {"DPARRAYS_CACHE_DIR": str(tmp_path / "cache"), "DPARRAYS_VERBOSE": "1", "PYTHONPATH": ""}

    def compiled():
        lines = python("-B", "-c", script, cwd=tmp_path, **variables).stderr.splitlines()
        return [line.endswith("compiled") for line in lines if line.startswith("dparrays")]

    assert compiled() == [True, True]
    source = tmp_path / "dparrays/kernels/blocks/fused/pointwise.py"
    text, edits = re.subn(r"item.get_global_id\(0\)", r"\g<0> + 0", source.read_text())
    source.write_text(text)
    assert edits
    assert compiled() == [True, False]
