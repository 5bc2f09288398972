"""Which of a target's limits a pool or a reduction breaks."""

from __future__ import annotations

import math
from collections.abc import Iterator
from enum import Enum

from lowtide.ir import ops
from lowtide.ir.dims import upper_bound
from lowtide.ir.graph import Node
from lowtide.ir.types import INT32
from lowtide.ir.windows import Adaptive, Sliding
from lowtide.passes.lower import Refusal
from lowtide.passes.pooling import geometry
from lowtide.passes.pooling.limits import PoolLimits


class Obstacle(Enum):
    """A kind of broken limit, with what to change in the model."""

    INDICES = "drop return_indices, or pool in two dimensions with a fixed window"
    AXES = "pool the last two axes of an N, C, H, W tensor"
    BINS = "choose an output size that divides the input's"
    EMPTY = "use less padding"
    DILATION = "use a dilation of 1"
    QUANTIZED = "use a depthwise convolution"
    RESCALING = "give the pool's input and output the same quantization"
    DIVISOR = "drop divisor_override, and multiply afterwards"
    COUNTED = "set count_include_pad=False, or pad explicitly"
    PADDING = "pad explicitly"
    STRIDE = "use a smaller stride"
    SIZE = "use a smaller window"
    BATCH = "use a batch of 1"
    LENGTH = "pool a smaller tensor"
    KIND = "use a pool over a fixed size"
    CELLS = "reduce fewer cells at once"


Broken = tuple[Obstacle, str]


def check_pooling(node: Node, limits: PoolLimits) -> Refusal | None:
    """Why the target cannot run a pool, its indices or a reduction as it stands. Other operators pass."""
    broken = first_obstacle(node, limits)
    return Refusal(broken[1], broken[0].value) if broken else None


def first_obstacle(node: Node, limits: PoolLimits) -> Broken | None:
    if isinstance(node.op, ops.Reduce):
        return next(_reduction_obstacles(node, node.op, limits), None)
    if not isinstance(node.op, ops.Pool | ops.PoolIndices):
        return None
    broken = next(_pool_obstacles(node, limits), None)
    if isinstance(node.op, ops.PoolIndices):
        if not limits.indices:
            return Obstacle.INDICES, "a max pool gives no indices"
        if broken or node.op.axes != tuple(range(2, node.rank)):
            return Obstacle.INDICES, broken[1] if broken else "indices count over all spatial axes"
    return broken


def _pool_obstacles(node: Node, limits: PoolLimits) -> Iterator[Broken]:
    """In the order in which they are best removed. Each test may assume that those before it passed."""
    pool, (x,) = geometry.pool_of(node), node.inputs
    windows = geometry.active_windows(node)
    if node.rank - 2 not in limits.spatial_ranks or min(pool.axes, default=2) < 2:
        ranks = " or ".join(map(str, limits.spatial_ranks))
        yield (
            Obstacle.AXES,
            f"a pool reads N, C and {ranks} spatial axes, and this one reads axes {pool.axes} of {x.type}",
        )
    adaptive = [window for window in windows.values() if isinstance(window, Adaptive)]
    if adaptive and (pool.kind not in limits.adaptive or len(adaptive) < len(windows) or pool.divisor):
        yield Obstacle.BINS, f"there is no adaptive {pool.kind} pool like this one, with {adaptive[0].outputs} bins"
    sliding = geometry.sliding_windows(node)
    for axis, window in sliding.items():
        if window.dilation > 1 and not (pool.kind == "max" and limits.dilated_max):
            yield Obstacle.DILATION, f"a {pool.kind} pool has no dilation, and this one has {window.dilation}"
        if geometry.has_empty_window(window, x.shape[axis]):
            yield Obstacle.EMPTY, f"every window needs a cell, and {window} has one wholly in its padding"
    if pool.kind == "average":
        yield from _average_obstacles(node, list(sliding.values()), limits)
    elif isinstance(node.op, ops.Pool) and node.quant != x.quant:
        yield Obstacle.RESCALING, "a max pool keeps its input's quantization"
    if limits.torch_padding and not adaptive and not geometry.torch_arguments(node):
        yield Obstacle.PADDING, "a pool's padding is alike on both sides and at most half of the window"
    yield from _extent_obstacles(list(sliding.values()), limits)
    if pool.kind == "average" and not limits.batched_average and x.shape[0] != 1:
        yield Obstacle.BATCH, f"an average pool takes a batch of 1, and this one has {x.shape[0]}"
    if (longest := max(*x.type.max_sizes[1:], *node.type.max_sizes[1:])) > limits.max_length:
        yield Obstacle.LENGTH, f"a pool's axes are at most {limits.max_length} long, and this one has one of {longest}"


def _average_obstacles(node: Node, windows: list[Sliding], limits: PoolLimits) -> Iterator[Broken]:
    if node.quant and limits.quantized_average == "none":
        yield Obstacle.QUANTIZED, "there is no quantized average pool"
    if (divisor := geometry.pool_of(node).divisor) and not limits.divisor:
        yield Obstacle.DIVISOR, f"an average divides by its count of cells, and this one by {divisor}"
    if node.quant != node.inputs[0].quant and limits.quantized_average == "same scale":
        yield Obstacle.RESCALING, "an average pool keeps its input's quantization"
    if geometry.counts_padding(node):
        if not limits.counted_padding:
            yield Obstacle.COUNTED, "an average never counts padding, and this one does"
        if not limits.torch_padding and any(window.counted != window.pad for window in windows):
            yield Obstacle.COUNTED, "an average counts all of its padding or none, and this one counts a part"
    longest = max((window.size for window in windows), default=1)
    if longest > limits.max_padded_average and any(window.pad != (0, 0) for window in windows):
        limit = limits.max_padded_average
        yield Obstacle.PADDING, f"a padded average's window is at most {limit} long, and this one is {longest}"


def _extent_obstacles(windows: list[Sliding], limits: PoolLimits) -> Iterator[Broken]:
    for window in windows:
        if window.stride > limits.max_stride:
            yield Obstacle.STRIDE, f"a pool's stride is at most {limits.max_stride}, and this one is {window.stride}"
    for window in windows:
        if window.size > limits.max_size:
            yield Obstacle.SIZE, f"a pool's window is at most {limits.max_size} long, and this one is {window.size}"
    if (area := math.prod(window.size for window in windows)) > limits.max_area:
        yield Obstacle.SIZE, f"a pool's window has at most {limits.max_area} cells, and this one has {area}"


def _reduction_obstacles(node: Node, op: ops.Reduce, limits: PoolLimits) -> Iterator[Broken]:
    (x,) = node.inputs
    if op.kind not in limits.reductions:
        yield Obstacle.KIND, f"there is no reduction of the kind {op.kind}"
    cells = math.prod(upper_bound(x.shape[axis]) for axis in op.axes)
    if x.quant and x.dtype != INT32 and not op.selects and cells > limits.max_reduction:
        yield Obstacle.CELLS, f"a quantized sum has at most {limits.max_reduction} cells, and this one has {cells}"
