"""The stock kernels that resample an image: to another size, and at the points of a grid."""

from __future__ import annotations

import math

import numpy as np

from lowtide.ir import Node, Sampling, TensorType, ops
from lowtide.ir.dims import Dim, symbols_of, tabulate, upper_bound
from lowtide.ir.types import FLOAT32, INT64
from lowtide.targets.base import Refusal
from lowtide.targets.portable.plan import Plan, Slot

_MOST_LENGTHS = 1 << 20  # at which a scale factor is tried
_MOST_CENTRES = 1 << 20  # of an axis, whose last one float32 then cannot round past the end

# One call takes the place of the hundred that its decomposition makes.
KEPT = {"aten.grid_sampler_2d.default": lambda call: call.type.is_float and 0 not in call.shape}


def _factor(sampling: Sampling | None, length: Dim) -> float | None:
    """A scale factor from which the kernel works out this step and this size, whatever the length."""
    if not sampling:
        return 1.0
    symbols = list(dict.fromkeys(symbols_of(length) + symbols_of(sampling.outputs)))
    if not sampling.step or math.prod(symbol.high - symbol.low + 1 for symbol in symbols) > _MOST_LENGTHS:
        return None
    axes = np.ix_(*(np.arange(symbol.low, symbol.high + 1) for symbol in symbols))
    grid = {symbol.name: values for symbol, values in zip(symbols, axes, strict=True)}
    lengths, outputs = tabulate(length, grid), tabulate(sampling.outputs, grid)
    rough = 1 / sampling.step  # it may be one step off the model's own factor
    factors = (rough, math.nextafter(rough, 0), math.nextafter(rough, math.inf))
    return next((factor for factor in factors if np.all(np.floor(lengths * factor) == outputs)), None)


def _factors(node: Node, op: ops.Resize) -> list[float | None] | None:
    """None where the sizes say it all."""
    if not any(sampling and sampling.step for sampling in op.samplings):
        return None
    return list(map(_factor, op.samplings[2:], node.inputs[0].shape[2:]))


def _modes(op: ops.Resize) -> set[str]:
    return {sampling.mode for sampling in op.samplings if sampling}


def _is_exact_and_dynamic(node: Node, op: ops.Resize) -> bool:
    is_short = all(upper_bound(node.shape[axis]) <= _MOST_CENTRES for axis in op.axes)
    return _modes(op) == {"nearest_exact"} and is_short and not (node.type.is_static and node.inputs[0].type.is_static)


def _take_at_centres(plan: Plan, node: Node, op: ops.Resize) -> Slot:
    """There is no kernel for 'nearest-exact'. The last axis goes first, since its lookups are the dear ones."""
    x = plan.slot(node.inputs[0])
    for axis in reversed(op.axes):
        sampling, outputs = op.samplings[axis], node.shape[axis]
        step = (sampling and sampling.step) or plan.ratio(x.type.shape[axis], outputs)
        centres = plan.call("arange.start_out", 0.5, outputs, 1, out=TensorType((outputs,), FLOAT32))
        places = plan.call("mul.Scalar_out", centres, step, out=centres.type)
        cells = plan.call("_to_copy.out", places, False, None, out=TensorType((outputs,), INT64))
        result = x.type.with_shape(ops.replaced(x.type.shape, axis, outputs))
        x = plan.call("index_select.out", x, axis, cells, out=result)
    return x


def check_resize(node: Node, op: ops.Resize) -> Refusal | None:
    if _is_exact_and_dynamic(node, op):
        return None
    is_image = node.rank == 4 and min(op.axes, default=0) >= 2 and node.dtype == FLOAT32
    if is_image and _modes(op) in ({"nearest"}, {"linear"}, {"linear_corners"}) and all(_factors(node, op) or ()):
        return None
    return Refusal("the stock runtime resizes float32 images, by 'nearest' or 'bilinear'", "use one of those modes")


def resize(plan: Plan, node: Node, op: ops.Resize) -> Slot:
    if _is_exact_and_dynamic(node, op):
        return _take_at_centres(plan, node, op)
    (x,), (mode,), factors = node.inputs, _modes(op), _factors(node, op)
    sizes = None if factors else node.shape[2:]
    if mode == "nearest":
        return plan.call("upsample_nearest2d.vec_out", x, sizes, factors, out=node.type)
    return plan.call("upsample_bilinear2d.vec_out", x, sizes, mode == "linear_corners", factors, out=node.type)
