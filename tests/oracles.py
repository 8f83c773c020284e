"""The operations in float64 NumPy, channels first. They scatter where the kernels gather."""

import math

import numpy as np

_erf = np.vectorize(math.erf, otypes=[float])


def _sigmoid(v):
    return np.exp(-np.logaddexp(0, -v))


ACTIVATIONS = {
    "identity": lambda v: v,
    "relu": lambda v: np.maximum(v, 0),
    "relu6": lambda v: np.clip(v, 0, 6),
    "leaky_relu": lambda v, m=0.01: np.maximum(v, 0) + m * np.minimum(v, 0),
    "clamp": np.clip,
    "hardtanh": lambda v, m=-1, n=1: np.clip(v, m, n),
    "linear": lambda v, m=1, n=0: m * v + n,
    "elu": lambda v, m=1: np.maximum(v, 0) + m * np.expm1(np.minimum(v, 0)),
    "selu": lambda v, m=1.6732632423543772, n=1.0507009873554805: n * ACTIVATIONS["elu"](v, m),
    "pow": np.power,
    "hardsigmoid": lambda v, m=1 / 6, n=0.5: np.clip(m * v + n, 0, 1),
    "hardswish": lambda v: v * np.clip(v / 6 + 0.5, 0, 1),
    "sigmoid": _sigmoid,
    "silu": lambda v: v * _sigmoid(v),
    "gelu": lambda v: v * (1 + _erf(v / math.sqrt(2))) / 2,
    "gelu_tanh": lambda v: v * (1 + np.tanh(math.sqrt(2 / math.pi) * (v + 0.044715 * v**3))) / 2,
    "mish": lambda v: v * np.tanh(np.logaddexp(0, v)),
    "softplus": lambda v: np.logaddexp(0, v),
    "softsign": lambda v: v / (1 + np.abs(v)),
    "neg": np.negative,
    "erf": _erf,
    "logical_not": lambda v: (v == 0).astype(float),
}
_IN_NUMPY = "abs square sqrt reciprocal exp log log2 floor ceil sign"
_IN_NUMPY += " sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
ACTIVATIONS |= {name: getattr(np, name) for name in _IN_NUMPY.split()}


def wide(a):
    return None if a is None else np.asarray(a, np.float64)


def activate(v, activation=None, residual=None):
    name, *parameters = (activation or "identity",) if not isinstance(activation, tuple) else activation
    return ACTIVATIONS[name](wide(v) + (0 if residual is None else wide(residual)), *parameters)


def _per_channel(values, rank):
    return wide(values).reshape(-1, *[1] * (rank - 2))


def _scatter(contribution, shape, inputs, window, stride, before, dilation):
    """Add `contribution(tap)` into an uncropped canvas, and cut the result out of it."""
    axes = list(zip(inputs, window, stride, before, dilation, shape[2:], strict=True))
    canvas = np.zeros((*shape[:2], *(max(i * s + k * d, b + o) for i, k, s, b, d, o in axes)))
    for tap in np.ndindex(*window):
        cells = [slice(t * d, t * d + i * s, s) for t, (i, _, s, _, d, _) in zip(tap, axes, strict=True)]
        canvas[(..., *cells)] += contribution(tap)
    return canvas[(..., *(slice(b, b + o) for _, _, _, b, _, o in axes))]


def conv_transpose(
    x, weight, bias, *, stride, before, size, dilation, groups, residual=None, activation=None
):
    x, weight = wide(x), wide(weight)
    batch, channels, *inputs = x.shape
    outputs = weight.shape[1] * groups
    grouped = x.reshape(batch, groups, channels // groups, math.prod(inputs))

    def contribution(tap):
        matrices = weight[(..., *tap)].reshape(groups, channels // groups, -1).swapaxes(1, 2)
        return (matrices @ grouped).reshape(batch, outputs, *inputs)

    y = _scatter(contribution, (batch, outputs, *size), inputs, weight.shape[2:], stride, before, dilation)
    return activate(y if bias is None else y + _per_channel(bias, x.ndim), activation, residual)


def avg_unpool(x, window, *, stride, padding, size, count_include_pad=True, divide=True, activation=None):
    x, divisor = wide(x), np.ones(())
    for inputs, width, step, (before, after), outputs in zip(
        x.shape[2:], window, stride, padding, size, strict=True
    ):
        cells = np.arange(inputs)[:, None] * step - before + np.arange(width)
        counted = cells < outputs + after if count_include_pad else (cells >= 0) & (cells < outputs)
        divisor = np.multiply.outer(divisor, counted.sum(1))
    shares = activate(x / divisor if divide else x, activation)
    before = [pair[0] for pair in padding]
    return _scatter(
        lambda _: shares, (*x.shape[:2], *size), x.shape[2:], window, stride, before, [1] * len(size)
    )


def group_stats(x, groups):
    grouped = wide(x).reshape(len(x), groups, -1)
    return grouped.mean(2), grouped.var(2)


def group_norm(x, groups, weight=None, bias=None, *, eps=1e-5, stats=None, residual=None, activation=None):
    mean, var = (wide(a)[..., None] for a in stats or group_stats(x, groups))
    y = ((wide(x).reshape(len(x), groups, -1) - mean) / np.sqrt(var + eps)).reshape(x.shape)
    y = y if weight is None else y * _per_channel(weight, x.ndim)
    return activate(y if bias is None else y + _per_channel(bias, x.ndim), activation, residual)


def lstm_project(x, weight, bias, lengths):
    """x is (B, T, D, I)."""
    y = np.zeros((*x.shape[:3], weight.shape[1]))
    for b, length in enumerate(lengths):
        y[b, :length] = np.einsum("tdi,dgi->tdg", wide(x[b, :length]), wide(weight))
        y[b, :length] += 0 if bias is None else wide(bias)
    return y


def lstm(
    projected,
    weight_hh,
    lengths,
    *,
    state,
    reverse,
    gates="ifgo",
    peephole=None,
    clip=None,
    input_forget=False,
):
    batch, steps, directions, rows = projected.shape
    y, (h, c) = np.zeros((batch, steps, directions, rows // 4)), (wide(a).copy() for a in state)
    eyes = (
        np.zeros((directions, 3, rows // 4))
        if peephole is None
        else wide(peephole).reshape(directions, 3, -1)
    )
    limit = clip or np.inf
    for b, d in np.ndindex(batch, directions):
        for t in range(lengths[b])[:: -1 if reverse[d] else 1]:
            z = dict(zip(gates, np.split(projected[b, t, d] + wide(weight_hh[d]) @ h[d, b], 4), strict=True))
            admit = _sigmoid(np.clip(z["i"] + eyes[d, 0] * c[d, b], -limit, limit))
            keep = _sigmoid(np.clip(z["f"] + eyes[d, 2] * c[d, b], -limit, limit))
            c[d, b] = (1 - admit if input_forget else keep) * c[d, b] + admit * np.tanh(
                np.clip(z["g"], -limit, limit)
            )
            show = _sigmoid(np.clip(z["o"] + eyes[d, 1] * c[d, b], -limit, limit))
            y[b, t, d] = h[d, b] = show * np.tanh(c[d, b])
    return y, (h, c)
