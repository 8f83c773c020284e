"""Chooses a kernel for a problem, and says why the others were passed over."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from .plan import DeviceInfo, Plan


def takes_everything(_problem: Any, _device: DeviceInfo) -> str | None:
    return None


class Implementation(NamedTuple):
    """One way to answer an operation's problems. Operations list theirs from best to worst."""

    name: str
    family: str  # "cpu", "gpu" or "reference"
    plan: Callable[[Any, Plan], None]
    refuse: Callable[[Any, DeviceInfo], str | None] = takes_everything

    def refusal(self, problem: Any, device: DeviceInfo) -> str | None:
        if self.family == "cpu" and device.kind != "cpu":
            return "it is written for CPUs"
        if self.family == "gpu" and device.max_group_size < 64:
            return "it needs work-groups of 64 items"
        return self.refuse(problem, device)

    def answers_to(self, name: str | None) -> bool:
        """As `use_kernel` takes it."""
        return name in (None, self.name, self.family)

    def fill(self, problem: Any, plan: Plan) -> None:
        """Plan a whole call, whose copies and other helpers are then of this family too."""
        plan.for_gpu |= self.family == "gpu"
        self.plan(problem, plan)


@dataclass(frozen=True)
class Candidate:
    name: str
    refusal: str | None


@dataclass(frozen=True)
class Explanation:
    """Which kernel a call would run, and what each of the others says to it."""

    operation: str
    device: str
    chosen: str
    candidates: tuple[Candidate, ...]

    def __repr__(self) -> str:
        width = max(len(candidate.name) for candidate in self.candidates)
        lines = [f"{self.operation} on {self.device}"]
        for candidate in self.candidates:
            verdict = f"refuses: {candidate.refusal}" if candidate.refusal else "can take it"
            mark, verdict = ("*", "chosen") if candidate.name == self.chosen else (" ", verdict)
            lines.append(f"  {mark} {candidate.name:{width}}  {verdict}")
        return "\n".join(lines)


class _ThreadState(threading.local):
    forced: str | None = None
    explaining = False
    explained: list[Any] | None = None  # while explaining: of the graphs that `torch.compile` has run
    tracer: Any = None  # of `jit`, which records operations in place of running them


thread_state = _ThreadState()
UNTRACED: dict[str, Any] = {}  # what `explain` says of a callable with this attribute, if no graph of it runs


class Explained(BaseException):
    """Carries an explanation out of an operation, in place of running it."""

    def __init__(self, explanation: Any) -> None:
        self.explanation = explanation


def choose(
    operation: str, implementations: Sequence[Implementation], problem: Any, device: DeviceInfo
) -> Implementation:
    forced = thread_state.forced
    # An operation with a single kernel leaves nothing to choose.
    is_free = forced is None or len(implementations) == 1
    allowed = (
        implementations if is_free else [kernel for kernel in implementations if kernel.answers_to(forced)]
    )
    if not allowed:
        names = ", ".join(kernel.name for kernel in implementations)
        raise ValueError(f"{operation} has no kernel {forced!r}; its kernels are {names}")
    reasons = []
    for kernel in allowed:
        if (refusal := kernel.refusal(problem, device)) is None:
            return kernel
        reasons.append(f"{kernel.name} cannot take this call: {refusal}")
    raise ValueError(f"{operation}: kernel {'; '.join(reasons)}")


def by_family(plan: Callable[[str, Any, Plan], None], *, cpu: str, gpu: str) -> list[Implementation]:
    """Kernels of these names, and a reference, for an operation whose `plan` also takes the family."""
    names = {"cpu": cpu, "gpu": gpu, "reference": "reference"}
    return [Implementation(name, family, functools.partial(plan, family)) for family, name in names.items()]


def best_for(
    implementations: Sequence[Implementation], problem: Any, plan: Plan, family: str
) -> Implementation:
    """The family's best kernel for one step of a larger operation, or else the reference."""
    allowed = (i for i in implementations if i.family in (family, "reference"))
    return next(i for i in allowed if i.refusal(problem, plan.device) is None)


def plan_part(implementations: Sequence[Implementation], problem: Any, plan: Plan, family: str) -> None:
    best_for(implementations, problem, plan, family).plan(problem, plan)


@contextmanager
def use_kernel(name: str) -> Iterator[None]:
    """Make this thread's calls use the named kernel, or raise ValueError with its refusal.

    `explain` lists the names. "cpu" and "gpu" stand for the best kernel of that family.

    >>> import numpy as np, dparrays as dpa
    >>> with dpa.use_kernel("reference"):
    ...     dpa.explain(dpa.activate, np.ones(3), "relu").chosen
    'reference'
    """
    if not isinstance(name, str):
        raise TypeError(f"name must be a kernel's name, not {type(name).__name__}")
    previous, thread_state.forced = thread_state.forced, name
    try:
        yield
    finally:
        thread_state.forced = previous


def explain(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Check the call `op(*args, **kwargs)` and say which kernel would run it. Nothing is run.

    Of a `jit` function it lists the launches. So it does of a compiled PyTorch model, which it has to run.

    >>> import numpy as np, dparrays as dpa
    >>> [candidate.name for candidate in dpa.explain(dpa.activate, np.ones(3), "relu").candidates]
    ['cpu_vectors', 'gpu_vectors', 'reference']
    """
    if not callable(op):
        raise TypeError(f"op must be an operation such as dparrays.lstm, not {op!r}")
    graphs: list[Any] = []
    thread_state.explaining, thread_state.explained = True, graphs
    try:
        op(*args, **kwargs)
    except Explained as explained:
        return explained.explanation
    finally:
        thread_state.explaining, thread_state.explained = False, None
    if graphs := graphs or [said for mark, said in UNTRACED.items() if hasattr(op, mark)]:
        return sum(graphs[1:], graphs[0])
    raise TypeError(f"op must be an operation such as dparrays.lstm, but {op!r} calls none")
