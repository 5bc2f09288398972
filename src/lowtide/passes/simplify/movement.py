"""Moving each element once."""

from __future__ import annotations

from dataclasses import replace

from lowtide.ir import Graph, Node, build, ops
from lowtide.ir.dims import Dim, lower_bound
from lowtide.ir.rewrite import rewrite


def merge_reshapes(node: Node) -> Node | None:
    merged = build.reshape(node.inputs[0], node.shape)
    return None if merged.op == node.op and merged.inputs == node.inputs else merged


def merge_transposes(node: Node) -> Node | None:
    """A transpose that moves only axes of size 1 is a reshape."""
    assert isinstance(node.op, ops.Transpose)
    (x,) = node.inputs
    moved = [axis for axis in node.op.order if x.shape[axis] != 1]
    if moved == sorted(moved):
        return build.reshape(x, node.shape)
    merged = build.transpose(x, node.op.order)
    return None if merged.op == node.op and merged.inputs == node.inputs else merged


def merge_slices(node: Node) -> Node | None:
    (x,) = node.inputs
    outer, inner = node.op, x.op
    assert isinstance(outer, ops.Slice)
    if node.shape == x.shape and all(start == 0 for start in outer.starts):
        return x
    if not isinstance(inner, ops.Slice) or x.inputs[0].quant:
        return None
    starts = tuple(
        first + start * step for first, start, step in zip(inner.starts, outer.starts, inner.steps, strict=True)
    )
    steps = tuple(1 if size == 1 else a * b for size, a, b in zip(outer.sizes, inner.steps, outer.steps, strict=True))
    return build.apply(ops.Slice(starts, outer.sizes, steps), *x.inputs)


def slice_concat(node: Node) -> Node | None:
    """A slice that lies within one part of a concatenation reads that part."""
    op, (joined,) = node.op, node.inputs
    assert isinstance(op, ops.Slice)
    if not isinstance(joined.op, ops.Concat):
        return None
    axis = joined.op.axis
    start: Dim = op.starts[axis]
    for part in joined.inputs:
        ends = (start, start + (op.sizes[axis] - 1) * op.steps[axis])
        is_inside = all(lower_bound(end) >= 0 and lower_bound(part.shape[axis] - end) > 0 for end in ends)
        if op.steps[axis] == 1:  # this form holds for a slice that may be empty too
            is_inside = lower_bound(start) >= 0 and lower_bound(part.shape[axis] - start - op.sizes[axis]) >= 0
        if is_inside and not part.quant:
            return build.apply(replace(op, starts=ops.replaced(op.starts, axis, start)), part)
        start -= part.shape[axis]
    return None


def nest_concats(graph: Graph) -> Graph:
    """Turn `concat(a, b, c)` into `concat(concat(a, b), c)` where the graph has the inner one anyway, as DenseNet does.

    A target that computes the parts of a concatenation in place then copies nothing.
    """
    longest: dict[tuple[ops.Op, Node], tuple[tuple[Node, ...], Node]] = {}

    def nest(node: Node) -> Node | None:
        if not isinstance(node.op, ops.Concat):
            return None
        key, result = (node.op, node.inputs[0]), node
        parts, prefix = longest.get(key, ((), node))
        if 0 < len(parts) < len(node.inputs) and node.inputs[: len(parts)] == parts and prefix.quant == node.quant:
            result = Node(node.op, [prefix, *node.inputs[len(parts) :]], node.quant)
        longest[key] = (node.inputs, result)
        return result

    return rewrite(graph, [nest])
