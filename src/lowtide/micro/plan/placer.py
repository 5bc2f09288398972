"""A view for each tensor, and a stage for each group of nodes. Images have their channels last."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lowtide.ir import Graph, Node, Sliding, TensorType, build, ops
from lowtide.ir.dims import static
from lowtide.ir.evaluate import real_values
from lowtide.ir.graph import Origin
from lowtide.ir.types import FLOAT32, INT32
from lowtide.kernels.abi import Region
from lowtide.kernels.place.fusion import Group, fuse
from lowtide.kernels.place.views import View, dense, weights
from lowtide.micro.machine.dsp import Dsp
from lowtide.micro.plan.formula import (
    Cellwise,
    Formula,
    PlainFormula,
    Sums,
    constant_leaf,
    plan_formula,
    stored_magnitude,
    takes_vectors,
)
from lowtide.micro.plan.layers import Layer, plan_layer, sum_shift
from lowtide.micro.plan.limits import check_graph, is_integer_layer
from lowtide.micro.plan.pools import plan_pool, pooled_windows
from lowtide.micro.plan.rules import reduce_to_stages
from lowtide.micro.plan.stages import PIXEL, ROW, Bins, Copy, Extreme, FloatFilter, Map, MatMul, Plan, Read, Stage, Take

# For each axis of a stage, the axes of its tensors that it runs over, outermost first.
Axes = Sequence[Sequence[int]]
_POINT = Sliding(1)


@dataclass(frozen=True)
class _Core:
    """A stage's own algorithm. `plan` is told whether the formula can take a vector of channels at once."""

    name: str
    axes: Axes
    plan: Callable[[bool], Plan]
    sums: Sums | None = None
    reads: Sequence[Read] = ()
    has_rows: bool = False


def _flat(axes: Axes) -> list[int]:
    return [axis for group in axes for axis in group]


def _along(view: View, axes: Axes) -> View | None:
    return view.transposed(_flat(axes)).reshaped([view.extent(group) for group in axes])


def _image_axes(rank: int) -> Axes:
    """Of a convolution's tensors. A signal is an image of one row."""
    return [(0,), tuple(range(2, rank - 1)), (rank - 1,), (1,)]


def _same_rows(view: View) -> Read:
    return Read(view, Bins.of(_POINT, view.sizes[ROW]))


def _converts(node: Node) -> bool:
    """Whether it is what quantizing or dequantizing is made of, with a gain for each channel."""
    has_gains = node.op == ops.Binary("mul") and any(source.is_constant for source in node.inputs)
    return has_gains or isinstance(node.op, ops.Cast | ops.Clamp)


def _cut_after_integers(group: Group) -> tuple[Group, Group] | None:
    """The nodes up to the last quantized one, and the rest, so that a float output leaves the first in integers."""
    members = [node for node in (group.seed, *group.nodes) if node]
    last = max((at for at, node in enumerate(members) if node.quant), default=None)
    if last is None or group.root.quant:
        return None
    early, late = members[: last + 1], members[last + 1 :]
    if any(source in early[:-1] for node in late for source in node.inputs):
        return None
    return Group(early[-1], group.seed, early[bool(group.seed) :]), Group(group.root, None, late)


