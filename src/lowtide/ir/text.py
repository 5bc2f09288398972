"""The text form of a graph, for people."""

from __future__ import annotations

import textwrap
from dataclasses import fields

from lowtide.ir.control import Control, own_bodies
from lowtide.ir.graph import Graph, Node
from lowtide.ir.ops import Constant, Input, Op


def _format_value(value: object) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_format_value, value))}]"
    return "-" if value is None else str(value)


def op_label(op: Op) -> str:
    """A word or two for an operator, such as "max pool" or "sigmoid"."""
    if kind := getattr(op, "kind", None):
        return f"{kind} {op.name}"
    return str(getattr(op, "function", None) or getattr(op, "operator", op.name))


def format_op(op: Op) -> str:
    """An operator with the fields that differ from their defaults."""
    if isinstance(op, Constant):
        return f"constant {op.data.item()}" if op.data.size == 1 else "constant"
    if isinstance(op, Input):
        return f"input {op.label}"
    if isinstance(op, Control):
        return f"{op.name} result {op.index}"
    values = {field.name: getattr(op, field.name) for field in fields(op)}
    shown = [field.name for field in fields(op) if str(values[field.name]) != str(field.default)]
    return " ".join([op.name, *(f"{name}={_format_value(values[name])}" for name in shown)])


def format_graph(graph: Graph) -> str:
    names: dict[Node, str] = {node: f"%{index}" for index, node in enumerate(graph.nodes)}
    lines: list[str] = []
    shown: set[Graph] = set()
    for node, name in names.items():
        operands = f" ({', '.join(names[source] for source in node.inputs)})" if node.inputs else ""
        comment = f"  # {node.origin}" if node.inputs and node.origin.operator else ""
        lines.append(f"{name}: {node.type} = {format_op(node.op)}{operands}{comment}")
        for body in own_bodies(node):
            lines += [] if body in shown else [textwrap.indent(format_graph(body), "    ")]
            shown.add(body)
    return "\n".join([*lines, f"return {', '.join(names[node] for node in graph.outputs)}"])
