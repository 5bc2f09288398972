"""Operators that reshape, reorder, cut, join and pad."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from lowtide.frontend.aliasing import write_through
from lowtide.frontend.aten.operands import axes_of, axis_of, fixed, moved_axis, tensor, with_axis, without_axes
from lowtide.frontend.aten.table import imports
from lowtide.ir import Node, TensorType, build, ops
from lowtide.ir.dims import Dim, larger, product, smaller, upper_bound


@imports(
    "clone",
    "contiguous",
    "detach",
    "detach_copy",
    "alias",
    "alias_copy",
    "lift_fresh",
    "lift_fresh_copy",
    "positive",
    "resolve_conj",
    "resolve_neg",
)
def identity(x: Node, *_: Any, **__: Any) -> Node:
    return x


@imports(
    "view.default", "view_copy.default", "_unsafe_view", "reshape", "view_as", "reshape_as", "flatten", "unflatten",
    "ravel", "squeeze", "squeeze_copy", "unsqueeze", "unsqueeze_copy",
)  # fmt: skip
def reshape(x: Node, *_: Any, result: TensorType) -> Node:
    return build.reshape(x, result.shape)


@imports("expand", "expand_copy", "expand_as", "broadcast_to")
def expand(x: Node, *_: Any, result: TensorType, **__: Any) -> Node:
    return build.broadcast(x, result.shape)


@imports("permute", "permute_copy")
def permute(x: Node, dims: Sequence[int]) -> Node:
    return build.transpose(x, [axis_of(x, dim) for dim in dims])


@imports("transpose", "transpose_copy", "swapaxes", "swapdims", "t", "t_copy", "mT")
def transpose(x: Node, first: int = -2, second: int = -1) -> Node:
    swap = {axis_of(x, first): axis_of(x, second), axis_of(x, second): axis_of(x, first)}
    return build.transpose(x, [swap.get(axis, axis) for axis in range(x.rank)])


@imports("numpy_T")
def reverse_axes(x: Node) -> Node:
    return build.transpose(x, range(x.rank)[::-1])


imports("movedim.int", "moveaxis.int")(moved_axis)


def _from_start(index: Dim, length: Dim) -> Dim:
    return index + length if upper_bound(index) < 0 else index


@imports("slice", "slice_copy")
def slice_(
    x: Node, dim: int = 0, start: Dim | None = None, _: Any = None, step: int = 1, *, result: TensorType
) -> Node:
    axis = axis_of(x, dim)
    first = larger(_from_start(start or 0, x.shape[axis]), 0)
    size = result.shape[axis]
    return build.slice_axis(x, axis, 0 if size == 0 else first, size, fixed(step, "the step"))


@imports("narrow.default", "narrow_copy")
def narrow(x: Node, dim: int, start: Dim, size: Dim) -> Node:
    axis = axis_of(x, dim)
    return build.slice_axis(x, axis, _from_start(start, x.shape[axis]), size)


@imports("select", "select_copy")
def select(x: Node, dim: int, index: Dim) -> Node:
    return without_axes(narrow(x, dim, index, 1), [axis_of(x, dim)])


@imports("unbind", "unbind_copy")
def unbind(x: Node, dim: int = 0) -> list[Node]:
    return [select(x, dim, index) for index in range(fixed(x.shape[dim], "the number of results"))]


@imports(
    "split", "split_copy", "split_with_sizes", "split_with_sizes_copy", "unsafe_split", "chunk", "unsafe_chunk",
    "tensor_split.sections",
)  # fmt: skip
def split(x: Node, _: Any, dim: int = 0, *, result: list[TensorType]) -> list[Node]:
    parts = []
    start: Dim = 0
    for part in result:
        parts.append(narrow(x, dim, start, part.shape[dim]))
        start += part.shape[dim]
    return parts


@imports("diagonal", "diagonal_copy")
def diagonal(x: Node, offset: int = 0, first: int = 0, second: int = 1, *, result: TensorType) -> Node:
    rows, columns = axis_of(x, first), axis_of(x, second)
    matrices = build.transpose(x, [*(axis for axis in range(x.rank) if axis not in (rows, columns)), rows, columns])
    width, size = fixed(x.shape[columns], "a diagonal"), result.shape[-1]
    cells = build.reshape(matrices, (*result.shape[:-1], x.shape[rows] * width))
    start = 0 if size == 0 else offset if offset >= 0 else -offset * width
    return build.slice_axis(cells, cells.rank - 1, start, size, width + 1)


@imports("slice_scatter")
def slice_scatter(x: Node, part: Node, *where: Any) -> Node:
    return write_through(lambda base: slice_(base, *where, result=part.type), x, tensor(part, x.dtype))


@imports("select_scatter")
def select_scatter(x: Node, part: Node, dim: int, index: Dim) -> Node:
    return write_through(lambda base: select(base, dim, index), x, tensor(part, x.dtype))


@imports("diagonal_scatter")
def diagonal_scatter(x: Node, part: Node, *where: Any) -> Node:
    return write_through(lambda base: diagonal(base, *where, result=part.type), x, tensor(part, x.dtype))


@imports("cat", "concat", "concatenate")
def cat(parts: Sequence[Node], dim: int = 0, *, result: TensorType) -> Node:
    # An empty vector may be joined to tensors of any rank.
    return build.concat([tensor(part, result.dtype) for part in parts if part.rank == result.rank], dim % result.rank)


@imports("stack")
def stack(parts: Sequence[Node], dim: int = 0, *, result: TensorType) -> Node:
    return cat([with_axis(part, dim % result.rank) for part in parts], dim, result=result)


def repeated(x: Node, axis: int, times: Dim, *, each: bool) -> Node:
    """Repeat each cell of an axis, or the axis as a whole."""
    if times == 1:
        return x
    copies = with_axis(x, axis + each)
    copies = build.broadcast(copies, ops.replaced(copies.shape, axis + each, times))
    return build.reshape(copies, ops.replaced(x.shape, axis, x.shape[axis] * times))


@imports("repeat", "tile")
def repeat(x: Node, counts: Sequence[Dim]) -> Node:
    x = build.with_rank(x, max(x.rank, len(counts)))
    for axis, times in enumerate(counts, x.rank - len(counts)):
        x = repeated(x, axis, times, each=False)
    return x


@imports("repeat_interleave.self_int")
def repeat_interleave(x: Node, times: Dim, dim: int | None = None, **_: Any) -> Node:
    if dim is None:
        x, dim = build.reshape(x, [x.type.size]), 0
    return repeated(x, axis_of(x, dim), times, each=True)


@imports("flip")
def flip(x: Node, dims: Sequence[int]) -> Node:
    for axis in axes_of(x, dims) if dims else ():
        x = build.slice_axis(x, axis, larger(x.shape[axis] - 1, 0), x.shape[axis], -1)
    return x


@imports("roll")
def roll(x: Node, shifts: Sequence[Dim], dims: Sequence[int] = ()) -> Node:
    if not dims:
        return build.reshape(roll(build.reshape(x, [x.type.size]), shifts, [0]), x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        length = x.shape[dim]
        moved = shift % larger(length, 1)
        x = build.concat([narrow(x, dim, length - moved, moved), narrow(x, dim, 0, length - moved)], axis_of(x, dim))
    return x


@imports("pixel_shuffle")
def pixel_shuffle(x: Node, factor: int, *, result: TensorType) -> Node:
    blocks = build.reshape(x, (product(result.shape[:-2]), factor, factor, *x.shape[-2:]))
    return build.reshape(build.transpose(blocks, (0, 3, 1, 4, 2)), result.shape)


@imports("pixel_unshuffle")
def pixel_unshuffle(x: Node, factor: int, *, result: TensorType) -> Node:
    blocks = build.reshape(x, (product(x.shape[:-2]), result.shape[-2], factor, result.shape[-1], factor))
    return build.reshape(build.transpose(blocks, (0, 2, 4, 1, 3)), result.shape)


@imports("channel_shuffle", "native_channel_shuffle")
def channel_shuffle(x: Node, groups: int) -> Node:
    grouped = build.reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    return build.reshape(transpose(grouped, 1, 2), x.shape)


def _border(x: Node, axis: int, size: Dim, mode: str, *, before: bool) -> Node:
    length = x.shape[axis]
    if size == 0:
        return build.slice_axis(x, axis, 0, 0)
    if mode == "reflect":
        return build.slice_axis(x, axis, size if before else length - 2, size, -1)
    if mode == "circular":
        return build.slice_axis(x, axis, length - size if before else 0, size)
    edge = build.slice_axis(x, axis, 0 if before else length - 1, 1)
    return build.broadcast(edge, ops.replaced(x.shape, axis, size))


@imports("pad")
def pad(x: Node, amounts: Sequence[Dim], mode: str = "constant", value: float | None = None) -> Node:
    """`amounts` runs from the last axis to the first. A negative one crops."""
    pairs = {x.rank - 1 - index: pair for index, pair in enumerate(zip(amounts[::2], amounts[1::2], strict=True))}
    added = {axis: (larger(before, 0), larger(after, 0)) for axis, (before, after) in pairs.items()}

    def cropped(x: Node) -> Node:
        for axis, (before, after) in pairs.items():
            x = build.slice_axis(x, axis, larger(-before, 0), x.shape[axis] + smaller(before, 0) + smaller(after, 0))
        return x

    if mode == "constant":
        # Among integers it loses its fraction here, since a pad may later be moved past a conversion.
        filler = value if x.type.real.is_float else tensor(value or 0, x.dtype).data.item()
        return build.pad(cropped(x), added, float(filler or 0))
    x = cropped(x) if mode == "circular" else x
    for axis, (before, after) in added.items():
        head, tail = _border(x, axis, before, mode, before=True), _border(x, axis, after, mode, before=False)
        x = build.concat([head, x, tail], axis)
    return x if mode == "circular" else cropped(x)


@imports("constant_pad_nd")
def constant_pad(x: Node, amounts: Sequence[Dim], value: float = 0) -> Node:
    return pad(x, amounts, "constant", value)


imports("reflection_pad1d", "reflection_pad2d", "reflection_pad3d")(partial(pad, mode="reflect"))
imports("replication_pad1d", "replication_pad2d", "replication_pad3d")(partial(pad, mode="replicate"))
