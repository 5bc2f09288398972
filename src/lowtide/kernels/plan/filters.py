"""The constant operands of a convolution or a linear layer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lowtide.ir import Node
from lowtide.ir.evaluate import real_values
from lowtide.kernels.plan.packing import Matrices


@dataclass(frozen=True)
class Filters:
    """A constant weight and its bias, output channels first. With `scales`, the values are int8 steps."""

    values: np.ndarray
    bias: np.ndarray | None
    scales: np.ndarray | None = None
    has_gaps: bool = False

    @staticmethod
    def of(node: Node, *, as_stored: bool) -> Filters:
        """The values are float32, unless they are wanted `as_stored`."""
        _, weight, *rest = node.inputs
        bias = real_values(rest[0].data, rest[0].type) if rest else None
        if as_stored:
            return Filters(
                weight.data, bias, np.resize(weight.quant.scales, len(weight.data)) if weight.quant else None
            )
        return Filters(real_values(weight.data, weight.type), bias)

    @property
    def dense_bias(self) -> np.ndarray:
        return np.zeros(len(self.values), np.float32) if self.bias is None else self.bias

    def merged(self, groups: int, factor: int) -> Filters:
        """Every `factor` groups as one, with gaps between them: see `Matrices`."""
        outputs, depth, *kernel = self.values.shape
        shape = (groups // factor, factor, outputs // groups, factor, depth, *kernel)
        blocks = np.full(shape, -0.0, self.values.dtype)
        own = self.values.reshape(groups // factor, factor, -1, depth, *kernel) + 0  # adding makes each zero positive
        for index in range(factor):
            blocks[:, index, :, index] = own[:, index]
        return replace(self, values=blocks.reshape(outputs, factor * depth, *kernel), has_gaps=self.scales is None)

    def matrices(self, groups: int, depth_order: Sequence[int]) -> Matrices:
        shape = (groups, self.values[0].size, len(self.values) // groups)

        def values(columns: slice) -> np.ndarray:
            ordered = self.values.transpose(0, *depth_order)
            chosen = ordered.reshape(groups, shape[2], *ordered.shape[1:])[:, columns]
            return chosen.reshape(*chosen.shape[:2], shape[1]).swapaxes(1, 2)

        bias, scales = (None if it is None else it.reshape(groups, -1) for it in (self.bias, self.scales))
        return Matrices(shape, values, bias, scales, self.has_gaps, filters=self.values)
