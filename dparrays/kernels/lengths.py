"""The check of lengths that only the device sees. It reads all 64 bits, as a GPU's others may not."""

from __future__ import annotations

from .. import language as lang
from ..language import NdItem, Pointer
from ..language.complaints import Complaint
from ..layout import Tensor
from ..planning.plan import Plan


@lang.kernel
def check_lengths(item: NdItem, lengths: Pointer, complaint: Complaint, sizes: tuple[int, int, int]) -> None:
    count, stride, steps = sizes
    for index in range(item.get_global_id(0), count, item.get_global_range(0)):
        complaint.unless(lang.inside(lengths[index * stride], steps + 1), lengths[index * stride])


def plan_length_check(plan: Plan, lengths: Tensor, steps: int, counted: str) -> None:
    sizes = lengths.size, lengths.strides[0], steps
    complaint = Complaint(f"lengths must lie between 0 and the {counted}")
    plan.launch_items(check_lengths, lengths.size, lengths, complaint, sizes=sizes)
