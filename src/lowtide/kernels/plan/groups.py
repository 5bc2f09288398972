"""From a graph to a list of stages."""

from __future__ import annotations

from dataclasses import replace

from lowtide.errors import UnsupportedError
from lowtide.ir import Graph, Node, Sliding, ops
from lowtide.ir.control import Control
from lowtide.ir.dims import upper_bound, usual
from lowtide.ir.types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from lowtide.kernels.abi import Region
from lowtide.kernels.place.attention import Attention, fuse_attention
from lowtide.kernels.place.fusion import Group, fuse
from lowtide.kernels.place.operators import choose_operator_kernels
from lowtide.kernels.place.placer import concat_parts, same_place
from lowtide.kernels.place.rewrites import reduce_to_kernels
from lowtide.kernels.place.state import updates_in_place
from lowtide.kernels.place.views import View, dense
from lowtide.kernels.plan import pooling, reductions, rows
from lowtide.kernels.plan.attention import plan_attention
from lowtide.kernels.plan.context import Context
from lowtide.kernels.plan.control import plan_control
from lowtide.kernels.plan.formula import Formula
from lowtide.kernels.plan.layers import plan_conv, plan_linear, plan_matmul
from lowtide.kernels.plan.maps import iota_stage, map_stage, pad_stage
from lowtide.kernels.plan.packed.stages import plan_packed
from lowtide.kernels.plan.stage import Stage
from lowtide.kernels.plan.unfused import UNFUSED_PLANNERS
from lowtide.kernels.processor import Processor

_SHARED_REDUCTION_BYTES = 128 << 10
_MAX_PARTS = 8  # of a reduction that threads share
_ROW_MEANS_BYTES = 64 << 10
_ROW_MEANS_WIDTHS = range(8, 513)  # narrower rows save little, and longer sums would lose more bits


def plan_stages(graph: Graph, processor: Processor, threads: int = 1) -> list[Stage]:
    for node in graph.nodes:
        if isinstance(node.op, ops.Foreign) or node.dtype == FLOAT64:
            raise UnsupportedError(f"the cpu target has no kernel for {node.origin}, which gives {node.type}")
    graph = reduce_to_kernels(choose_operator_kernels(fuse_attention(graph)))
    context, groups = Context(graph, processor, threads), fuse(graph)
    in_place = dict(updates_in_place(graph, groups))
    for node in graph.operations:
        group = groups.get(node)
        if node in in_place:
            context.overwrite(node, context.view(in_place[node]))
        context.origin = (group.seed or node).origin if group else node.origin
        if 0 in node.shape:
            context.allocate(node, range(node.rank))
        elif isinstance(node.op, Control):
            plan_control(context, node, lambda body: plan_stages(body, processor, threads))
        elif type(node.op) in UNFUSED_PLANNERS:
            UNFUSED_PLANNERS[type(node.op)](context, node)
        elif isinstance(node.op, ops.Iota):
            context.add(iota_stage(context.allocate(node, [0]), node.op.start, processor))
        elif isinstance(node.op, Attention):
            plan_attention(context, node)
        elif group is None:
            _plan_movement(context, node)
        elif node is group.root:
            _plan_group(context, group)
    for node, result in zip(graph.results, context.results, strict=True):
        context.copy(result, context.view(node))
    _store_state(context, graph)
    return context.stages


def _store_state(context: Context, graph: Graph) -> None:
    """A next value that is a view of some state, as in a swap, is set aside before any is written."""
    moves = []
    for state, node in graph.state:
        destination, source = context.view(state), context.view(node)
        if source.buffer.is_state and not same_place(destination, source):
            source = context.converted(source, source.order, source.dtype, source.quant)
        moves.append((destination, source))
    for move in moves:
        context.copy(*move)


def _plan_group(context: Context, group: Group) -> None:
    node, processor = group.seed, context.processor
    if _only_widens(group):
        context.views[group.root] = context.view(group.root.inputs[0])
        return
    if node is None:
        _plan_elementwise(context, group)
        return
    x = context.view(node.inputs[0])
    match node.op:
        case ops.Conv():
            plan_conv(context, group, node)
        case ops.Linear():
            plan_linear(context, group, node)
        case ops.MatMul():
            plan_matmul(context, group, node)
        case ops.Packed():
            plan_packed(context, group, node)
        case ops.Pool() as op:
            x = _poolable(context, x, op)
            context.add(pooling.pool_stage(context.formula(group, x.order), x, op, processor))
        case ops.PoolIndices() as op:
            x = _poolable(context, x, op)
            context.add(pooling.pool_indices_stage(context.formula(group, x.order), x, op, processor))
        case ops.Reduce() as op:
            _plan_reduce(context, group, _with_row_means(context, x, op), op)
        case ops.ArgReduce() as op:
            context.add(reductions.arg_reduce_stage(context.formula(group, x.order), x, op, processor))
        case ops.Softmax(axis) as op:
            x = context.with_innermost(x, [axis])
            context.add(rows.softmax_stage(context.formula(group, x.order), x, op, processor))
        case ops.Normalize(axes) as op:
            x = context.with_innermost(x, axes)
            context.add(rows.normalize_stage(context.formula(group, x.order), x, op, processor))


def _only_widens(group: Group) -> bool:
    """Such a group needs no kernel, since its readers widen whatever they load."""
    node = group.root
    is_lone_cast = group.nodes == [node] and not (group.seed or group.lookups) and node.op == ops.Cast(FLOAT32)
    return is_lone_cast and not node.quant and node.inputs[0].dtype in (FLOAT16, BFLOAT16)


