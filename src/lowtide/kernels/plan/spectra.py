"""A short Fourier transform of each row, with vectors along the row.

The points lie as a matrix whose rows are vectors. Passes of butterflies transform its columns, each lane alone. Then
square blocks are transposed, and one more butterfly transforms its rows.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lowtide.ir import Node
from lowtide.ir.dims import usual
from lowtide.ir.fourier import roots_of_unity
from lowtide.ir.types import FLOAT32
from lowtide.kernels.place.operators import Butterflies
from lowtide.kernels.place.views import View, lookup_table
from lowtide.kernels.plan.context import Context
from lowtide.kernels.plan.stage import Access, Stage, in_step
from lowtide.kernels.plan.walks import Loop, loops_over, shared_loop

_DOUBLING_CYCLES = 3  # for a vector of points, each time that the length doubles


@dataclass(frozen=True)
class ButterfliesPlan:
    """The points are `height` vectors of `width` lanes. Each table has a row of real parts, and one of imaginary.

    `roots` has the roots of unity of `height`, `turns` a vector of factors for each transformed row of the matrix,
    and `mirrors` the factors that lead between a real signal's spectrum and that of its half as many complex points.
    """

    output: View
    x: View
    kind: str
    loops: Sequence[Loop]
    height: int
    width: int
    roots: View
    turns: View
    mirrors: View


def _table(values: np.ndarray) -> View:
    return lookup_table(np.stack([values.real.ravel(), values.imag.ravel()]).astype(FLOAT32))


def plan_butterflies(context: Context, node: Node) -> None:
    op, lanes, last = node.op, context.processor.isa.lanes, node.rank - 1
    assert isinstance(op, Butterflies)
    points, kind = op.points, op.transform.kind
    width = max(count for count in range(1, lanes + 1) if points % count == 0)
    height = points // width

    def tables() -> tuple[View, View, View]:
        halves = roots_of_unity(np.arange(points + lanes), 2 * points)
        return (
            _table(roots_of_unity(np.arange(height), height)),
            _table(roots_of_unity(np.outer(np.arange(height), np.arange(lanes)), points)),
            _table(1j * halves.conj() if kind == "to_real" else -0.5j * halves),
        )

    x = context.with_innermost(context.view(node.inputs[0]), [last])
    output, rows = context.allocate(node, range(node.rank)), range(node.rank - 2)
    loops = loops_over(rows, [output, x])
    plan = ButterfliesPlan(output, x, kind, loops, height, width, *context.once((op,), tables))
    cycles = usual(x.extent(rows)) * height * math.log2(points) * _DOUBLING_CYCLES
    context.add(Stage("fourier", plan, output, shared_loop(loops), [Access(x, in_step(rows))], cycles))
