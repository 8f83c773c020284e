"""How CPU launches share their work among more cores than the machine has."""

from dataclasses import replace

import numpy as np
import pytest

from dparrays.backends import default_place
from dparrays.kernels.blocks.work import first_tasks, next_tasks, streaming_tasks
from dparrays.language import atomic_add, kernel
from dparrays.layout import Tensor
from dparrays.planning.plan import COUNTERS, Plan
from tests.support import DEVICE


@kernel
def visit(item, visits, tasks):
    start, stop = first_tasks(item, tasks)
    while start < stop:
        for task in range(start, stop):
            atomic_add(visits + task)
        start, stop = next_tasks(item, tasks, start)


@pytest.mark.skipif(bool(DEVICE), reason="it is about the CPU")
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
