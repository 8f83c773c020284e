"""How CPU launches share their work among more cores than the machine has."""

from dataclasses import replace

import numpy as np
import pytest

import dparrays as dpa
from dparrays.backends import default_place
from dparrays.kernels.blocks import work
from dparrays.kernels.blocks.gemm.cpu import sharing
from dparrays.kernels.blocks.work import first_tasks, next_tasks, streaming_tasks
from dparrays.language import atomic_add, kernel
from dparrays.layout import Tensor
from dparrays.planning.plan import COUNTERS, Plan, ceil_div
from tests.graph import test_random_graphs, test_random_nests
from tests.ops import test_linear, test_matmul, test_rows
from tests.ops.autograd import seeds
from tests.ops.test_fast_convolution import on_cpu, plain_sums, plan_of  # noqa: F401
from tests.support import assert_close, normal, viewed


@kernel
def visit(item, visits, tasks):
    start, stop = first_tasks(item, tasks)
    while start < stop:
        for task in range(start, stop):
            atomic_add(visits + task)
        start, stop = next_tasks(item, tasks, start)


@on_cpu
@pytest.mark.parametrize("cores", [1, 2, 3, 7, 64])
def test_every_task_is_claimed_once(cores):
    place = default_place()
    for count in (1, 2, 5, 63, 64, 65, 1000):
        for elements in (None, 10, 100_000, 10**8):
            plan = Plan(replace(place.info, compute_units=cores), "float32")
            tasks = streaming_tasks(plan, count, elements) if elements else plan.tasks(count)
            plan.launch_workers(visit, tasks, Tensor("visits", "int32", (count,), (1,)), sizes=tasks)
            (launch,) = plan.launches
            visits, counters = np.zeros(count + 8, np.int32), np.zeros(plan.counter_count, np.int32)
            slots = [(int(tensor.buffer == COUNTERS), 0) for tensor in launch.tensors]
            place.bind([(launch, slots)])([visits.ctypes.data, counters.ctypes.data if counters.size else 0])
            assert visits.tolist() == [1] * count + [0] * 8
            assert launch.tasks == count
            assert not counters.size or (cores > 1 and elements != 10)


@on_cpu
@pytest.mark.parametrize(("rows", "workers"), [(32, 1), (512, 2)])
def test_only_work_that_pays_for_it_takes_a_second_core(rows, workers, pretend, plan_of):  # noqa: F811
    pretend(compute_units=2, vector_bytes=64)
    x, weight = np.zeros((rows, 128), "float32"), dpa.freeze(np.zeros((64, 128), "float32"))
    for plan in plan_of(dpa.linear, x, weight), plan_of(dpa.activate, x, "relu"):
        assert [launch.groups for launch in plan.launches] == [workers]


@on_cpu
@seeds("first", more=12)
def test_small_random_calls_on_several_cores(seed, view, dtype, pretend, monkeypatch):
    """Left alone, calls of these sizes stay on one core."""
    pretend(compute_units=6)
    for module, names in (sharing, "_WAKING _LEAST_SHARE"), (work, "_WAKING_ELEMENTS _FEWEST_ELEMENTS"):
        for name in names.split():
            monkeypatch.setattr(module, name, 1)
    for module in test_linear, test_rows:
        module.test_every_kernel_matches_pytorch(seed, view, dtype)
    test_matmul.test_random_batches_and_strides()
    test_random_nests.test_a_random_program_gives_numpys_values(seed)
    test_random_graphs.test_a_random_function_matches_numpy(seed + 1)


def image(shape):
    return np.zeros((shape[0], *shape[2:], shape[1]), "float32").transpose(0, 3, 1, 2)


LAYERS = [  # inputs, outputs, window, stride, side: of ResNet-50 and a U-Net, and BERT's products as pixels
    (64, 64, 3, 1, 56),
    (128, 128, 3, 2, 56),
    (256, 256, 3, 1, 14),
    (512, 512, 3, 1, 7),
    (512, 512, 3, 2, 14),
    (1024, 256, 1, 1, 14),
    (2048, 512, 1, 1, 7),
    (1024, 2048, 1, 2, 14),
    (32, 32, 3, 1, 256),
    (3072, 768, 1, 1, 11),
]


@on_cpu
@pytest.mark.parametrize("vector_bytes", [32, 64])
@pytest.mark.parametrize(("cores", "least"), [(16, 0.85), (64, 0.7)])
def test_layers_at_batch_one_fill_the_cores(cores, least, vector_bytes, pretend, plan_of):  # noqa: F811
    pretend(compute_units=cores, vector_bytes=vector_bytes, cache_bytes=vector_bytes << 14)
    for inputs, outputs, window, stride, side in LAYERS:
        weight = dpa.freeze(np.zeros((outputs, inputs, window, window), "float32"))
        plan = plan_of(dpa.conv, image((1, inputs, side, side)), weight, stride=stride, padding=window // 2)
        (launch,) = plan.launches
        assert launch.tasks / (cores * ceil_div(launch.tasks, launch.groups)) >= least, weight.shape


@on_cpu
def test_cores_share_out_a_large_weight_and_do_not_each_read_all_of_it(pretend, plan_of):  # noqa: F811
    pretend(compute_units=16, vector_bytes=64, cache_bytes=1 << 20)
    x, weight = np.zeros((100, 768), "float32"), dpa.freeze(np.zeros((3072, 768), "float32"))
    (launch,) = plan_of(dpa.linear, x, weight).launches
    assert launch.tasks == launch.sizes.b.panels.shape[1]


@on_cpu
@pytest.mark.parametrize(("window", "precision"), [(1, "float32"), (3, "float32"), (3, "direct")])
def test_the_narrow_panels_and_small_tiles_of_many_cores(window, precision, pretend):
    pretend(compute_units=64)
    rng = np.random.default_rng(0)
    x, weight = normal(rng, (1, 448, 7, 9)), normal(rng, (128, 448, window, window))
    arguments, options = (viewed(x, "last"), dpa.freeze(weight)), {"padding": window // 2}
    assert_close(dpa.conv(*arguments, **options, precision=precision), plain_sums(x, weight, **options))
    grad = normal(rng, (1, 128, 7, 9))
    found = dpa.conv_backward(
        viewed(grad, "last"), *arguments, **options, precision=precision, wrt=("weight",)
    )
    assert_close(found.weight, plain_sums(x, weight, grad, **options)[1])


@on_cpu
@pytest.mark.parametrize("layer", LAYERS[:7], ids=str)
def test_neighbouring_sizes_share_a_kernel_and_their_packing(layer, pretend, plan_of):  # noqa: F811
    pretend(compute_units=2, vector_bytes=64, cache_bytes=1 << 20)
    inputs, outputs, window, stride, side = layer
    weight = dpa.freeze(np.zeros((outputs, inputs, window, window), "float32"))
    plans = [
        plan_of(dpa.conv, image((1, inputs, n, n)), weight, stride=stride, padding=window // 2)
        for n in range(side * 9 // 10 + 1, side * 9 // 8 + 2)
    ]
    assert len({plan.launches[0].signature for plan in plans}) == 1
    assert len({id(plan.packings[0]) for plan in plans}) <= 2  # the same objects: they were planned once
