"""Between a model's own tensors and those of its program, which may be quantized or have their channels last."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lowtide.errors import LowtideError
from lowtide.ir import Graph, TensorType, ops
from lowtide.quantize.axis_orders import boundary_orders
from lowtide.quantize.options import Quantization


class Port(NamedTuple):
    """One input or output."""

    own: TensorType  # the model's
    stored: TensorType  # the program's
    order: ops.Order  # the transpose from the first to the second

    @property
    def accepted(self) -> TensorType:
        """In the model's terms, with the sizes that the program has."""
        return self.own.with_shape(ops.reorder(self.stored.shape, ops.inverse(self.order)))

    def store(self, array: np.ndarray) -> np.ndarray:
        array = array.transpose(self.order)
        quantizes = self.stored.quant and not self.own.quant
        return np.asarray(self.stored.quant.quantize(array) if quantizes and self.stored.quant else array, order="C")

    def restore(self, array: np.ndarray) -> np.ndarray:
        if self.stored.quant and not self.own.quant:
            array = self.stored.quant.dequantize(array).astype(self.own.dtype)
        return array.transpose(ops.inverse(self.order))


class Boundary(NamedTuple):
    inputs: list[Port]
    outputs: list[Port]

    def stored(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [port.store(array) for port, array in zip(self.inputs, arrays, strict=False)]  # state comes last

    def restored(self, results: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [port.restore(array) for port, array in zip(self.outputs, results, strict=False)]


def boundary_between(
    model: Graph, inputs: Sequence[TensorType], outputs: Sequence[TensorType], channels_last: bool = False
) -> Boundary:
    """The program has these `inputs` and `outputs`. Their shapes show `channels_last` too, unless all are cubes."""
    sides = [list(zip(model.inputs, inputs, strict=False)), list(zip(model.outputs, outputs, strict=False))]
    channels_last = channels_last or not all(_agree(node.shape, it.shape) for side in sides for node, it in side)
    orders = boundary_orders(model, Quantization(channels_last_io=channels_last))
    return Boundary(*([_port(node.type, stored, orders[node]) for node, stored in side] for side in sides))


def _port(own: TensorType, stored: TensorType, likely: ops.Order) -> Port:
    orders = (likely, tuple(range(own.rank)), Quantization(channels_last_io=True).boundary_order(own.rank))
    order = next((it for it in orders if _agree(ops.reorder(own.shape, it), stored.shape)), None)
    if order is None or (own.dtype not in (stored.dtype, stored.real.dtype) and not (stored.quant and own.is_float)):
        raise LowtideError(f"the program was not compiled from this model: it has {stored} where the model has {own}")
    return Port(own, stored, order)


def _agree(shape: Sequence[object], other: Sequence[object]) -> bool:
    """A dynamic size agrees with any."""
    pairs = zip(shape, other, strict=False)
    return len(shape) == len(other) and all(a == b for a, b in pairs if isinstance(a, int) and isinstance(b, int))
