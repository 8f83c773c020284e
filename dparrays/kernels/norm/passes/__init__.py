"""How each device runs group norm's stages.

A `Pass` applies a function to every element of the images. It stores the results, or reduces them to a
partial result for each piece of each line (one channel of one sample). A `Total` combines the last partials
by group or by channel.

    lines, totals   the images' geometry and the partials; combining those
    reference       a work item for each line
    cpu*            one kernel, in which a worker takes a group or a sample through all stages
    gpu*            a launch for each stage, or one that keeps groups in registers or in cache
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from .... import language as lang
from ....language import Vec
from ...blocks.reduce import Reduction, Values

Images = Any  # a `tables.Images`, of pointers or of the elements at them
Context = Any  # a `tables.Tables`


class Pass(NamedTuple):
    """A function of the images' elements, and of terms that are the same along a line."""

    of_group: Callable[[Context, int], Any]  # what the terms need to know of a group of the batch
    terms: Callable[[Context, Any, int], Values]  # from that, for a channel
    term_count: int
    apply: Callable[[Images, Values, Context], Values]  # the elements are named as the images are
    inputs: int = 1  # how many images it reads
    writes: tuple[str, ...] = ()  # the images that its first results are stored in
    reduction: Any = None
    by_group: bool = False  # if set, it need not tell a group's lines apart


class Total(NamedTuple):
    reduction: Reduction
    record: Callable[[Context, int, Values], None]  # of a group of the batch, or of a channel
    weight: Callable[[Context, int], Vec] | None = None  # of a channel's sums in a group's
    by_channel: bool = False


Stages = tuple[Pass | Total, ...]


def read(images: Images, lanes: int, count: int | None = None) -> Images:
    """The compiler drops the loads that a pass does not use."""
    return images._make(lang.load(image, lanes, count) for image in images)


@lang.unrolled
def results_at(
    step: Pass, images: Images, terms: Values, context: Context, lanes: int, count: int | None = None
) -> Values:
    return step.apply(read(images, lanes, count), terms, context)


@lang.unrolled
def write(step: Pass, results: Values, images: Images, count: int | None = None) -> Values:
    for name, result in zip(step.writes, results, strict=False):
        lang.store(getattr(images, name), result, count)
    return results


@lang.unrolled
def visit(
    step: Pass, images: Images, terms: Values, context: Context, lanes: int, count: int | None = None
) -> Values:
    """Apply a pass to a vector of elements, or to its first `count` lanes."""
    return write(step, results_at(step, images, terms, context, lanes, count), images, count)


@lang.unrolled
def clear(step: Pass, images: Images, lanes: int, count: int | None = None) -> None:
    write(step, (lang.splat(0.0, lanes),) * len(step.writes), images, count)
