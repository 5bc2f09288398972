"""The code of elementwise stages: formulas, copies between layouts, padding and counting."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from lowtide.kernels.emit import formats
from lowtide.kernels.emit.formulas import store_result
from lowtide.kernels.emit.kernel import Kernel, Position, VectorSite
from lowtide.kernels.emit.walks import nest, sites, vector_nest
from lowtide.kernels.place.views import View
from lowtide.kernels.plan.formula import Formula
from lowtide.kernels.plan.maps import IotaPlan, MapPlan, PadPlan


def _store(kernel: Kernel, formula: Formula, site: VectorSite) -> None:
    output, source = formula.output, formula.operands.get(None)
    if isinstance(source, View) and source.stores_like(output):
        kernel.put_stored(output, site, kernel.get_stored(source, site))
    elif isinstance(source, View) and source.quant and output.quant and source.quant.scales == output.quant.scales:
        kernel.put_stored(output, site, formats.shifted(kernel.get_stored(source, site), source.quant, output.quant))
    else:
        store_result(kernel, formula, site)


def _emit(kernel: Kernel, formula: Formula, axes: Sequence[int], position: Position) -> None:
    for site in sites(kernel, formula.views, axes, position):
        _store(kernel, formula, site)


def _image_rows(kernel: Kernel, row_axis: int) -> Iterator[Position]:
    images, rows = kernel.span("images"), kernel.span("rows")
    for image in kernel.over(images):
        for row in kernel.over(rows):
            yield {(0,): image, (row_axis,): row}


def emit_map(kernel: Kernel, plan: MapPlan) -> None:
    formula, output, axis = plan.formula, plan.formula.output, plan.row_axis
    if axis is None:
        _emit(kernel, formula, output.order, {})
    elif plan.by_channels:
        _, _, channels = map(kernel.span, ("images", "rows", "channels"))  # all read once, outside the loops
        across = tuple(other for other in output.order if other not in (0, 1, axis))
        for row in _image_rows(kernel, axis):
            for column in kernel.loop(0, output.extent(across)):
                for channel, count in kernel.vector_tiles(output.shape[1], kernel.lanes, channels):
                    _store(kernel, formula, VectorSite({**row, across: column, (1,): channel}, 1, count))
    else:
        for row in _image_rows(kernel, axis):
            _emit(kernel, formula, [other for other in output.order if other not in (0, axis)], row)


def emit_iota(kernel: Kernel, plan: IotaPlan) -> None:
    for position, count in vector_nest(kernel, plan.loops, {}):
        first = kernel.integer(position[0,] + plan.start).splat(kernel.lanes)
        kernel.put(plan.output, VectorSite(position, 0, count), first + kernel.vector(range(kernel.lanes), "i64"))


def emit_pad(kernel: Kernel, plan: PadPlan) -> None:
    output, source, before, value, padded = plan.output, plan.source, plan.before, plan.value, plan.padded
    with np.errstate(over="ignore"):
        stored = output.quant.quantize(np.array(value)) if output.quant else np.array(value).astype(output.dtype)
    element = formats.stored_element(output.dtype)
    number = stored if element == "float" else stored.view(f"i{stored.itemsize}")
    filler = kernel.constant(number.item(), element, kernel.lanes)
    last = padded[-1]
    outer = list(output.order[: output.order.index(last)])

    def fill(view: View, position: Position) -> None:
        for site in sites(kernel, [view], [axis for axis in view.order if (axis,) not in position], position):
            kernel.put_stored(view, site, filler)

    def copy_row(position: Position) -> None:
        start, size = before[last], source.shape[last]
        for first, count in ((0, start), (start + size, output.shape[last] - start - size)):
            if count != 0:
                fill(output.sliced(last, first, count), position)
        inside = output.sliced(last, start, size)
        shift = sum(before[axis] * source.strides[axis] for axis in outer)
        aligned = replace(source, offset=source.offset - shift, shape=inside.shape)
        _emit(kernel, Formula.copy(inside, aligned), output.order[len(outer) :], position)

    def descend(position: Position) -> None:
        inside = kernel.constant(1, "i1")
        for axis in padded[:-1]:
            inside &= kernel.integer(position[axis,] - before[axis]).below_unsigned(kernel.integer(source.shape[axis]))
        with kernel.when(inside):
            copy_row(position)
        if padded[:-1]:
            with kernel.when(~inside):
                fill(output, position)

    for row in [{}] if plan.row_axis is None else _image_rows(kernel, plan.row_axis):
        for position, _ in nest(kernel, plan.loops, row):
            descend(position)
