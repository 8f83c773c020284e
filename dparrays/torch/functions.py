"""The functions with autograd. Their arguments, shapes and gradients come from the declarations in `ops/`."""

from __future__ import annotations

import torch

from ..ops.batch_norm import BATCH_NORM
from ..ops.convolution import CONV, CONV_TRANSPOSE
from ..ops.declaration import Named
from ..ops.group_norm import GROUP_NORM
from ..ops.layer_norm import LAYER_NORM, RMS_NORM
from ..ops.linear import LINEAR
from ..ops.lstm import LSTM
from ..ops.matmul import MATMUL
from ..ops.max_pool import MAX_POOL
from ..ops.max_unpool import MAX_UNPOOL
from ..ops.pooling import AVG_POOL, AVG_UNPOOL
from ..ops.resize import RESIZE
from ..ops.softmax import LOG_SOFTMAX, SOFTMAX
from .custom import CustomOp
from .twins import twin

conv_transpose = twin(
    CONV_TRANSPOSE,
    """`dparrays.conv_transpose` with autograd.

    >>> import torch, dparrays.torch
    >>> x, weight = torch.tensor([[[1.0, 2.0]]]), torch.tensor([[[3.0, 4.0]]], requires_grad=True)
    >>> dparrays.torch.conv_transpose(x, weight, stride=2).sum().backward()
    >>> weight.grad
    tensor([[[3., 3.]]])
    """,
)

conv = twin(
    CONV,
    """`dparrays.conv` with autograd.

    >>> import torch, dparrays.torch
    >>> x = torch.tensor([[[1.0, 2.0, 3.0]]], requires_grad=True)
    >>> dparrays.torch.conv(x, torch.tensor([[[1.0, 10.0]]])).sum().backward()
    >>> x.grad
    tensor([[[ 1., 11., 10.]]])
    """,
)

group_norm = twin(
    GROUP_NORM,
    """`dparrays.group_norm` with autograd. No gradient flows into `stats`, or out of returned statistics.

    >>> import torch, dparrays.torch
    >>> x, bias = torch.tensor([[1.0, 3.0, 9.0, 2.0]]), torch.zeros(4, requires_grad=True)
    >>> dparrays.torch.group_norm(x, 2, None, bias, activation="relu").sum().backward()
    >>> bias.grad
    tensor([0., 1., 1., 0.])
    """,
    CustomOp(GROUP_NORM, without=("dtype", "out_scale")),
)

batch_norm = twin(
    BATCH_NORM,
    """`dparrays.batch_norm` with autograd. No gradient flows into `stats`, or out of returned statistics.

    >>> import torch, dparrays.torch
    >>> x, bias = torch.tensor([[1.0], [3.0]]), torch.zeros(1, requires_grad=True)
    >>> dparrays.torch.batch_norm(x, None, bias, activation="relu").sum().backward()
    >>> bias.grad
    tensor([1.])
    """,
)

layer_norm = twin(
    LAYER_NORM,
    """`dparrays.layer_norm` with autograd.

    >>> import torch, dparrays.torch
    >>> weight = torch.ones(2, requires_grad=True)
    >>> dparrays.torch.layer_norm(torch.tensor([1.0, 3.0]), weight, eps=0).sum().backward()
    >>> weight.grad
    tensor([-1.,  1.])
    """,
)

rms_norm = twin(
    RMS_NORM,
    """`dparrays.rms_norm` with autograd.

    >>> import torch, dparrays.torch
    >>> weight = torch.ones(2, requires_grad=True)
    >>> dparrays.torch.rms_norm(torch.tensor([1.0, 7.0]), weight).sum().backward()
    >>> weight.grad
    tensor([0.2000, 1.4000])
    """,
)

softmax = twin(
    SOFTMAX,
    """`dparrays.softmax` with autograd.

    >>> import torch, dparrays.torch
    >>> x = torch.zeros(2, requires_grad=True)
    >>> dparrays.torch.softmax(x)[0].backward()
    >>> x.grad
    tensor([ 0.2500, -0.2500])
    """,
    CustomOp(SOFTMAX, saves_x=False),
)

