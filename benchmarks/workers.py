"""Each engine has a process of its own. Many prepare at once, but while one is timed the rest are stopped.

Stopping them also keeps one library's idle threads from spinning through another's turn.
"""

import contextlib
import functools
import gc
import multiprocessing
import os
import re
import signal
import statistics
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import numpy as np
import torch

from .models import LIBRARY_MODULES
from .timing import OTHER, OURS, Job

_ROUND_PATIENCE = 120  # seconds
_context = multiprocessing.get_context("forkserver")


def _serve(pipe, engine, checkout, threads):
    """Prepares each job that it is sent, and times a round when it is sent None."""
    os.setpgid(0, 0)  # so that a signal reaches the compilers that it starts
    pipe.send(None)
    torch.set_num_threads(threads)
    if engine in (OURS, OTHER):
        sys.path.insert(0, checkout)
        import dparrays

        if not Path(dparrays.__file__).parents[1].samefile(checkout):
            raise ImportError(f"dparrays was imported from {dparrays.__file__}, and not from {checkout}")
        dparrays.set_num_threads(threads)
    with contextlib.suppress(EOFError):
        while True:
            if message := pipe.recv():
                prepare, job = message
                torch.backends.cudnn.benchmark = True
            try:
                if message:
                    trial = prepare(job._replace(engine=OURS) if engine == OTHER else job)
                    gc.collect()
                    gc.freeze()
                    torch.cuda.empty_cache()
                answer = trial.results if message else trial.one_round()
            except Exception as error:
                traceback.print_exc()
                answer = f"{type(error).__name__}: {error}"[:300]
            pipe.send(answer)


class Worker:
    def __init__(self, engine, checkout, threads):
        self.pipe, theirs = _context.Pipe()
        self.process = _context.Process(target=_serve, args=(theirs, engine, checkout, threads))
        self.process.start()
        theirs.close()
        self.pipe.recv()

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def ask(self, message):
        self.signal(signal.SIGCONT)
        with contextlib.suppress(OSError):  # `answer` tells of its death
            self.pipe.send(message)

    def answer(self, patience):
        """A string if it failed."""
        try:
            return self.pipe.recv() if self.pipe.poll(patience) else "no answer in time"
        except (EOFError, OSError):
            return "its process died"
        finally:
            self.signal(signal.SIGSTOP)


class Contest:
    """The engines of one case."""

    def __init__(self, table, case):
        self.table, self.case, self.is_retry = table, case, False

    def start(self, engines, hire, options):
        self.workers, self.started = {engine: hire(engine) for engine in engines}, time.monotonic()
        self.preparing, self.results, self.strangers = dict(self.workers), {}, []
        self.records = {engine: {"rounds": {}} for engine in engines}
        self.folder = tempfile.TemporaryDirectory()
        for engine, worker in self.workers.items():
            job = Job(engine, self.case, options.device, self.table.dtype, options.threads, self.folder.name)
            worker.ask((self.table.prepare, job))

    def collect(self, patience):
        seconds = time.monotonic() - self.started
        for engine, worker in list(self.preparing.items()):
            if worker.pipe.poll() or seconds > patience:
                self.records[engine]["seconds to prepare"] = round(seconds)
                answer = self.preparing.pop(engine).answer(0)
                if isinstance(answer, str):
                    self.records[engine]["error"] = answer
                    worker.signal(signal.SIGKILL)  # it may hold a lock
                else:
                    self.results[engine] = answer

    def check(self):
        """Notes the largest difference from the first peer's result."""
        expected = self.results.get(next(iter(self.table.peers), None))
        for engine, results in self.results.items() if expected else ():
            errors = [self.table.compare(y, expected.get(v, expected["first"])) for v, y in results.items()]
            self.records[engine]["difference"] = float(np.max(errors, initial=0))

    def take_turns(self, engines, rounds):
        for engine in engines * rounds:
            if "error" not in (record := self.records[engine]):
                self.strangers.append(_others_are_running())
                self.workers[engine].ask(None)
                if isinstance(answer := self.workers[engine].answer(_ROUND_PATIENCE), str):
                    record["error"] = answer
                    continue
                for variant, figure in answer.items():
                    record["rounds"].setdefault(variant, []).append(figure)

    def measure(self, rounds):
        self.check()
        self.take_turns(list(self.workers), rounds if self.table.is_race else 1)
        if any(ratio > 1.03 for ratio in over_the_other(self.records).values()):
            self.take_turns([OTHER, OURS], 2 * rounds)  # a few rounds cannot tell 3% from noise
        self.records[OURS]["machine was busy"] = 3 * sum(self.strangers) > len(self.strangers)


