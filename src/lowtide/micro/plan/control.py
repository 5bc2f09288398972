"""Branches and loops. The stages of their bodies join the others, between marks."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lowtide.ir import Graph, Node
from lowtide.ir.control import Cond, Control, siblings
from lowtide.ir.types import BOOL
from lowtide.kernels.place.views import View, dense
from lowtide.micro.plan.stages import Mark
from lowtide.micro.plan.tensors import Tensors

PlaceBody = Callable[[Graph, Sequence[View], Sequence[View]], None]
"""Plans a graph from these inputs to these results."""


def place_control(tensors: Tensors, node: Node, place_body: PlaceBody) -> None:
    assert isinstance(node.op, Control)
    if node in tensors.views:
        return
    operands, bodies = list(map(tensors.view, node.inputs)), node.op.bodies
    results = [dense(it.shape, it.dtype) for it in bodies[1].outputs]
    if isinstance(node.op, Cond):
        flag, *operands = operands
        for body, opening in zip(bodies, (Mark.IF, Mark.UNLESS), strict=True):
            tensors.add("mark", opening, flag)
            place_body(body, operands, results)
            tensors.add("mark", Mark.END, flag)
    else:
        (test, step), flag, count = bodies, dense((), BOOL), len(results)
        for operand, carried in zip(operands, results, strict=False):
            tensors.copy(operand, carried)
        others = operands[count:]
        tensors.add("mark", Mark.REPEAT, flag)
        place_body(test, [*results, *others], [flag])
        tensors.add("mark", Mark.IF, flag)
        place_body(Graph((*step.inputs[count:], *step.inputs[:count]), step.outputs, count), [*others, *results], [])
        tensors.add("mark", Mark.END, flag)
        tensors.add("mark", Mark.AGAIN, flag, *others, *results)  # which keeps their memory for the next turn
    for index, sibling in siblings(tensors.graph, node):
        tensors.keep(sibling, results[index])
