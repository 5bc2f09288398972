"""The ops whose stages take no formula, and the function that plans each."""

from __future__ import annotations

from collections.abc import Callable

from lowtide.ir import Node, ops
from lowtide.kernels.place.operators import Butterflies, PutRows, TruePositions
from lowtide.kernels.plan.boxes import plan_roi_align, plan_suppress
from lowtide.kernels.plan.context import Context
from lowtide.kernels.plan.sequences import plan_arg_sort, plan_cumulate, plan_true_positions
from lowtide.kernels.plan.spectra import plan_butterflies
from lowtide.kernels.plan.updates import plan_put, plan_put_rows

UNFUSED_PLANNERS: dict[type[ops.Op], Callable[[Context, Node], None]] = {
    ops.ArgSort: plan_arg_sort,
    ops.Cumulate: plan_cumulate,
    ops.Put: plan_put,
    ops.RoiAlign: plan_roi_align,
    ops.Suppress: plan_suppress,
    Butterflies: plan_butterflies,
    PutRows: plan_put_rows,
    TruePositions: plan_true_positions,
}
