"""The arithmetic of affine quantization, with a scale and a zero point for each block of a tensor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lowtide.frontend.packed.notes import Weights, note_behind, noted, unnoted
from lowtide.ir import Node, TensorType, build
from lowtide.ir.blocks import BLOCK_UNIT, BlockMatrix, stored_values
from lowtide.ir.build import add, div, mul, sub
from lowtide.ir.dims import Dim, Shape, static
from lowtide.ir.types import BFLOAT16, FLOAT16, FLOAT32, INT8, UINT8, DType

Limits = tuple[int, int]
Parameter = Node | float | None

_BYTE_RANGES = range(126, 256)  # of activations that are rounded about as a packed layer would round them
_NIBBLE_RANGE = 15


@dataclass(frozen=True)
class Blocks:
    """A shape, cut into blocks of `sizes`."""

    shape: Shape
    sizes: Sequence[Dim]

    def _axes(self) -> list[tuple[Dim, bool]]:
        """With each axis split into its blocks and their cells, and whether each one is within a block."""
        axes: list[tuple[Dim, bool]] = []
        for length, size in zip(self.shape, self.sizes, strict=True):
            is_whole = size in (1, length)
            axes += [(length, size != 1)] if is_whole else [(length // static(size), False), (size, True)]
        return axes

    def split(self, x: Node) -> Node:
        return build.reshape(build.cast(x, FLOAT32), [size for size, _ in self._axes()])

    def spread(self, parameter: Parameter) -> Node | float:
        """To broadcast against the split tensor."""
        if not isinstance(parameter, Node):
            return parameter or 0
        exact = note_behind(parameter, "chosen") or unnoted(parameter)  # PyTorch may keep it in float64
        shape = [1 if is_within or exact.type.size == 1 else size for size, is_within in self._axes()]
        return build.reshape(build.cast(exact, FLOAT32), shape)

    def choose(self, x: Node, limits: Limits, least: float, mapping: str, shape: Shape) -> tuple[Node, Node]:
        """The scales, of at least `least`, and the zero points. `mapping` is one of torchao's names."""
        (low, high), within = limits, [axis for axis, (_, is_within) in enumerate(self._axes()) if is_within]
        lowest = build.clamp(build.reduce("min", self.split(x), within), high=0)
        highest = build.clamp(build.reduce("max", self.split(x), within), low=0)
        if mapping == "ASYMMETRIC":
            scale = build.clamp(div(sub(highest, lowest), high - low), least)
            zero_point = build.clamp(sub(low, build.unary("round", div(lowest, scale))), low, high)
        else:
            below, above = (-(high - low) / 2, (high - low) / 2) if mapping == "SYMMETRIC" else limits
            scale = build.clamp(build.binary("maximum", div(lowest, below), div(highest, above)), least)
            zero_point = build.broadcast(build.scalar(int((low + high + 1) / 2), scale), scale.shape)
        parameters = build.reshape(scale, shape), build.reshape(zero_point, shape)
        if x.is_constant or high - low not in _BYTE_RANGES:
            return parameters
        return noted("chosen", parameters[0], x), noted("chosen", parameters[1], x)

    def quantize(self, x: Node, scale: Parameter, zero_point: Parameter, limits: Limits, dtype: DType) -> Node:
        inverse = 1 / scale if isinstance(scale, float) else div(1.0, self.spread(scale))
        steps = add(build.unary("round", mul(self.split(x), inverse)), self.spread(zero_point))
        result = build.cast(build.reshape(build.clamp(steps, *limits), x.shape), dtype)
        chosen = note_behind(scale, "chosen")
        return noted("steps", result, x) if chosen and chosen.inputs[1] is x else result

    def dequantize(self, x: Node, scale: Parameter, zero_point: Parameter, limits: Limits, dtype: DType) -> Node:
        x, scale, zero_point = unnoted(x), unnoted(scale), unnoted(zero_point)
        if matrix := self.matrix(x, scale, zero_point, limits):
            return Node(Weights(matrix, TensorType(x.shape, dtype)))
        steps = note_behind(x, "steps")
        real = mul(sub(self.split(x), self.spread(zero_point)), self.spread(scale))
        result = build.cast(build.reshape(real, x.shape), dtype)
        chosen = note_behind(scale, "chosen")
        is_inverse = steps is x and chosen and chosen.inputs[1] is x.inputs[1]
        return noted("rounded", result, x.inputs[1]) if is_inverse else result

    def matrix(self, x: Node, scale: Parameter, zero_point: Parameter, limits: Limits) -> BlockMatrix | None:
        """If it is a constant one whose blocks can be stored."""
        is_known = all(it.is_constant for it in (x, scale, zero_point) if isinstance(it, Node))
        if not (is_known and x.rank == 2 and x.dtype in (INT8, UINT8) and x.data.size):
            return None
        (rows, depth), (height, block) = x.data.shape, map(static, self.sizes)
        if block < depth and block % BLOCK_UNIT:
            return None

        def per_block(parameter: Parameter) -> np.ndarray:
            values = np.asarray(parameter.data if isinstance(parameter, Node) else parameter or 0)
            values = values if values.dtype in (FLOAT16, BFLOAT16) else values.astype(FLOAT32)
            return np.resize(values, (rows // height, depth // block)).repeat(height, 0)

        bits = 4 if limits[1] - limits[0] <= _NIBBLE_RANGE else 8
        middle = limits[0] + (1 << bits - 1) if limits[1] >= 1 << bits - 1 else 0
        steps = (x.data.astype(np.int16) - middle).astype(INT8) if middle else x.data
        scales, zeros = per_block(scale), per_block(zero_point).astype(FLOAT32) - middle
        offsets = -zeros * scales.astype(FLOAT32) if zeros.any() else None
        return BlockMatrix(bits, depth, block, stored_values(steps, bits), scales, None, offsets)
