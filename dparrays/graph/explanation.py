"""What `explain` says of a whole function."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple


class Launched(NamedTuple):
    operation: str  # with its result's type and shape
    kernel: str  # as `use_kernel` names it
    function: str  # which of that kernel's launches it is
    fused: tuple[str, ...]


class Left(NamedTuple):
    """A call that stays with PyTorch."""

    operation: str
    reason: str


@dataclass(frozen=True)
class ProgramExplanation:
    device: str
    steps: tuple[Launched | Left, ...]
    arena_bytes: int = 0
    constant_bytes: int = 0  # of folded and packed weights

    @property
    def launches(self) -> list[Launched]:
        return [step for step in self.steps if isinstance(step, Launched)]

    @property
    def left(self) -> list[Left]:
        return [step for step in self.steps if isinstance(step, Left)]

    def __add__(self, later: ProgramExplanation) -> ProgramExplanation:
        sizes = max(self.arena_bytes, later.arena_bytes), self.constant_bytes + later.constant_bytes
        return ProgramExplanation(self.device, self.steps + later.steps, *sizes)

    def __repr__(self) -> str:
        count, width = len(self.launches), max((len(step.operation) for step in self.steps), default=0)
        memory = f"an arena of {self.arena_bytes:,} bytes and constants of {self.constant_bytes:,}"
        lines = [f"{count} launch{'es' * (count != 1)} on {self.device}, with {memory}"]
        for step in self.steps:
            if isinstance(step, Left):
                lines.append(f"  {step.operation:{width}}  left: {step.reason}")
            else:
                fused = f"  + {'; '.join(step.fused)}" if step.fused else ""
                lines.append(f"  {step.operation:{width}}  {step.kernel} ({step.function}){fused}")
        return "\n".join(lines)
