import threading

import numpy as np
import pytest

import dparrays as dpa
from dparrays.backends import cache

X, WEIGHT = np.ones((1, 16, 4, 4), "float32"), np.ones((16, 16, 2, 2), "float32")


def chosen():
    return dpa.explain(dpa.conv_transpose, X, WEIGHT).chosen


def test_explain_runs_nothing_and_gives_reasons():
    out, compiled = np.zeros((1, 16, 5, 5), "float32"), cache.activity.compiled
    explanation = dpa.explain(dpa.conv_transpose, X, WEIGHT, out=out, activation=("elu", 0.123))
    refusals = {candidate.name: candidate.refusal for candidate in explanation.candidates}
    assert explanation.chosen == "cpu_dense"
    assert refusals["cpu_dense"] is refusals["reference"] is None
    assert "not depthwise" in refusals["cpu_depthwise_rows"]
    assert refusals["cpu_depthwise_rows"] in str(explanation)
    assert not out.any()
    assert cache.activity.compiled == compiled


def test_explain_needs_an_operation():
    with pytest.raises(TypeError, match="operation"):
        dpa.explain(np.sum, X)


def test_use_kernel_nests_and_stays_in_its_thread():
    elsewhere = []
    with dpa.use_kernel("reference"):
        with dpa.use_kernel("cpu"):
            assert chosen() == "cpu_dense"
        assert chosen() == "reference"
        thread = threading.Thread(target=lambda: elsewhere.append(chosen()))
        thread.start()
        thread.join()
    assert [*elsewhere, chosen()] == ["cpu_dense"] * 2


@pytest.mark.parametrize(
    ("name", "reason"), [("cpu_depthwise_rows", "not depthwise"), ("fast", "no kernel 'fast'")]
)
def test_a_kernel_that_cannot_take_the_call(name, reason):
    with dpa.use_kernel(name), pytest.raises(ValueError, match=reason):
        dpa.conv_transpose(X, WEIGHT)


def test_verbose_names_the_kernel_that_ran(monkeypatch, capsys):
    monkeypatch.setenv("DPARRAYS_VERBOSE", "1")
    with dpa.use_kernel("reference"):
        dpa.conv_transpose(X, WEIGHT)
    (line,) = capsys.readouterr().err.splitlines()
    assert "conv_transpose kernel=reference x=float32[1, 16, 4, 4]" in line
