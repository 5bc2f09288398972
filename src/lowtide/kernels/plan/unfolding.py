"""Gathering the terms of each of a product's rows, for a microkernel that cannot read them where they lie."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lowtide.ir.dims import static, usual
from lowtide.ir.memory import align, ceil_div
from lowtide.ir.ops import Order, replaced
from lowtide.kernels.machine.microkernel import Microkernel
from lowtide.kernels.place.views import View, dense
from lowtide.kernels.plan.products import Product
from lowtide.kernels.plan.stage import Access, Reach, Stage, WorkAxis
from lowtide.kernels.plan.walks import Run
from lowtide.kernels.processor import Processor

_COPY_CYCLES = 2  # for a vector
_TOLERATED_FILLING = 1.25  # of a product's steps, for the sake of copying less


@dataclass(frozen=True)
class UnfoldPlan:
    """`source` has the output's rows, and points at each one's first term. `depth` walks on from there.

    Each row of the output has `width` elements. A call does part of the `shared` axes, and all of the `inner` ones.
    """

    output: View
    source: View
    depth: Sequence[Run]
    width: int
    shared: Order
    inner: Order


def must_unfold(microkernel: Microkernel, run: int, *, is_even: bool) -> bool:
    has_tail = run % microkernel.depth != 0
    return (microkernel.needs_whole_steps and has_tail) or (microkernel.needs_even_rows and not is_even)


def shares_lines(microkernel: Microkernel, taps: int, terms: int) -> bool:
    """Whether to gather each line of the input once, for all the `taps` of a window that moves a line at a time."""
    steps = taps * ceil_div(terms // taps, microkernel.depth)
    return taps > 1 and steps <= _TOLERATED_FILLING * ceil_div(terms, microkernel.depth)


def unfold_cycles(rows: int, runs: int, run_bytes: int, processor: Processor) -> float:
    return rows * (runs * ceil_div(run_bytes, 4 * processor.isa.lanes) + 1) * _COPY_CYCLES


def _stage(product: Product, source: Access, processor: Processor) -> Stage:
    """Its output has each row's terms, then zeros up to a whole step."""
    left, axes, terms, run = product.left, product.row_axes, static(product.terms), static(product.depth[-1].length)
    width = align(terms, product.microkernel.depth)
    shape = replaced(left.shape, product.column_axis, width)
    output = dense(shape, left.dtype, left.quant, (*axes, product.column_axis))
    has_bands = len(axes) > 2 and axes[0] == 0
    shared, inner = (axes[:2], axes[2:]) if has_bands else (axes, ())
    return Stage(
        "unfold",
        UnfoldPlan(output, replace(left, shape=shape), product.depth, width, shared, inner),
        output,
        [WorkAxis.over("rows", output, shared)],
        [source],
        cycles=unfold_cycles(usual(output.extent(axes)), terms // run, run * left.dtype.itemsize, processor),
        row_axis=axes[1] if has_bands else None,
        lanes=processor.isa.lanes * 4 // left.dtype.itemsize,
    )


def _line_window(product: Product, source: Access) -> Reach | None:
    """The window that the outermost loop walks, if rows stay evenly spaced when its taps share their lines."""
    axes, taps = product.row_axes, product.depth[0]
    if len(axes) < 3 or product.left.shape[axes[0]] != 1 or len(product.depth) == 1:
        return None
    reach = source.following(axes[1])
    if not (isinstance(reach, Reach) and reach.stride == 1):
        return None
    walks_it = (taps.length - 1) * taps.stride == (reach.span - 1) * product.left.strides[reach.axis] != 0
    return reach if walks_it and shares_lines(product.microkernel, static(taps.length), static(product.terms)) else None


def unfolded(product: Product, source: Access, processor: Processor) -> tuple[Stage, Product, Access]:
    """The stage that gathers the terms, then the product and its source as they are after it."""
    left, gathered, window = product.left, product, _line_window(product, source)
    if window:
        lines = replaced(left.shape, window.axis, left.shape[window.axis] + window.span - 1)
        gathered = replace(product, left=replace(left, shape=lines), depth=product.depth[1:])
        source = replace(source, reaches=[replace(window, span=1) if it is window else it for it in source.reaches])
    stage = _stage(gathered, source, processor)
    terms, depth = stage.output, [Run(gathered.terms, 1)]
    if window:
        taps = static(product.depth[0].length)
        depth.insert(0, Run(taps, (window.span - 1) // (taps - 1) * terms.strides[window.axis]))
    left = replace(terms, shape=left.shape, strides=replaced(terms.strides, product.column_axis, 0))
    reaches = [window if window and window.axis == axis else Reach(axis, axis) for axis in product.row_axes]
    return stage, replace(product, left=left, depth=depth, taps={}), Access(terms, reaches)