class _Placer:
    def __init__(self, graph: Graph, isa: Dsp) -> None:
        self.graph, self.isa, self.origin = graph, isa, Origin()
        self.stages: list[Stage] = []
        self.views = {node: self._argument(node, at) for at, node in enumerate(graph.inputs)}
        results = graph.results
        self.outputs = [(node, self._argument(node, at)) for at, node in enumerate(results, len(graph.inputs))]
        self.homes: dict[Node, View] = {}  # where a tensor is best written at once
        for node, view in self.outputs:
            self._give_home(node, view)

    @staticmethod
    def _argument(node: Node, position: int) -> View:
        return dense(node.shape, node.dtype, node.quant, region=Region.ARGUMENTS + position)

    def _give_home(self, node: Node, view: View | None) -> None:
        if view is None or node in self.homes:
            return
        self.homes[node] = view
        if isinstance(node.op, ops.Transpose | ops.Reshape) and node.quant == (source := node.inputs[0]).quant:
            is_transpose = isinstance(node.op, ops.Transpose)
            earlier = view.transposed(ops.inverse(node.op.order)) if is_transpose else view.reshaped(source.shape)  # type: ignore[union-attr]
            self._give_home(source, earlier)

    def view(self, node: Node) -> View:
        if node not in self.views:
            is_plain = not node.quant or (node.quant.axis is None and node.dtype != INT32)
            data = node.data if is_plain else real_values(node.data, node.type)
            self.views[node] = weights(data.shape, data.dtype, lambda: data, node.quant if is_plain else None)
        return self.views[node]

    def copy(self, source: View, target: View) -> None:
        if 0 in target.shape:
            return
        axes: list[tuple[int, ...]] = [(axis,) for axis in target.order] or [()]
        if source.stores_like(target):
            source, target = source.transposed(target.order), target.transposed(target.order)
            self.stages.append(Stage("copy", self.origin, Copy(source), target, reads=[Read(source)]))
            return
        leaf = build.placeholder("source", TensorType(source.shape, source.dtype, source.quant))
        self.views[leaf] = source
        cast = Node(ops.Cast(FLOAT32 if target.quant else target.dtype), [leaf], target.quant, self.origin)
        self.homes[cast] = target
        self._stage(Group(cast, None, [cast]), _Core("convert", axes, lambda _: Map()))

    def copied(self, view: View, order: Sequence[int] | None) -> View:
        self.copy(view, copy := dense(view.shape, view.dtype, view.quant, order))
        return copy

    def along(self, view: View, axes: Axes, *, is_contiguous: bool = False) -> View:
        """With a stage's axes, after a copy if need be. `is_contiguous` is asked of the last."""
        found = _along(view, axes)
        if found is None or (is_contiguous and not found.is_contiguous_along(found.rank - 1)):
            found = _along(self.copied(view, _flat(axes)), axes)
        assert found
        return found

    def _leaf(self, node: Node, shape: Sequence[int], axes: Axes) -> View | np.ndarray:
        if not node.is_constant:
            return self.along(self.view(node).broadcast(shape), axes)
        values = constant_leaf(node)
        sizes = list(values.shape)
        for group in axes:
            if any(sizes[axis] != 1 for axis in group):
                for axis in group:
                    sizes[axis] = shape[axis]
        values = np.broadcast_to(values, sizes).transpose(_flat(axes))
        return values.reshape([math.prod(sizes[axis] for axis in group) for group in axes])

    def _uses_floats(self, group: Group, formula: Formula, core: _Core, target: View) -> bool:
        if group.seed and core.sums is None:
            return True
        if not isinstance(formula, PlainFormula):
            return False
        touched = [target] if group.seed else [target, *formula.operands]
        is_boundary = any(view.buffer.region >= Region.ARGUMENTS and view.dtype == FLOAT32 for view in touched)
        only_converts = all(map(_converts, group.nodes))
        return not (is_boundary and only_converts) and any(
            node.type.real.is_float for node in (group.root, *group.nodes)
        )

    def _stage(self, group: Group, core: _Core) -> None:
        root, axes, sizes = group.root, core.axes, group.root.type.sizes
        shape = tuple(math.prod(sizes[axis] for axis in merged) for merged in axes)
        inside = {group.seed, *group.nodes}
        sources = [source for node in group.nodes for source in node.inputs if source not in inside]
        leaves = {source: self._leaf(source, sizes, axes) for source in dict.fromkeys(sources)}
        home = self.homes.get(root)
        formula, quant = plan_formula(Cellwise(shape, root, group.nodes, leaves, group.seed), core.sums, bool(home))
        if not (home and _along(home, axes)):
            home = dense(sizes, quant.dtype if quant else root.dtype, quant, _flat(axes))
        self.views[root], target = home, self.along(home, axes)
        reads = [*core.reads, *(_same_rows(view) if core.has_rows else Read(view) for view in formula.operands)]
        plan = core.plan(takes_vectors(formula, target))
        uses_floats = self._uses_floats(group, formula, core, target)
        self.stages.append(Stage(core.name, self.origin, plan, target, formula, reads, core.has_rows, uses_floats))

    def _order(self, node: Node, sources: Sequence[Node]) -> Sequence[int]:
        """The order in memory of a tensor that no algorithm lays out: its readers', or else its largest source's."""
        if node in self.homes:
            return self.homes[node].order
        if any(isinstance(user.op, ops.Conv) for user in self.graph.users[node]):
            return ops.channels_last_order(node.rank)
        views = [self.view(source) for source in sources if not source.is_constant]
        if not views:
            return range(node.rank)
        return max(views, key=lambda view: (view.size, view.buffer.region == Region.ARENA)).order

    def _map(self, group: Group) -> _Core:
        sources = [source for node in group.nodes for source in node.inputs if source not in group.nodes]
        order = self._order(group.root, sources)
        return _Core("map", [(axis,) for axis in order] or [()], lambda _: Map(), has_rows=len(order) == 4)

    def _layer(self, node: Node) -> _Core:
        x, weight, *bias = node.inputs
        assert weight.quant
        axes: Axes
        if isinstance(node.op, ops.Conv):
            axes = _image_axes(node.rank)
            *_, rows, pixels = (_POINT, *node.op.windows)
            groups = node.op.groups
            data = np.moveaxis(weight.data, 1, -1).reshape(len(weight.data), rows.size, pixels.size, -1)
        else:
            axes = [(), (), tuple(range(node.rank - 1)), (node.rank - 1,)]
            rows, pixels, groups, data = _POINT, _POINT, 1, weight.data[:, None, None]
        source = self.along(self.view(x), axes, is_contiguous=True)
        if static(source.strides[PIXEL]) < 0:
            source = self.copied(source, None)
        scales = np.broadcast_to(np.array(weight.quant.scales), len(data))
        added = real_values(bias[0].data, bias[0].type).astype(np.float64) if bias else np.zeros(len(data))
        layer = Layer(source, data, scales, added, (rows, pixels), groups)
        reads = [Read(source, Bins.of(rows, source.sizes[ROW]))]
        return _Core(node.op.name, axes, lambda flag: plan_layer(layer, self.isa, flag), layer.sums(), reads, True)

    def _float_filter(self, node: Node, op: ops.Conv) -> _Core:
        axes, (*_, rows, pixels) = _image_axes(node.rank), (_POINT, *op.windows)
        source, taps = (self.along(self.view(it), axes) for it in node.inputs)
        plan = FloatFilter(source, taps, (rows, pixels), op.groups)
        return _Core(
            op.name, axes, lambda _: plan, None, [Read(source, Bins.of(rows, source.sizes[ROW])), Read(taps)], True
        )

    def _pool(self, node: Node) -> _Core:
        view, windows = self.view(node.inputs[0]), pooled_windows(node)
        others = [axis for axis in view.order if axis not in windows]
        *_, rows, pixels = ((), *((axis,) for axis in view.order if axis in windows))
        axes = [others[:-1], rows, pixels, others[-1:]]
        source = self.along(view, axes)
        plan, sums = plan_pool(node, source, (windows[rows[0]] if rows else _POINT, windows[pixels[0]]))
        return _Core(node.op.name, axes, lambda _: plan, sums, [Read(source, plan.bins[0])], True)

    def _matmul(self, node: Node) -> _Core:
        """Also a linear layer that has no other kernel."""
        left, right = (self.view(source) for source in node.inputs[:2])
        shape, depth = node.type.sizes, left.sizes[-1]
        if isinstance(node.op, ops.MatMul):
            right = right.transposed([*range(right.rank - 2), right.rank - 1, right.rank - 2])
        expanded = (
            left.reshaped([*left.shape[:-1], 1, depth]),
            right.reshaped([*(right.shape[:-2] or [1] * (len(shape) - 2)), *[1] * (len(shape) > 1), *right.shape[-2:]]),
        )
        assert expanded[0] and expanded[1]
        left, right = expanded[0].broadcast([*shape, depth]), expanded[1].broadcast([*shape, depth])
        plan, sums = MatMul(left, right, False), None
        if left.quant and right.quant:
            bound = depth * stored_magnitude(left) * stored_magnitude(right)
            plan = MatMul(left, right, True, sum_shift(bound))
            step = left.quant.scale * right.quant.scale * 2**plan.shift
            sums = Sums(np.array(step), np.array((bound >> plan.shift) + 1))
            if plan.shift and INT32 in (left.dtype, right.dtype):  # their bounds are loose, and too few bits would stay
                plan, sums = MatMul(left, right, False), None
        return _Core("matmul", [(axis,) for axis in range(len(shape))], lambda _: plan, sums, [Read(left), Read(right)])

    def _new(self, node: Node, sources: Sequence[Node]) -> View:
        view = self.homes.get(node) or dense(node.shape, node.dtype, node.quant, self._order(node, sources))
        self.views[node] = view
        return view

    def _keep(self, node: Node, view: View) -> None:
        """A moved tensor may have steps of its own."""
        if node.quant and node.quant != view.quant:
            self.copy(view, view := dense(view.shape, node.dtype, node.quant, view.order))
        self.views[node] = view

    def _take(self, node: Node, axis: int) -> None:
        source, indices = (self.view(it) for it in node.inputs)
        target = dense(node.shape, source.dtype, source.quant, self._order(node, node.inputs[:1]))
        spread = indices.reshaped(ops.replaced((1,) * node.rank, axis, node.shape[axis]))
        assert spread
        views = [view.broadcast(node.shape).transposed(target.order) for view in (source.sliced(axis, 0, 1), spread)]
        plan = Take(views[0], views[1], source.sizes[axis], static(source.strides[axis]) * source.dtype.itemsize)
        reads = [Read(source), Read(indices)]
        self.stages.append(Stage("take", self.origin, plan, target.transposed(target.order), reads=reads))
        self._keep(node, target)

    def _move(self, node: Node) -> None:
        view = self.view(node.inputs[0])
        match node.op:
            case ops.Reshape(shape):
                reshaped = view.reshaped(shape) or self.copied(view, None).reshaped(shape)
                assert reshaped
                self._keep(node, reshaped)
            case ops.Transpose(order):
                self._keep(node, view.transposed(order))
            case ops.Broadcast(shape):
                self._keep(node, view.broadcast(shape))
            case ops.Slice(starts, sizes, steps):
                for axis, cut in enumerate(zip(starts, sizes, steps, strict=True)):
                    view = view.sliced(axis, *cut)
                self._keep(node, view)
            case ops.Concat(axis):
                target, start = self._new(node, node.inputs), 0
                for part in map(self.view, node.inputs):
                    self.copy(part, target.sliced(axis, start, part.shape[axis]))
                    start += part.sizes[axis]
            case ops.Pad(pads, value):
                target, filler = self._new(node, node.inputs), np.full((1,) * node.rank, value)
                filler = node.quant.quantize(filler) if node.quant else filler
                fill = weights(filler.shape, node.dtype, lambda: filler, node.quant)
                for axis, (before, after) in enumerate(pads):
                    for border in (
                        target.sliced(axis, 0, before),
                        target.sliced(axis, before + view.shape[axis], after),
                    ):
                        self.copy(fill.broadcast(border.shape), border)
                    target = target.sliced(axis, before, view.shape[axis])
                self.copy(view, target)
            case ops.Take(axis):
                self._take(node, axis)
            case ops.ArgReduce(kind, axis):
                order = (*(other for other in range(node.rank) if other != axis), axis)
                source, target = view.transposed(order), self._new(node, ()).transposed(order)
                self.stages.append(Stage("position", self.origin, Extreme(source, kind), target, reads=[Read(source)]))

    def _group(self, group: Group) -> None:
        seed = group.seed
        if group.root in self.homes and (halves := _cut_after_integers(group)):
            self._group(halves[0])
            self._group(halves[1])
            return
        self.origin = next((node.origin for node in (seed, *group.nodes) if node and node.origin.operator), self.origin)
        if seed is None or isinstance(seed.op, ops.ArgReduce):
            if group.nodes:
                self._stage(replace(group, seed=None), self._map(group))
            return
        if isinstance(seed.op, ops.Pool | ops.Reduce):
            self._stage(group, self._pool(seed))
        elif is_integer_layer(seed):
            self._stage(group, self._layer(seed))
        else:
            self._stage(
                group, self._float_filter(seed, seed.op) if isinstance(seed.op, ops.Conv) else self._matmul(seed)
            )

    def _finish(self) -> None:
        for node, target in self.outputs:
            if self.view(node).buffer is not target.buffer:
                self.copy(self.view(node), target)
        # A next value may be a view of some state, which must not be overwritten before it is read.
        states = {self.views[state].buffer for state, _ in self.graph.state}
        updates = [(self.view(value), self.views[state]) for state, value in self.graph.state if value is not state]
        updates = [(self.copied(view, None) if view.buffer in states else view, target) for view, target in updates]
        for view, target in updates:
            self.copy(view, target)

    def run(self) -> list[Stage]:
        groups = fuse(self.graph)
        for node in self.graph.operations:
            self.origin = node.origin
            if 0 in node.shape:
                self._new(node, ())
            elif isinstance(node.op, ops.Movement | ops.ArgReduce):
                self._move(node)
            elif groups[node].root is node:
                self._group(groups[node])
        self._finish()
        return self.stages


def plan_stages(graph: Graph, isa: Dsp) -> list[Stage]:
    """Of a static graph. Its inputs, and then the outputs that are not state, are the regions from `ARGUMENTS` on."""
    graph = reduce_to_stages(graph)
    check_graph(graph)
    return _Placer(graph, isa).run()
