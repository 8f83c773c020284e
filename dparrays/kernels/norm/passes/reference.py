"""The stages as plain loops, for `reference` kernels: a work item for each line."""

from __future__ import annotations

from .... import language as lang
from ....language import Kernel, NdItem
from ....planning.plan import Plan
from ...blocks.loops import iterate
from ...blocks.reduce import Values, combined, start
from ...blocks.work import moved
from . import Context, Images, Pass, Stages, Total, clear, visit
from .lines import Partials, element_at, store_partial, valid_pixels
from .totals import plan_total


def _kernel(step: Pass) -> Kernel:
    @lang.unrolled
    def run_line(images: Images, context: Context, partials: Partials, line: int) -> None:
        lines, reduction = context.lines, step.reduction
        sample, channel = lang.div_mod(line, lines.channels)
        terms = step.terms(context, step.of_group(context, line // lines.per_group), channel)

        def cell(pixel: int) -> Images:
            return moved(images, element_at(lines, sample, *lang.div_mod(channel, lines.per_group), pixel))

        def entry(pixel: int) -> Values:
            results = visit(step, cell(pixel), terms, context, 1)
            return reduction.include(start(reduction), results) if reduction else ()

        valid = valid_pixels(lines, sample)
        if reduction:
            store_partial(partials, line, 0, combined(reduction, valid, entry))
        else:
            iterate(0, valid, (), lambda _, pixel: entry(pixel))
            lang.repeat(valid, lines.pixels, lambda pixel: clear(step, cell(pixel), 1))

    @lang.kernel
    def run_lines(item: NdItem, images: Images, context: Context, partials: Partials, count: int) -> None:
        for line in range(item.get_global_id(0), count, item.get_global_range(0)):
            run_line(images, context, partials, line)

    return run_lines


def plan_stages(plan: Plan, stages: Stages, images: Images, context: Context) -> None:
    partials, count = None, context.lines.samples * context.lines.channels
    for stage in stages:
        if isinstance(stage, Total):
            plan_total(plan, stage, context, partials)
        else:
            own = Partials.of(plan, context.lines, 1, stage.reduction)
            plan.launch_items(_kernel(stage), count, images, context, own, sizes=count)
            partials = own if stage.reduction else partials