def _others_are_running():
    """A busy machine flatters us: OpenMP's threads then wait whole time slices for each other."""
    time.sleep(0.002)  # for the last worker to stop
    return "procs_running 1\n" not in Path("/proc/stat").read_text()


def over_the_other(records):
    """By variant, the median over the rounds of our time over the other checkout's."""
    ours, theirs = (records.get(engine, {}).get("rounds", {}) for engine in (OURS, OTHER))
    return {v: statistics.median(map(float.__truediv__, ours[v], theirs[v])) for v in ours if v in theirs}


class Schedule:
    """Starts contests while there are cores for them, and measures each as soon as it is ready."""

    def __init__(self, options):
        self.options, self.active, self.idle = options, [], {}
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = (
            "1"  # an import that started CUDA would spoil every fork
        )
        os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")  # of the locks of killed workers
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(options.threads))
        _context.set_forkserver_preload(["benchmarks.tables", "torch._inductor.compile_fx", *LIBRARY_MODULES])

    def _hire(self, table, engine):
        if table.is_light and self.idle.get(engine):  # the others need a new process
            return self.idle[engine].pop()
        checkout = self.options.against if engine == OTHER else Path(__file__).parents[1]
        return Worker(engine, str(checkout), self.options.threads)

    def _preparing(self):
        return [worker for contest in self.active for worker in contest.preparing.values()]

    def _start_some(self, waiting):
        for contest in list(waiting):
            table, options = contest.table, self.options
            if len(self.active) >= options.jobs or len(self._preparing()) >= len(os.sched_getaffinity(0)):
                break
            if sum(other.table is table for other in self.active) < table.at_once:
                others = [OTHER] * bool(options.against and table.is_race)
                contest.start([OURS, *others, *table.peers], functools.partial(self._hire, table), options)
                self.active.append(contest)
                waiting.remove(contest)

    def _finish(self, contest):
        self.active.remove(contest)
        contest.folder.cleanup()
        for engine, worker in contest.workers.items():
            if contest.table.is_light and "error" not in contest.records[engine]:
                self.idle.setdefault(engine, []).append(worker)
            else:
                worker.signal(signal.SIGKILL)

    def run(self, contests):
        """Yields each once it is measured."""
        waiting = list(contests)
        try:
            while waiting or self.active:
                self._start_some(waiting)
                wait([worker.pipe for worker in self._preparing()], timeout=1)
                for contest in self.active:
                    contest.collect(self.options.patience)
                for contest in [contest for contest in self.active if not contest.preparing]:
                    with self._others_stopped():
                        contest.measure(self.options.rounds)
                    self._finish(contest)
                    if (
                        re.search("(?i)out.?of.?memory|alloc_failed", str(contest.records))
                        and not contest.is_retry
                    ):
                        contest.is_retry = True  # its neighbours may have been to blame
                        waiting.append(contest)
                    yield contest
        finally:
            for workers in [*self.idle.values(), *(contest.workers.values() for contest in self.active)]:
                for worker in workers:
                    worker.signal(signal.SIGKILL)

    @contextlib.contextmanager
    def _others_stopped(self):
        for worker in (others := self._preparing()):
            worker.signal(signal.SIGSTOP)
        time.sleep(0.2 if self.options.device == "cuda" else 0.01)  # for what they have queued
        yield
        for worker in others:
            worker.signal(signal.SIGCONT)
