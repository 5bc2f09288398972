"""The stages of a graph, as they accumulate."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from lowtide.ir import Graph, Node, Origin, Quant, ops
from lowtide.ir.types import DType
from lowtide.kernels.place.fusion import Group
from lowtide.kernels.place.placer import Placer, same_place
from lowtide.kernels.place.views import View, dense
from lowtide.kernels.plan.arithmetic import read_in_bfloat16
from lowtide.kernels.plan.formula import Formula, Lookup, scalar_of
from lowtide.kernels.plan.maps import map_stage
from lowtide.kernels.plan.stage import Stage
from lowtide.kernels.processor import Processor

T = TypeVar("T")


class Context(Placer):
    def __init__(self, graph: Graph, processor: Processor, threads: int) -> None:
        super().__init__(graph, processor, read_in_bfloat16(graph, processor))
        self.threads = threads
        self.stages: list[Stage] = []
        self.origin = Origin()
        self._made: dict[tuple[Hashable, ...], Any] = {}

    def add(self, *stages: Stage) -> None:
        self.stages += [replace(stage, origin=self.origin) for stage in stages]

    def once(self, key: tuple[Hashable, ...], make: Callable[[], T]) -> T:
        """What `make` gave the first time, so that several stages can share it."""
        if key not in self._made:
            self._made[key] = make()
        made: T = self._made[key]
        return made

    def overwrite(self, node: Node, view: View) -> None:
        """Give a node a view that holds other values so far. What was made of those is of no more use."""
        self.views[node] = view
        for key in list(self._made):
            if any(isinstance(part, View) and part.buffer is view.buffer for part in key):
                del self._made[key]

    def copy(self, destination: View, source: View) -> None:
        if 0 not in destination.shape and not same_place(destination, source):
            self.add(map_stage(Formula.copy(destination, source), self.processor))

    def converted(self, view: View, order: Sequence[int], dtype: DType, quant: Quant | None) -> View:
        """A dense copy, made once however many readers want it."""

        def make() -> View:
            self.copy(result := dense(view.shape, dtype, quant, order), view)
            return result

        return self.once((view, tuple(order), dtype, quant), make)

    def with_innermost(self, view: View, axes: Sequence[int]) -> View:
        """The same values, with `axes` as one contiguous run."""
        inner = [axis for axis in view.order if axis in axes]
        order = [*(axis for axis in view.order if axis not in axes), *inner]
        wanted = dense(view.shape, view.dtype, order=order)
        if all(view.shape[axis] == 1 or view.strides[axis] == wanted.strides[axis] for axis in inner):
            return view
        return self.converted(view, order, view.dtype, view.quant)

    def formula(self, group: Group, order: Sequence[int], *, any_layout: bool = False) -> Formula:
        """Place a group's result, and gather what its nodes read."""
        output = self.allocate(group.root, order, any_layout=any_layout)
        formula = Formula(output, group.seed, group.nodes)
        for node in group.lookups:
            formula.operands[node] = self._lookup(node)
        for node in group.operands:
            if scalar_of(node) is None:
                formula.operands[node] = self.view(node, output.order).broadcast(output.shape)
        return formula

    def _lookup(self, node: Node) -> Lookup:
        assert isinstance(node.op, ops.Take | ops.Gather)
        axis, shape = node.op.axis, node.shape
        data, indices = map(self.view, node.inputs)
        if isinstance(node.op, ops.Take):
            indices = replace(indices, shape=shape, strides=ops.replaced((0,) * node.rank, axis, indices.strides[0]))
        return Lookup(data.sliced(axis, 0, 1).broadcast(shape), indices, data.strides[axis], data.shape[axis])
