"""The second moments of a layer's inputs, which say how its weights' rounding errors add up."""

from __future__ import annotations

import math
from typing import TypeAlias

import numpy as np

from lowtide.ir import Node, ops
from lowtide.ir.dims import static

BLOCK = 288  # the most weights of one output whose errors offset each other; cost grows with it, accuracy hardly
_FIRST_ROWS = 1024  # positions drawn from the first sample; later ones need fewer
_LEAST_ROWS = 64


WeightsKey: TypeAlias = tuple[Node, ops.Op]


def weights_key(layer: Node) -> WeightsKey:
    """Equal for layers that apply the same weights alike, as the steps of a recurrent network do."""
    return layer.inputs[1], layer.op


class Covariance:
    """Sums of products between the input values that one output reads, in blocks along the diagonal."""

    def __init__(self, layer: Node) -> None:
        self.op = layer.op
        self.groups = layer.op.groups if isinstance(layer.op, ops.Conv) else 1
        self.depth = math.prod(layer.inputs[1].type.sizes[1:])
        self.blocks = max(-(-self.depth // BLOCK), 1)
        self.width = -(-self.depth // self.blocks)
        self.sums = np.zeros((self.groups, self.blocks, self.width, self.width), np.float32)
        self.rows = 0
        self.samples = 0
        self._random = np.random.default_rng(0)

    def add(self, x: np.ndarray) -> None:
        if not x.size:
            return
        batch = len(x) if x.ndim > 1 else 1
        wanted = max(_FIRST_ROWS // (self.samples + batch), _LEAST_ROWS) * batch
        patches = self._patches(self.op, x, wanted) if isinstance(self.op, ops.Conv) else self._vectors(x, wanted)
        blocks = self.in_blocks(patches)
        with np.errstate(over="ignore", invalid="ignore"):
            self.sums += blocks @ blocks.swapaxes(-1, -2)
        self.rows += patches.shape[-1]
        self.samples += batch

    def in_blocks(self, columns: np.ndarray) -> np.ndarray:
        """From groups, depth, n to groups, blocks, width, n."""
        if spare := self.blocks * self.width - self.depth:
            columns = np.pad(columns, [(0, 0), (0, spare), (0, 0)])
        return columns.reshape(self.groups, self.blocks, self.width, -1)

    def _drawn(self, count: int, wanted: int) -> np.ndarray:
        return np.arange(count) if count <= wanted else np.sort(self._random.choice(count, wanted, replace=False))

    def _vectors(self, x: np.ndarray, wanted: int) -> np.ndarray:
        vectors = x.reshape(-1, self.depth)
        return vectors[self._drawn(len(vectors), wanted)].T[None]

    def _patches(self, op: ops.Conv, x: np.ndarray, wanted: int) -> np.ndarray:
        """The windows of some output positions, as columns."""
        batch, channels, *lengths = x.shape
        sizes = [static(window.output_size(length)) for window, length in zip(op.windows, lengths, strict=True)]
        image, *places = np.unravel_index(self._drawn(batch * math.prod(sizes), wanted), (batch, *sizes))
        cell, inside = image[None], np.ones((1, len(image)), bool)
        for window, length, place in zip(op.windows, lengths, places, strict=True):
            taps = np.arange(window.size)[:, None] * window.dilation + place * window.stride - window.pad[0]
            cell = (cell[:, None] * length + taps.clip(0, length - 1)).reshape(-1, len(image))
            inside = (inside[:, None] & (taps >= 0) & (taps < length)).reshape(-1, len(image))
        patches = x.swapaxes(0, 1).reshape(channels, -1).take(cell, axis=1)
        if not inside.all():
            patches *= inside
        return patches.reshape(self.groups, self.depth, -1)
