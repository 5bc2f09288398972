"""Depthwise convolutions: a few pixels at a time, so that they share the loads of weights and of activations."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from lowtide.ir.types import INT8
from lowtide.kernels.ssa.values import SsaValue
from lowtide.micro.emit.filters import Columns, source_rows, stretches
from lowtide.micro.emit.formulas import Site, formula_views, strides_along
from lowtide.micro.emit.kernel import Kernel
from lowtide.micro.plan.formula import IntegerFormula
from lowtide.micro.plan.stages import CHANNEL, PIXEL, Depthwise, byte_strides

_MOST_TILE_TAPS = 100


def _tile(
    kernel: Kernel,
    plan: Depthwise,
    sites: Sequence[Site],
    lines: Sequence[SsaValue],
    weights: SsaValue,
    columns: Columns,
) -> None:
    isa, source, count = kernel.isa, plan.source, sites[0].count
    assert source.quant
    totals = [site.start() for site in sites]
    taps = list(enumerate(itertools.product(lines, range(plan.windows[1].size))))
    for first in range(0, len(taps), plan.together):
        for pixel, cells in enumerate(columns):
            factors = []
            for number, (line, tap) in taps[first : first + plan.together]:
                padded = plan.lanes if count > 1 else 1
                weight = isa.depthwise_operand(kernel, kernel.at(weights, number * plan.lanes), INT8, padded)
                if (cell := cells[tap]) is None:
                    factors.append((weight.like(source.quant.zero_point), weight))
                    continue
                pointer = kernel.at(line, cell * byte_strides(source)[PIXEL])
                factors.append((isa.depthwise_operand(kernel, pointer, source.dtype, count), weight))
            totals[pixel] = kernel.pinned(isa.depthwise_add(kernel, totals[pixel], factors, source.dtype))
    for site, total in zip(sites, totals, strict=True):
        site.finish(total)


def emit_depthwise(kernel: Kernel, plan: Depthwise) -> None:
    views, (rows, window) = formula_views(kernel), plan.windows
    along, across, pitch = strides_along(views, PIXEL), strides_along(views, CHANNEL), byte_strides(plan.source)[PIXEL]
    taps = rows.size * window.size
    is_short = isinstance(kernel.stage.formula, IntegerFormula)
    tile = min(kernel.isa.depthwise_pixels, max(_MOST_TILE_TAPS // taps, 1)) if is_short else 1
    pixel_steps = [window.stride * pitch] * rows.size + along
    channel_steps = [taps] + [plan.source.dtype.itemsize] * rows.size + across
    for batch, row in kernel.rows():
        lines = [kernel.at(line, -window.pad[0] * pitch) for line in source_rows(kernel, plan, batch, row)]
        starts = [*lines, *(kernel.row(view, batch, row) for view in views)]
        for first, tiles, columns in stretches(plan, views[0].sizes[PIXEL], tile):
            tile_steps = [step * tile for step in pixel_steps]
            for pixel in kernel.walk(tiles, kernel.moved(starts, pixel_steps, first), tile_steps):
                moving = [kernel.pointer(plan.weights), *pixel]
                for (weights, *pointers), count in kernel.cut(views[0].sizes[-1], plan.lanes, moving, channel_steps):
                    places = [kernel.moved(pointers[rows.size :], along, index) for index in range(len(columns))]
                    sites = [Site(kernel, place, count, across) for place in places]
                    _tile(kernel, plan, sites, pointers[: rows.size], weights, columns)
