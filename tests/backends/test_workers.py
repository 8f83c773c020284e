"""Kernels that are compiled in forked workers, on a place that only notes who compiled what."""

import os
import time
from types import SimpleNamespace

import pytest

from dparrays.backends import cache, workers
from dparrays.planning import threads
from tests.backends.imagined import H100, ImaginedPlace

LAUNCHES = [SimpleNamespace(signature=str(i)) for i in range(8)]


class Noting(ImaginedPlace):
    def __init__(self, in_worker=lambda: None):
        super().__init__(H100)
        self.parent, self.in_worker, self.compilers = os.getpid(), in_worker, {}

    def _compile(self, _launch):
        if os.getpid() != self.parent:
            self.in_worker()
        return cache.Binary("parent" if os.getpid() == self.parent else "worker", b"")

    def compile(self, launch):
        return cache.fetch(launch, "none", self._compile)

    def load(self, launch):
        self.compilers[launch.signature] = self.compile(launch).entry

    def load_all(self):
        assert len(list(workers.load_all(self, LAUNCHES))) == len(self.compilers) == len(LAUNCHES)
        return list(self.compilers.values()).count("worker")


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DPARRAYS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(threads._Limits, "shared", 3)


def test_workers_compile_all_but_the_first_kernel():
    before = cache.activity.compiled
    assert Noting().load_all() == len(LAUNCHES) - 1
    assert cache.activity.compiled - before == len(LAUNCHES)


@pytest.mark.parametrize("fault", [lambda: 1 / 0, lambda: os._exit(1), lambda: time.sleep(600)])
def test_the_parent_takes_over_from_workers_that_fail_or_hang(fault, monkeypatch):
    monkeypatch.setattr(workers, "_PATIENCE", 0.2)
    assert Noting(fault).load_all() == 0


def test_one_thread_or_an_unwritable_cache_forks_nothing(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "fork")
    with threads.at_most(1):
        Noting().load_all()
    (tmp_path / "file").touch()
    monkeypatch.setenv("DPARRAYS_CACHE_DIR", str(tmp_path / "file" / "cache"))
    Noting().load_all()
