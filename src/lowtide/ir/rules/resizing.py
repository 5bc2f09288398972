"""Resizing as lookups and blends, at static or dynamic sizes."""

from __future__ import annotations

from lowtide.ir import Node, Sampling, build, ops
from lowtide.ir.dims import Dim, upper_bound
from lowtide.ir.types import FLOAT32, INT32


def _computed_sources(sampling: Sampling, length: Dim) -> tuple[Node, Node, Node]:
    """`Sampling.sources` for dynamic sizes."""

    def real(start: Dim, size: Dim = 1) -> Node:
        return build.cast(build.apply(ops.Iota(start, size)), FLOAT32)

    index, last = real(0, sampling.outputs), real(length - 1)
    step = sampling.step or build.binary("div", real(length), real(sampling.outputs))
    if sampling.mode == "linear_corners":
        step = build.binary("div", last, build.clamp(real(sampling.outputs - 1), 1))
    from_centres = sampling.mode in ("nearest_exact", "linear")
    position = build.binary("mul", build.binary("add", index, 0.5) if from_centres else index, step)
    if sampling.mode == "linear":
        position = build.clamp(build.binary("sub", position, 0.5), 0)
    low = build.binary("minimum", build.unary("floor", position), last)
    high = build.binary("minimum", build.binary("add", low, 1), last)
    weight = build.binary("mul", build.binary("sub", position, low), build.binary("sub", high, low))
    # The clamp changes nothing. It shows a target that must check indices that these are small.
    near, far = (build.cast(build.clamp(cells, 0, upper_bound(length)), INT32) for cells in (low, high))
    return near, far, weight


def _sources(sampling: Sampling, length: Dim) -> tuple[Node, Node, Node]:
    if not (isinstance(length, int) and isinstance(sampling.outputs, int)):
        return _computed_sources(sampling, length)
    low, high, weight = sampling.sources(length)
    return build.constant(low, INT32), build.constant(high, INT32), build.constant(weight)


def resize_by_lookups(node: Node) -> Node | None:
    if not isinstance(node.op, ops.Resize):
        return None
    (x,) = node.inputs
    lengths = x.shape
    # The last axis goes first, while enlarging leaves it the fewest rows: its lookups are the dear ones.
    for axis in reversed(node.op.axes):
        sampling = node.op.samplings[axis]
        assert sampling
        low, high, weight = _sources(sampling, lengths[axis])
        near, far = (Node(ops.Take(axis), [x, cells]) for cells in (low, high))
        if sampling.mode.startswith("nearest"):
            x = near
            continue
        shares = [
            build.reshape(share, ops.replaced((1,) * x.rank, axis, sampling.outputs))
            for share in (build.binary("sub", 1, weight), weight)
        ]
        parts = [
            build.binary("mul", build.cast(it, FLOAT32), share) for it, share in zip((near, far), shares, strict=True)
        ]
        x = build.binary("add", parts[0], parts[1])
    return build.as_type_of(node, x)
