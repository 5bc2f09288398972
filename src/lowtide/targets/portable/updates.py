"""Writing a few cells of a piece of state where it lies, which spares a cache two copies in each call."""

from __future__ import annotations

from dataclasses import replace

from lowtide.ir import Graph, Node, TensorType, ops
from lowtide.ir.types import BOOL
from lowtide.targets.portable.plan import OptionalTensors, Plan, Slot


def updated_in_place(graph: Graph, pairs: int) -> set[Node]:
    """The state inputs that nothing reads but their update, which the stock `index_put_` can make."""
    state = replace(graph, state_pairs=pairs).state
    return {old for old, new in state if graph.users[old] == [new] and suits(new, old)}


def suits(node: Node, state: Node) -> bool:
    if not (isinstance(node.op, ops.Put) and node.op.combine == "set" and node.inputs[0] is state):
        return False
    _, updates, *indices = node.inputs
    return [index.rank for index in indices] == [1] and state not in (updates, *indices) and not node.quant


def put_in_place(plan: Plan, node: Node) -> Slot:
    assert isinstance(node.op, ops.Put)
    (axis,), (state, updates, indices) = node.op.axes, map(plan.slot, node.inputs)
    if node.op.wraps:
        is_negative = plan.call("lt.Scalar_out", indices, 0, out=TensorType(indices.type.shape, BOOL))
        wrapped = plan.call("add.Scalar_out", indices, node.shape[axis], 1, out=indices.type)
        indices = plan.call("where.self_out", is_negative, wrapped, indices, out=indices.type)
    plan.write("aten::index_put_", state, OptionalTensors([*[None] * axis, indices]), updates, False)
    return state