log_softmax = twin(
    LOG_SOFTMAX,
    """`dparrays.log_softmax` with autograd.

    >>> import torch, dparrays.torch
    >>> x = torch.zeros(2, requires_grad=True)
    >>> dparrays.torch.log_softmax(x)[0].backward()
    >>> x.grad
    tensor([ 0.5000, -0.5000])
    """,
    CustomOp(LOG_SOFTMAX, saves_x=False),
)

max_pool = twin(
    MAX_POOL,
    """`dparrays.max_pool` with autograd.

    >>> import torch, dparrays.torch
    >>> x = torch.tensor([[[1.0, 8.0, 3.0, 3.0]]], requires_grad=True)
    >>> dparrays.torch.max_pool(x, 2).sum().backward()
    >>> x.grad
    tensor([[[0., 1., 1., 0.]]])
    """,
    CustomOp(MAX_POOL, saves_x="winners"),
)

avg_pool = twin(
    AVG_POOL,
    """`dparrays.avg_pool` with autograd.

    >>> import torch, dparrays.torch
    >>> x = torch.tensor([[[1.0, 3.0, 8.0]]], requires_grad=True)
    >>> dparrays.torch.avg_pool(x, 2, ceil_mode=True).sum().backward()
    >>> x.grad
    tensor([[[0.5000, 0.5000, 1.0000]]])
    """,
)

avg_unpool = twin(
    AVG_UNPOOL,
    """`dparrays.avg_unpool` with autograd.

    >>> import torch, dparrays.torch
    >>> x = torch.tensor([[[2.0, 6.0]]], requires_grad=True)
    >>> dparrays.torch.avg_unpool(x, 2, divide=False).sum().backward()
    >>> x.grad
    tensor([[[2., 2.]]])
    """,
)

max_unpool = twin(
    MAX_UNPOOL,
    """`dparrays.max_unpool` with autograd.

    >>> import torch, dparrays.torch
    >>> x = torch.tensor([[[8.0, 3.0]]], requires_grad=True)
    >>> dparrays.torch.max_unpool(x, [[[1, 1]]], 2).sum().backward()
    >>> x.grad
    tensor([[[0., 1.]]])
    """,
)

resize = twin(
    RESIZE,
    """`dparrays.resize` with autograd.

    >>> import torch, dparrays.torch
    >>> x = torch.tensor([[[2.0, 6.0]]], requires_grad=True)
    >>> dparrays.torch.resize(x, 3).sum().backward()
    >>> x.grad
    tensor([[[2., 1.]]])
    """,
    CustomOp(RESIZE, saves_x=False),
)

linear = twin(
    LINEAR,
    """`dparrays.linear` with autograd.

    >>> import torch, dparrays.torch
    >>> x = torch.tensor([2.0, 6.0], requires_grad=True)
    >>> dparrays.torch.linear(x, torch.tensor([[1.0, 10.0]])).sum().backward()
    >>> x.grad
    tensor([ 1., 10.])
    """,
)

matmul = twin(
    MATMUL,
    """`dparrays.matmul` with autograd.

    >>> import torch, dparrays.torch
    >>> b = torch.ones(2, 1, requires_grad=True)
    >>> dparrays.torch.matmul(torch.tensor([[[1.0, 2.0]], [[3.0, 4.0]]]), b).sum().backward()
    >>> b.grad.ravel()
    tensor([4., 6.])
    """,
)


def _clear_unused_steps(results: Named, operands: Named) -> None:
    record, lengths = results.get("record"), operands["lengths"]
    if record is not None and lengths is not None:
        unused = torch.arange(record.shape[1], device=record.device) >= lengths.to(record.device)[:, None]
        record.masked_fill_(unused[..., None, None, None], 0)


lstm = twin(
    LSTM,
    """`dparrays.lstm` with autograd.

    >>> import torch, dparrays.torch
    >>> x, weight = torch.zeros(1, 2, 1, requires_grad=True), torch.ones(4, 1)
    >>> y, (h, c) = dparrays.torch.lstm(x, weight, weight, lengths=[1])
    >>> y.sum().backward()
    >>> x.grad.ravel()
    tensor([0.2500, 0.0000])
    """,
    CustomOp(LSTM, without=("return_saved",), settle=_clear_unused_steps),
)
