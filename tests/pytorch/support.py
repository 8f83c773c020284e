import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import DEVICE

TORCH_DEVICE = DEVICE if (DEVICE or "").startswith("cuda") else "cpu"


def leaves(*shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(s, generator=generator, dtype=dtype).to(TORCH_DEVICE).requires_grad_() for s in shapes
    ]


def flat(results):
    """The tensors of a nested result, those of a packed sequence included."""
    return [t for t in torch.utils._pytree.tree_leaves(results) if t is not None]


def with_gradients(results, inputs):
    results = flat(results)
    loss = sum(result.sin().sum() for result in results if result.requires_grad)
    return [*results, *torch.autograd.grad(loss, inputs)]


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "dparrays":
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


def ops_run_by(call, *arguments):
    """The names of our custom ops that the call runs."""
    with Recorder() as recorder:
        call(*arguments)
    return [op.__name__.split(".")[0] for op, _ in recorder.calls]
