"""Linear layers, matrix products, einsum and attention."""

from __future__ import annotations

from lowtide.frontend.aten.arithmetic import add, binary
from lowtide.frontend.aten.operands import moved_axis, with_axis, without_axes
from lowtide.frontend.aten.table import imports
from lowtide.ir import Node, build, ops


@imports("linear")
def linear(x: Node, weight: Node, bias: Node | None = None) -> Node:
    if weight.rank != 2 or not x.type.real.is_float:
        product = matmul(x, moved_axis(weight, 0, -1))
    elif bias and bias.shape == weight.shape[:1]:
        return build.apply(ops.Linear(), x, weight, bias)
    else:
        product = build.apply(ops.Linear(), x, weight)
    return add(product, bias) if bias else product


@imports("matmul", "mm", "bmm", "mv", "dot", "linalg_matmul")
def matmul(a: Node, b: Node) -> Node:
    if b.rank == 1:
        product = matmul(a, with_axis(b, 1))
        return without_axes(product, [product.rank - 1])
    if a.rank == 1 and b.rank > 2:
        return without_axes(matmul(with_axis(a, 0), b), [b.rank - 2])
    if not a.type.real.is_float:
        terms = binary("mul", with_axis(a, a.rank), with_axis(b, b.rank - 2) if a.rank > 1 else b)
        return without_axes(build.reduce("sum", terms, [terms.rank - 2]), [terms.rank - 2])
    if b.rank == 2 and (b.is_constant or a.rank == 1):
        return build.apply(ops.Linear(), a, build.transpose(b, (1, 0)))
    rank = max(a.rank, b.rank)
    return build.apply(ops.MatMul(), build.with_rank(a, rank), build.with_rank(b, rank))


@imports("addmm", "baddbmm", "addmv")
def add_product(addend: Node, a: Node, b: Node, beta: float = 1, alpha: float = 1) -> Node:
    product = matmul(a, b) if alpha == 1 else binary("mul", matmul(a, b), alpha)
    return add(product, addend, beta) if beta else product
