"""The gradients that backward passes return, and the choice among them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..dtypes import FLOAT_TYPES
from ..layout import Tensor
from ..runtime import Call

OF_A_LAYER = ("x", "weight", "bias", "residual")  # the operands that have gradients


@dataclass(frozen=True, eq=False, kw_only=True)
class Gradients:
    """Each differentiable argument's gradient, under its name; None if it was not given or not asked for.

    >>> import numpy as np, dparrays as dpa
    >>> gradients = dpa.conv_backward(np.ones((1, 1, 1)), np.array([[[2.0, 3.0]]]), [[[1, 10]]])
    >>> gradients.weight, gradients.bias
    (array([[[2., 3.]]]), None)
    """

    x: Any = None
    weight: Any = None
    bias: Any = None
    residual: Any = None
    weight_ih: Any = None
    weight_hh: Any = None
    peephole: Any = None
    state: Any = None
    q: Any = None
    k: Any = None
    v: Any = None
    mask: Any = None


def collect_gradients(results: dict[str, Any]) -> Gradients:
    """Past `__init__`, which would take a tenth of a short call."""
    found = vars(gradients := object.__new__(Gradients))
    for name, array in results.items():
        found[name.removesuffix(" gradient")] = array
    if "state h" in found or "state c" in found:
        found["state"] = found.pop("state h", None), found.pop("state c", None)
    return gradients


class Wanted:
    """Makes the results of a backward pass, as far as its `wrt` asks for them."""

    def __init__(self, call: Call, wrt: Any = None, names: Sequence[str] = OF_A_LAYER) -> None:
        self.call, self.names = call, names if wrt is None else [wrt] if isinstance(wrt, str) else wrt
        if not isinstance(self.names, (tuple, list, set, frozenset)):
            raise TypeError(f"wrt must be a tuple of argument names, not {wrt!r}")
        if unknown := [name for name in self.names if name not in names]:
            raise ValueError(f"wrt may name {', '.join(names)}, but not {unknown[0]!r}")

    def gradient(self, name: str, order: Sequence[int] | None = None) -> Tensor | None:
        """With its argument's shape and type, or a float type for integers."""
        if name not in self.call.specs or name.split()[0] not in self.names:
            return None
        given = self.call.given(name)
        return self.call.result(
            f"{name} gradient", given.shape, order, given.dtype if given.dtype in FLOAT_TYPES else None
        )

    def of_layer(
        self, order: Sequence[int], view: Callable[[Tensor], Tensor] = lambda t: t
    ) -> dict[str, Any]:
        """The fields of a `Backward`. Those of x and the residual lie in this order, and get this `view`."""
        x, residual = self.gradient("x", order), self.gradient("residual", order)
        parameters = {f"{name}_grad": self.gradient(name) for name in ("weight", "bias")}
        return {"x_grad": x and view(x), "residual_grad": residual and view(residual), **parameters}
