"""The stages as plain loops, for `reference` kernels: a work item for each line or element."""

from __future__ import annotations

from .... import language as lang
from ....language import Kernel, NdItem
from ....planning.plan import Plan
from ...blocks.reduce import Reduction, Values, combined, start
from ...blocks.work import moved
from . import Context, Images, Pass, Stages, Total, clear, visit
from .lines import Lines, Partials, element_at, store_partial, valid_pixels
from .totals import plan_total


def _reducing_kernel(step: Pass) -> Kernel:
    @lang.unrolled
    def reduce_line(images: Images, context: Context, partials: Partials, lines: Lines, line: int) -> None:
        sample, channel = lang.div_mod(line, lines.channels)
        terms = step.terms(context, step.of_group(context, line // lines.per_group), channel)

        def entry(pixel: int) -> Values:
            cell = moved(images, element_at(lines, sample, *lang.div_mod(channel, lines.per_group), pixel))
            return reduction.include(start(reduction), visit(step, cell, terms, context, 1))

        store_partial(partials, line, 0, combined(reduction, valid_pixels(lines, sample), entry))

    @lang.kernel
    def reduce_lines(
        item: NdItem, images: Images, context: Context, partials: Partials, lines: Lines
    ) -> None:
        for line in range(item.get_global_id(0), lines.samples * lines.channels, item.get_global_range(0)):
            reduce_line(images, context, partials, lines, line)

    reduction: Reduction = step.reduction
    return reduce_lines


def _writing_kernel(step: Pass) -> Kernel:
    of_group, terms_of = step.of_group, step.terms

    @lang.kernel
    def write_elements(item: NdItem, images: Images, context: Context, lines: Lines) -> None:
        size = lines.samples * lines.channels * lines.pixels
        for index in range(item.get_global_id(0), size, item.get_global_range(0)):
            sample, channel, pixel = lang.unravel(index, (lines.samples, lines.channels, lines.pixels))
            group, within = lang.div_mod(channel, lines.per_group)
            cell = moved(images, element_at(lines, sample, group, within, pixel))
            if pixel < valid_pixels(lines, sample):
                known = of_group(context, sample * lines.groups + group)
                visit(step, cell, terms_of(context, known, channel), context, 1)
            else:
                clear(step, cell, 1)

    return write_elements


def plan_stages(plan: Plan, stages: Stages, images: Images, context: Context) -> None:
    lines, partials = context.lines, None
    for stage in stages:
        if isinstance(stage, Total):
            plan_total(plan, stage, context, partials)
        elif stage.reduction:
            partials, count = Partials.of(plan, lines, 1, stage.reduction), lines.samples * lines.channels
            plan.launch_items(_reducing_kernel(stage), count, images, context, partials, sizes=lines)
        else:
            plan.launch_items(_writing_kernel(stage), images[0].size, images, context, sizes=lines)
