"""The ops whose stages take no formula, and the function that plans each."""

from __future__ import annotations

from collections.abc import Callable

from lowtide.ir import Node, ops
from lowtide.kernels.plan.context import Context
from lowtide.kernels.plan.updates import plan_put

UNFUSED_PLANNERS: dict[type[ops.Op], Callable[[Context, Node], None]] = {
    ops.Put: plan_put,
}
