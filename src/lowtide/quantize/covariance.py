"""The mean and the second moments of a layer's inputs, which say how its weights' rounding errors add up."""

from __future__ import annotations

import math
from typing import TypeAlias

import numpy as np

from lowtide.ir import Node, ops
from lowtide.ir.dims import static
from lowtide.ir.memory import ceil_div
from lowtide.quantize.roles import groups_of

BLOCK = 144  # the most weights of one output whose errors offset each other; cost grows with it, accuracy hardly
_FIRST_ROWS = 1024  # positions drawn from the first sample; later ones need fewer
_LEAST_ROWS = 64
_TINY = 1e-300


WeightsKey: TypeAlias = tuple[Node, ops.Op]


def weights_key(layer: Node) -> WeightsKey:
    """Equal for layers that apply the same weights alike, as the steps of a recurrent network do."""
    return layer.inputs[1], layer.op


class Covariance:
    """Sums of products between the input values that one output reads, in blocks along the diagonal."""

    def __init__(self, layer: Node, block: int = BLOCK, least_rows: int = _LEAST_ROWS) -> None:
        self._least_rows = least_rows
        self.op = layer.op
        self.groups = groups_of(layer)
        self.depth = math.prod(layer.inputs[1].type.sizes[1:])
        self.blocks = max(ceil_div(self.depth, block), 1)
        self.width = ceil_div(self.depth, self.blocks)
        self.sums = np.zeros((self.groups, self.blocks, self.width, self.width), np.float32)
        self.totals = np.zeros((self.groups, self.depth))
        self.origin = np.zeros((self.groups, self.depth, 1), np.float32)
        self.rows = 0
        self.samples = 0
        self._random = np.random.default_rng(0)

    def add(self, x: np.ndarray) -> None:
        if not x.size:
            return
        batch = len(x) if x.ndim > 1 else 1
        wanted = max(_FIRST_ROWS // (self.samples + batch), self._least_rows) * batch
        patches = self._patches(self.op, x, wanted) if isinstance(self.op, ops.Conv) else self._vectors(x, wanted)
        with np.errstate(over="ignore", invalid="ignore"):
            if not self.rows:  # sums about zero would lose the variation of an input with a large offset
                self.origin = patches.mean(-1, keepdims=True)
            patches = patches - self.origin
            blocks = self.in_blocks(patches)
            self.totals += patches.sum(-1)
            self.sums += blocks @ blocks.swapaxes(-1, -2)
        self.rows += patches.shape[-1]
        self.samples += batch

    @property
    def is_usable(self) -> bool:
        return bool(self.rows and np.isfinite(self.sums).all())

    @property
    def mean(self) -> np.ndarray:
        """Groups by depth. Drawn towards zero as far as it may be chance, so that few samples cannot mislead."""
        mean = self.origin[..., 0] + self.totals / self.rows
        if self.rows == 1:
            return np.zeros_like(mean)
        squares = np.diagonal(self.sums, axis1=-2, axis2=-1).reshape(self.groups, -1)[:, : self.depth]
        chance = (squares - self.totals**2 / self.rows).clip(0).sum(-1) / (self.rows - 1) / self.rows
        energy = np.square(mean).sum(-1)
        return np.asarray(mean * (1 - chance / np.maximum(energy, chance + _TINY))[:, None])

    def moments(self, about: np.ndarray) -> np.ndarray:
        """The sums of products once `about`, groups by depth, is taken from each input."""
        shift = self.in_blocks((self.origin - about[..., None]).astype(np.float32))
        cross = self.in_blocks(self.totals[..., None].astype(np.float32)) + self.rows / 2 * shift
        moments = np.concatenate([cross, shift], -1) @ np.concatenate([shift, cross], -1).swapaxes(-1, -2)
        return np.asarray(np.add(moments, self.sums, out=moments))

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
