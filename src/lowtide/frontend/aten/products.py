"""Linear layers, matrix products, einsum and attention."""

from __future__ import annotations

import math
import string
from collections.abc import Sequence
from typing import Any

from lowtide.frontend.aten.arithmetic import add, binary
from lowtide.frontend.aten.creation import triangle
from lowtide.frontend.aten.movement import repeated, transpose
from lowtide.frontend.aten.operands import moved_axis, promote, tensor, with_axis, without_axes
from lowtide.frontend.aten.rounding import is_narrow
from lowtide.frontend.aten.table import Declined, TrainingMode, imports
from lowtide.ir import Node, build, ops
from lowtide.ir.dims import product
from lowtide.ir.types import BOOL, FLOAT32


@imports("linear")
def linear(x: Node, weight: Node, bias: Node | None = None) -> Node:
    if weight.rank != 2 or not x.type.real.is_float:
        y = matmul(x, moved_axis(weight, 0, -1))
    elif bias and bias.shape == weight.shape[:1]:
        return build.apply(ops.Linear(), x, weight, bias)
    else:
        y = build.apply(ops.Linear(), x, weight)
    return add(y, bias) if bias else y


@imports("matmul", "mm", "bmm", "mv", "dot", "linalg_matmul")
def matmul(a: Node, b: Node) -> Node:
    if b.rank == 1:
        y = matmul(a, with_axis(b, 1))
        return without_axes(y, [y.rank - 1])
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
    if not a.type.real.is_float:
        alpha, beta = int(alpha), int(beta)
    if is_narrow(b) and alpha == beta == 1 and b.rank == 2 and addend.shape == b.shape[1:]:
        return linear(a, transpose(b), addend)  # one step, so the weight need not be widened
    y = matmul(a, b) if alpha == 1 else binary("mul", matmul(a, b), alpha)
    return add(y, addend, beta) if beta else y


@imports("addbmm")
def add_products(addend: Node, a: Node, b: Node, **factors: float) -> Node:
    terms = a.shape[0] * a.shape[2]
    a, b = build.reshape(moved_axis(a, 0, 1), (a.shape[1], terms)), build.reshape(b, (terms, b.shape[2]))
    return add_product(addend, a, b, **factors)


@imports("bilinear")
def bilinear(a: Node, b: Node, weight: Node, bias: Node | None = None) -> Node:
    outputs, rows, columns = weight.shape
    halfway = build.reshape(linear(b, build.reshape(weight, (outputs * rows, columns))), (*b.shape[:-1], outputs, rows))
    y = without_axes(build.reduce("sum", binary("mul", halfway, with_axis(a, a.rank - 1)), [a.rank]), [a.rank])
    return add(y, bias) if bias else y


@imports("scaled_dot_product_attention")
def attention(
    query: Node,
    key: Node,
    value: Node,
    mask: Node | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    scale: float | Node | None = None,
    enable_gqa: bool = False,
) -> Node:
    if dropout:
        raise TrainingMode
    if enable_gqa:
        key, value = (repeated(x, x.rank - 3, query.shape[-3] // x.shape[-3], each=True) for x in (key, value))
    if scale is None:
        scale = build.unary("rsqrt", tensor(query.shape[-1], FLOAT32))
    scores = matmul(binary("mul", query, scale), transpose(key))
    dtype = scores.type.real.dtype
    if is_causal:
        hidden = build.broadcast(tensor(-math.inf, dtype), scores.shape[-2:])
        scores = add(scores, triangle("ge", hidden, 1))
    if mask:
        bias = build.where(mask, tensor(0, dtype), -math.inf) if mask.dtype == BOOL else tensor(mask, dtype)
        scores = add(scores, bias)
    may_hide_rows = mask is not None and not (mask.is_constant and mask.dtype == BOOL and mask.data.any(-1).all())
    return matmul(build.apply(ops.Softmax(scores.rank - 1, masked=may_hide_rows), scores), value)


@imports("einsum")
def einsum(equation: str, operands: Sequence[Node], **_: Any) -> Node:
    """Operands are contracted from the left, each pair as one batched matrix product."""
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    spare = [x.rank - len(term.replace("...", "")) for term, x in zip(terms, operands, strict=True)]
    ellipsis = string.digits[: max(spare)]
    terms = [term.replace("...", ellipsis[len(ellipsis) - count :]) for term, count in zip(terms, spare, strict=True)]
    once = sorted(label for label in given if label.isalpha() and given.count(label) == 1)
    wanted = wanted.replace("...", ellipsis) if arrow else ellipsis + "".join(once)
    if any(len(set(term)) < len(term) for term in terms):
        raise Declined
    # Without its axes of size 1, an operand broadcasts by lacking the label.
    labelled = [_squeezed(x, term) for x, term in zip(promote(*operands), terms, strict=True)]
    x, labels = labelled[0]
    for index, (other, other_labels) in enumerate(labelled[1:], 2):
        needed = wanted + "".join(later for _, later in labelled[index:])
        left, right = _summed(x, labels, needed + other_labels), _summed(other, other_labels, needed + labels)
        x, labels = _contracted(*left, *right, needed)
    x, labels = _summed(x, labels, wanted)
    x = build.transpose(x, [labels.index(label) for label in wanted if label in labels])
    sizes = iter(x.shape)
    return build.reshape(x, [next(sizes) if label in labels else 1 for label in wanted])


def _squeezed(x: Node, labels: str) -> tuple[Node, str]:
    kept = [axis for axis, size in enumerate(x.shape) if size != 1]
    return build.reshape(x, ops.reorder(x.shape, kept)), "".join(ops.reorder(labels, kept))


def _summed(x: Node, labels: str, needed: str) -> tuple[Node, str]:
    return _squeezed(build.reduce("sum", x, [axis for axis, label in enumerate(labels) if label not in needed]), labels)


def _contracted(a: Node, a_labels: str, b: Node, b_labels: str, needed: str) -> tuple[Node, str]:
    sizes = dict(zip(a_labels + b_labels, a.shape + b.shape, strict=True))
    batch = [label for label in a_labels if label in b_labels and label in needed]
    inner = [label for label in a_labels if label in b_labels and label not in needed]
    rows = [label for label in a_labels if label not in b_labels]
    columns = [label for label in b_labels if label not in a_labels]

    def matrices(x: Node, labels: str, first: list[str], second: list[str]) -> Node:
        x = build.transpose(x, [labels.index(label) for label in batch + first + second])
        height, width = (product(sizes[label] for label in part) for part in (first, second))
        return build.reshape(x, [*x.shape[: len(batch)], height, width])

    a, b = matrices(a, a_labels, rows, inner), matrices(b, b_labels, inner, columns)
    labels = "".join(batch + rows + columns)
    return build.reshape(matmul(a, b) if inner else binary("mul", a, b), [sizes[label] for label in labels]), labels
