"""An operation's way from arguments to results, and the cache of programs that shortens it."""

from __future__ import annotations

import ctypes
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ..arrays import DESCRIBERS, READERS, LazyTensorError, from_list
from ..backends import cache
from ..backends.place import Spec
from ..planning import selector, threads
from ..planning.selector import Implementation, thread_state
from .call import Call, Roles
from .keys import option_key
from .program import Program

PROGRAM_LIMIT = 1024  # of eager calls and of the tasks of graphs together

_getenv = ctypes.PyDLL(None).getenv  # os.environ takes five times as long to find nothing
_getenv.restype = ctypes.c_char_p

_programs: dict[tuple[Any, ...], Any] = {}
_programs_lock = threading.Lock()

P = TypeVar("P")
Specs = Sequence[Spec | None]
_ABSENT = 0, None  # its address and spec


def is_set(variable: bytes) -> bool:
    return _getenv(variable) not in (None, b"", b"0")


def find_program(key: tuple[Any, ...]) -> Any:
    return _programs.get(key)


def keep_program(key: tuple[Any, ...], program: P) -> P:
    with _programs_lock:
        if len(_programs) >= PROGRAM_LIMIT:
            del _programs[next(iter(_programs))]
        _programs[key] = program
    return program


class Operation:
    def __init__(
        self,
        name: str,
        operands: Sequence[str],
        state_problem: Callable[..., Any],
        implementations: Sequence[Implementation],
        **roles: Any,
    ) -> None:
        """`state_problem(call, *options)` checks a call and returns its problem.

        `operands` names the array arguments, the lead first. The keywords are the other `Roles`.
        """
        self.name, self.operands, self.roles = name, operands, Roles(operands[0], **roles)
        self.state_problem, self.implementations = state_problem, implementations
        self._target = self.roles.target and operands.index(self.roles.target)

    def __call__(self, arrays: list[Any], *options: Any) -> dict[str, Any]:
        """Run on these operands, of which absent ones are None, and return the new arrays.

        Every step here shows in the time of a short call.
        """
        describers = DESCRIBERS if self._target and arrays[self._target] is not None else READERS
        try:
            found = [_ABSENT if a is None else describers[type(a)](a) for a in arrays]  # type: ignore[misc]
        except TypeError:  # as for a list, which has no describer, or a lazy tensor
            found = []
        if not found or arrays[0] is None:
            found = [self._convert_and_describe(arrays, slot) for slot in range(len(arrays))]
        addresses, specs = zip(*found)  # noqa: B905
        if thread_state.explaining:
            raise selector.Explained(self._explain(specs, options))
        if _getenv(b"DPARRAYS_VERBOSE") and is_set(b"DPARRAYS_VERBOSE"):
            return self._run_and_report(arrays, addresses, specs, options)
        return self._program(addresses, specs, options).run(arrays, addresses)

    def _convert_and_describe(self, arrays: list[Any], slot: int) -> tuple[int, Spec | None]:
        """Replaces a list or a lazy tensor by an array."""
        array, name, roles = arrays[slot], self.operands[slot], self.roles
        if array is None and slot:
            return _ABSENT
        if describe := DESCRIBERS[type(array)]:
            try:
                return describe(array)
            except LazyTensorError:
                if name == roles.target:
                    raise TypeError(f"{name} must not be a lazily negated or zero tensor") from None
                arrays[slot] = array.clone()
        elif name in (roles.lead, roles.target):
            raise TypeError(f"{name} must be an array, not {type(array).__name__}")
        else:
            arrays[slot] = from_list(name, array, integers=name in roles.integers)
        return self._convert_and_describe(arrays, slot)

    def _program(
        self, addresses: Sequence[int], specs: Specs, options: tuple[Any, ...], detour: bool = False
    ) -> Program:
        key = self, option_key(options), thread_state.forced, threads.allowed(), detour, specs
        program: Program = _programs.get(key) or keep_program(key, self._prepare(specs, options, detour))
        if program.hazards and program.needs_detour(addresses):
            return self._program(addresses, specs, options, detour=True)
        return program

    def _state(
        self, specs: Specs, options: tuple[Any, ...], detour: bool
    ) -> tuple[Call, Any, Implementation]:
        call = Call(
            {n: spec for n, spec in zip(self.operands, specs, strict=True) if spec}, detour, self.roles
        )
        problem = self.state_problem(call, *options)
        return call, problem, selector.choose(self.name, self.implementations, problem, call.place.info)

    def _explain(self, specs: Specs, options: tuple[Any, ...]) -> selector.Explanation:
        call, problem, chosen = self._state(specs, options, detour=False)
        candidates = (
            selector.Candidate(i.name, i.refusal(problem, call.place.info)) for i in self.implementations
        )
        return selector.Explanation(self.name, call.place.label, chosen.name, tuple(candidates))

    def _prepare(self, specs: Specs, options: tuple[Any, ...], detour: bool) -> Program:
        call, kernel = self.plan(specs, options, detour)
        return Program(call, self.operands, kernel)

    def plan(self, specs: Specs, options: tuple[Any, ...], detour: bool = False) -> tuple[Call, str]:
        """The checked call with its launches, and the name of their kernel."""
        call, problem, choice = self._state(specs, options, detour)
        call.check_room()
        # With an empty operand there is nothing to tune, so tuned kernels need not cope with one.
        name = "reference" if any(0 in spec.shape for spec in call.specs.values()) else choice.name
        next(i for i in self.implementations if i.name == name).fill(problem, call.plan)
        call.finish()
        call.check_room()  # now with the kernel's scratch
        return call, name

    def _run_and_report(
        self, arrays: list[Any], addresses: Sequence[int], specs: Specs, options: tuple[Any, ...]
    ) -> dict[str, Any]:
        start, compiled = time.perf_counter(), cache.activity.compiled
        program = self._program(addresses, specs, options)
        results = program.run(arrays, addresses)
        milliseconds = (time.perf_counter() - start) * 1e3
        named = zip(self.operands, specs, strict=True)
        shapes = " ".join(f"{name}={spec.dtype}{list(spec.shape)}" for name, spec in named if spec)
        note = " compiled" if cache.activity.compiled > compiled else ""
        line = f"dparrays {self.name} kernel={program.kernel} {shapes} {milliseconds:.3f} ms{note}"
        print(line, file=sys.stderr, flush=True)
        return results
