"""The matrix product with NumPy's broadcasting, and its gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..kernels.blocks.epilogue import Target
from ..kernels.linear import integers
from ..kernels.linear.contraction import IMPLEMENTATIONS
from ..layout import Shape, Tensor
from ..problems import Contractions
from ..runtime import Call
from ..scalars.activations import parse_activation
from . import arguments
from .arguments import ActivationLike, Array
from .declaration import Declaration, Options
from .linear import int8_matmul
from .results import Wanted


def matmul(a: Array, b: Array, *, precision: str = "float32", out: Array | None = None) -> Array:
    """`a @ b`, as in NumPy: axes before the last two are broadcast, and either operand may be a vector.

    >>> import numpy as np, dparrays as dpa
    >>> dpa.matmul(np.array([[[1.0, 2.0]], [[3.0, 4.0]]]), np.array([1.0, 10.0]))
    array([[21.],
           [43.]])
    """
    layer = int8_matmul(a, b, precision=precision, out=out)
    return MATMUL({"a": a, "b": b, "precision": precision, "out": out}) if layer is None else layer


def product_shape(a: Shape, b: Shape) -> Shape:
    if not a or not b:
        raise ValueError(f"a and b must each have at least one axis, not shapes {a} and {b}")
    if a[-1] != b[-2:][0]:
        raise ValueError(f"b must have {a[-1]} rows for a of shape {a}, but has shape {b}")
    rank = max(len(a), len(b))
    batches = list(zip(*((*[1] * (rank - len(shape)), *shape)[:-2] for shape in (a, b)), strict=True))
    if any(m != 1 and n != 1 and m != n for m, n in batches):
        raise ValueError(f"the batches of a and b must broadcast together, but their shapes are {a} and {b}")
    return (*(n if m == 1 else m for m, n in batches), *a[-2:-1], *b[1:][-1:])


def _aligned(a: Tensor, b: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """With the same axes: the batch's, the rows, the columns and k."""
    left, right = len(a.shape), len(b.shape)
    batch = max(left, right, 2) - 2
    row, column = (None if rank == 1 else rank - 2 for rank in (left, right))

    def leading(count: int) -> list[int | None]:
        return [*[None] * (batch - max(count, 0)), *range(count)]

    return (
        a.pick([*leading(left - 2), row, None, left - 1]),
        b.pick([*leading(right - 2), None, None if column is None else right - 1, column or 0]),
        y.pick([*range(batch), batch if left > 1 else None, len(y.shape) - 1 if right > 1 else None, None]),
    )


def _state_forward(call: Call, options: Options) -> Contractions:
    a, b = call.required("a"), call.required("b")
    y = call.result("out", product_shape(a.shape, b.shape))
    return Contractions([_aligned(a, b, y)], arguments.precision(options.precision))


def matmul_backward(grad: Array, *args: Any, wrt: Sequence[str] | None = None, **kwargs: Any) -> None:
    """The signature of the gradients, which `dparrays.torch` offers."""


def _state_backward(call: Call, options: Options) -> Contractions:
    """Each gradient takes its operand's place in the product, which sums over the axes that it lacks."""
    a, b, wanted = call.required("a"), call.required("b"), Wanted(call, options.wrt, ("a", "b"))
    grad = call.shaped("grad", product_shape(a.shape, b.shape), "the result's")
    left, right, seed = _aligned(a, b, grad)
    products = []
    if a_grad := wanted.gradient("a"):
        products.append((seed, right, _aligned(a_grad, b, grad)[0]))
    if b_grad := wanted.gradient("b"):
        products.append((left, seed, _aligned(a, b_grad, grad)[1]))
    return Contractions(products, arguments.precision(options.precision))


MATMUL = Declaration(matmul, _state_forward, IMPLEMENTATIONS)
MATMUL_BACKWARD = MATMUL.declare_backward(matmul_backward, _state_backward, IMPLEMENTATIONS, of=("a", "b"))


def integer_matmul(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    scales: Array | None = None,
    factor: Array | None = None,
    residual: Array | None = None,
    activation: ActivationLike = None,
    out: Array | None = None,
) -> None:
    """For graphs: `x @ weight` in exact int32, for two equal batches of int16 matrices.

    With the columns' `scales`, it is `activation(that * (factor * scales) + bias + residual)` in float32.
    """


def _state_integers(call: Call, options: Options) -> integers.IntegerProduct:
    x, weight = call.given("x"), call.given("weight")
    shape = product_shape(x.shape, weight.shape)
    bias, scales = (call.optional(name, shape[-1:], "one for each column") for name in ("bias", "scales"))
    y = call.result("out", shape, dtype="float32" if scales else "int32")
    target = Target(
        y, bias, call.optional("residual", shape, "the result's"), parse_activation(options.activation)
    )
    return integers.IntegerProduct(x, weight, target, scales, call.optional("factor", (1,), "one number"))


INTEGER_MATMUL = Declaration(
    integer_matmul, _state_integers, integers.IMPLEMENTATIONS, image_types=("int16", "int32", "float32")
)
