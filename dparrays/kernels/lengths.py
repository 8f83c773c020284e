"""The check of lengths that only the device sees. It reads all 64 bits, as a GPU's others may not."""

from __future__ import annotations

from .. import language as lang
from ..language import NdItem, Pointer
from ..language.complaints import Complaint
from ..layout import Tensor
from ..planning.plan import Plan

_OUT_OF_RANGE = Complaint("lengths must lie between 0 and the steps of x")


@lang.kernel
def check_lengths(item: NdItem, lengths: Pointer, complaint: Complaint, sizes: tuple[int, int, int]) -> None:
    count, stride, steps = sizes
    for index in range(item.get_global_id(0), count, item.get_global_range(0)):
        complaint.unless(lang.inside(lengths[index * stride], steps + 1), lengths[index * stride])


def plan_length_check(plan: Plan, lengths: Tensor, steps: int) -> None:
    sizes = lengths.size, lengths.strides[0], steps
    plan.launch_items(check_lengths, lengths.size, lengths, _OUT_OF_RANGE, sizes=sizes)