def _plan_elementwise(context: Context, group: Group) -> None:
    """The result takes the layout of the largest computed operand."""
    sources = [*group.operands, *(node.inputs[0] for node in group.lookups)]
    views = [context.view(node) for node in sources if not node.is_constant]
    order = max(views, key=lambda view: view.nbytes).order if views else range(group.root.rank)
    if views and max(view.usual_size for view in views) < usual(group.root.type.size) and not group.lookups:
        order = range(group.root.rank)
    context.add(map_stage(context.formula(group, order, any_layout=not group.lookups), context.processor))


def _poolable(context: Context, x: View, op: ops.Pool | ops.PoolIndices) -> View:
    """`x`, or a copy with its channels innermost if the window on its innermost axis does not suit lanes."""
    axis = x.order[-1]
    window = op.windows[axis]
    if window is None:
        return x
    if isinstance(op, ops.PoolIndices):
        if pooling.indices_tiling(x, op, context.processor):
            return x
    elif x.is_contiguous_along(axis) and pooling.pools_along_lanes(window, x.shape[axis], context.processor):
        return x
    others = [other for other in x.order if other not in op.axes]
    return context.with_innermost(x, others) if x.extent(others) != 1 else x


def _with_row_means(context: Context, x: View, op: ops.Reduce) -> View:
    """The mean of a large image starts with that of each row, which a chain can take while the row is in its cache."""
    is_image_mean = op.kind == "mean" and op.axes == (2, 3) and x.rank == 4 and x.order[-1] == 1
    if not (is_image_mean and x.buffer.region == Region.ARENA and x.nbytes >= _ROW_MEANS_BYTES):
        return x
    height, width = x.shape[2:]
    if not (isinstance(height, int) and isinstance(width, int) and width in _ROW_MEANS_WIDTHS):
        return x
    means = dense((*x.shape[:3], 1), FLOAT32, order=x.order)
    pool = ops.Pool("average", (None, None, Sliding(1), Sliding(width)), None)
    context.add(pooling.pool_stage(Formula(means), x, pool, context.processor))
    return means


def _plan_reduce(context: Context, group: Group, x: View, op: ops.Reduce) -> None:
    """A large tensor with few results is reduced in two steps, so that threads can share the first."""
    formula, processor = context.formula(group, x.order), context.processor
    outermost = next((axis for axis in x.order if x.shape[axis] != 1), None)
    is_float = bool(x.quant) or x.dtype.kind not in "iu"
    few = formula.output.usual_size <= (2 * processor.isa.lanes if x.order[-1] not in op.axes else 1)
    if outermost in op.axes and few and is_float and x.nbytes >= _SHARED_REDUCTION_BYTES:
        assert outermost is not None
        length = x.shape[outermost]
        parts = next((count for count in range(_MAX_PARTS, 1, -1) if length % count == 0), 1)
        split = x.reshaped((*x.shape[:outermost], parts, length // parts, *x.shape[outermost + 1 :]))
        if split and parts > 1:
            inner = replace(op, axes=tuple(axis + (axis >= outermost) for axis in op.axes))
            shape = [1 if axis in inner.axes else size for axis, size in enumerate(split.shape)]
            partial = dense(shape, FLOAT32, order=split.order)
            context.add(reductions.reduce_stage(Formula(partial), split, inner, processor))
            x = partial.reshaped(ops.replaced(formula.output.shape, outermost, parts)) or x
    context.add(reductions.reduce_stage(formula, x, op, processor))


def _plan_movement(context: Context, node: Node) -> None:
    x = context.view(node.inputs[0])
    match node.op:
        case ops.Concat():
            computed = [context.view(source) for source in node.inputs if not source.is_constant] or [x]
            whole = context.allocate(node, max(computed, key=lambda view: view.usual_size).order, any_layout=True)
            for source, part in zip(node.inputs, concat_parts(node, whole), strict=True):
                context.copy(part, context.view(source, whole.order))
        case ops.Pad(pads, value) if node.shape != x.shape:
            output = context.allocate(node, x.order, any_layout=True)
            context.add(pad_stage(output, x, [before for before, _ in pads], value, context.processor))
        case ops.Scatter(axis):
            output = context.allocate(node, x.order)
            if not x.stores_like(output):
                x = context.converted(x, x.order, output.dtype, output.quant)
            context.add(rows.scatter_stage(output, x, context.view(node.inputs[1]), axis, context.processor))
        case _:
            _plan_view(context, node, x)


def _plan_view(context: Context, node: Node, x: View) -> None:
    view: View | None = x
    match node.op:
        case ops.Reshape():
            view = x.reshaped(node.shape)
        case ops.Transpose(order):
            view = x.transposed(order)
        case ops.Broadcast():
            view = x.broadcast(node.shape)
        case ops.Slice(starts, sizes, steps):
            for axis, (start, size, step) in enumerate(zip(starts, sizes, steps, strict=True)):
                view = x = x.sliced(axis, start, size, step)
    if view is None:
        _copy_reshaped(context, node, x)
    elif node.quant == node.inputs[0].quant:
        context.views[node] = view
    else:
        context.copy(context.allocate(node, view.order, any_layout=True), view)


def _copy_reshaped(context: Context, node: Node, x: View) -> None:
    """A reshape that strides cannot express. Channels that were innermost stay so, as in a channel shuffle."""
    orders = [tuple(range(node.rank)), *([ops.channels_last_order(node.rank)] if node.rank > 2 else [])]

    def innermost_stride(order: ops.Order) -> float:
        view = dense(node.shape, node.dtype, order=order).reshaped(x.shape)
        return upper_bound(view.strides[x.order[-1]]) if view else float("inf")

    order = min(orders, key=innermost_stride)
    destination = context.allocate(node, order).reshaped(x.shape)
    if destination is None:
        context.views[node] = context.scratch(node, order)
        destination = context.views[node].reshaped(x.shape)
    assert destination
    context.copy(destination, x)
