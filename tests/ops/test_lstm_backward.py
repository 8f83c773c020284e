import numpy as np
import pytest
import torch

import dparrays as dpa
from tests.ops.test_lstm import Case, swap
from tests.support import DRAWS, FULL, TOLERANCES, error, kernels_for, normal, on_device, viewed

CASES = [  # with whether the layer projects its own input
    (Case(2, "float32", "padded", time_major=True, cell=(("gates", "iofg"), ("peephole", True))), True),
    (Case(2, "float32", "first", reverse=(True, False), cell=(("clip", 1.5), ("input_forget", True))), False),
]
if FULL:
    CASES += [(Case(2, dtype, "first", separate=True), True) for dtype in ("float16", "float32", "float64")]


def unrolled_lstm(leaves, lengths, reverse, gates="ifgo", clip=None, input_forget=False):
    """Step by step in PyTorch, for autograd. x is (B, T, I) or (B, T, D, I)."""
    x, ys, last = leaves["x"], [], []
    for d, backwards in enumerate(reverse[: len(leaves["weight_hh"])]):
        h, c, y = leaves["h"][d], leaves["c"][d], {}
        eye_i, eye_o, eye_f = leaves["peephole"][d].chunk(3) if "peephole" in leaves else (0, 0, 0)
        for t in range(x.shape[1])[:: -1 if backwards else 1]:
            z = x[:, t, d] if x.ndim == 4 else x[:, t]
            z = z @ leaves["weight_ih"][d].T if "weight_ih" in leaves else z
            z = dict(
                zip(gates, (z + h @ leaves["weight_hh"][d].T + leaves["bias"][d]).chunk(4, 1), strict=True)
            )
            i, f, g = (
                v.clamp(-(clip or 1e9), clip or 1e9) for v in (z["i"] + eye_i * c, z["f"] + eye_f * c, z["g"])
            )
            new_c = (1 - i.sigmoid() if input_forget else f.sigmoid()) * c + i.sigmoid() * g.tanh()
            new_h = (z["o"] + eye_o * new_c).clamp(-(clip or 1e9), clip or 1e9).sigmoid() * new_c.tanh()
            running = torch.tensor(t < lengths)[:, None]
            h, c, y[t] = torch.where(running, new_h, h), torch.where(running, new_c, c), new_h * running
        ys.append(torch.stack([y[t] for t in sorted(y)], 1))
        last.append((h, c))
    return torch.stack(ys, 2), *map(torch.stack, zip(*last, strict=True))


@pytest.mark.parametrize(("case", "projects"), CASES, ids=str)
def test_every_kernel_matches_autograd(case, projects):
    rng, options, d = np.random.default_rng(1), dict(case.cell), case.directions
    peephole = options.pop("peephole", False)
    for _ in range(DRAWS):
        batch, steps, inputs, hidden = rng.integers(1, [20, 9, 40, 40])
        inputs, lengths = inputs if projects else 4 * hidden, rng.integers(0, steps + 1, batch)
        shapes = {"x": (batch, steps, *[d] * case.separate, inputs), "weight_hh": (d, 4 * hidden, hidden)}
        shapes |= {"bias": (d, 4 * hidden), "h": (d, batch, hidden), "c": (d, batch, hidden)}
        shapes |= {"weight_ih": (d, 4 * hidden, inputs)} if projects else {}
        shapes |= {"peephole": (d, 3 * hidden)} if peephole else {}
        arrays = {
            n: normal(rng, s, case.dtype, s[-1] ** -0.5 if "weight" in n else 1) for n, s in shapes.items()
        }
        leaves = {
            name: torch.tensor(a, dtype=torch.float64, requires_grad=True) for name, a in arrays.items()
        }
        outputs = unrolled_lstm(leaves, lengths, case.reverse, **options)
        grad, *grad_state = (normal(rng, output.shape, case.dtype) for output in outputs)
        torch.autograd.backward(outputs, [torch.tensor(g).double() for g in (grad, *grad_state)])
        for sequences in arrays["x"], grad:
            sequences[np.arange(steps) >= lengths[:, None]] = np.nan
        given = {n: viewed(swap(a, case) if n == "x" else a, case.view) for n, a in arrays.items()}
        given = {"weight_ih": None, "state": (given.pop("h"), given.pop("c")), "lengths": lengths} | given
        given |= options | {"reverse": case.reverse, "time_major": case.time_major}
        grad = viewed(swap(grad, case), case.view)
        for name in kernels_for(dpa.lstm_backward, grad, **given):
            with dpa.use_kernel(name.split("_")[0]):
                for saved in None, dpa.lstm(**given, return_saved=True)[2]:
                    found = vars(dpa.lstm_backward(grad, **given, grad_state=grad_state, saved=saved))
                    found = found | {
                        "x": swap(found["x"], case),
                        "h": found["state"][0],
                        "c": found["state"][1],
                    }
                    for argument, leaf in leaves.items():
                        assert error(found[argument], leaf.grad) <= 5 * TOLERANCES[case.dtype], (
                            name,
                            argument,
                        )


def test_absent_gradients_count_as_zero_and_wrt_chooses():
    rng = np.random.default_rng(2)
    x, weight, last = on_device(normal(rng, (3, 4, 8))), normal(rng, (32, 8)), normal(rng, (3, 8))
    zeros = np.zeros((3, 4, 8), "float32")
    sparse = dpa.lstm_backward(None, x, weight, weight, grad_state=(last, None), wrt=("weight_hh", "state"))
    full = dpa.lstm_backward(zeros, x, weight, weight, grad_state=(last, 0 * last))
    assert sparse.x is sparse.weight_ih is sparse.state is full.bias is None
    assert dpa.asnumpy(full.weight_hh).any()
    np.testing.assert_array_equal(dpa.asnumpy(sparse.weight_hh), dpa.asnumpy(full.weight_hh))
