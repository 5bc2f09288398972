"""The quantized weights that a model holds: torchao's tensor subclasses, and the plain tensors that they unwrap to."""

from __future__ import annotations

from typing import Any

import torch

from lowtide.errors import UnsupportedError
from lowtide.frontend.packed.blocks import Blocks
from lowtide.frontend.packed.notes import Weights, noted
from lowtide.frontend.tensors import numpy_dtype, to_numpy
from lowtide.ir import Node, build
from lowtide.ir.types import INT8

# Those whose `qdata` has a byte for each weight. They are known by name, since torchao need not be installed.
_SUBCLASSES = ("Int8Tensor", "IntxUnpackedToInt8Tensor")
_READ_IN_PARTS = ("Int4Tensor", "Int4OpaqueTensor")  # a traced layer reads only their inner tensors


def held_weight(tensor: Any, name: str) -> Node | None:
    """None for a tensor that is not a quantized weight."""
    kind = type(tensor)
    if kind is torch.nn.Parameter and tensor.dtype == torch.int8 and tensor.ndim == 2 and not tensor.is_meta:
        return _constant(tensor)
    if not kind.__module__.startswith("torchao."):
        return None
    parts = tensor.__tensor_flatten__()[0]
    if kind.__name__ in _READ_IN_PARTS:
        inner = {part: build.constant(to_numpy(getattr(tensor, part))) for part in parts}
        return Node(Weights(inner["qdata"], inner["qdata"].type, inner))
    if kind.__name__ not in _SUBCLASSES:
        raise UnsupportedError(
            f"the model holds {name!r} as torchao's {kind.__name__}, which is not supported. Quantize it with "
            "Int4WeightOnlyConfig, IntxWeightOnlyConfig, Int8DynamicActivationIntxWeightConfig or an Int8 counterpart, "
            "in the default packing format, or compile the float model with precision='w4' or 'w8'"
        )
    inner = {part: _constant(getattr(tensor, part)) for part in parts}
    bits = int(str(getattr(tensor, "target_dtype", torch.int8)).removeprefix("torch.int"))
    steps, scale, zero_point = inner["qdata"], inner["scale"], inner.get("zero_point")
    limits, dtype = (-(1 << bits - 1), (1 << bits - 1) - 1), numpy_dtype(tensor.dtype)
    real = Blocks(steps.shape, tensor.block_size).dequantize(steps, scale, zero_point, limits, dtype)
    return Node(Weights(real.op.values if isinstance(real.op, Weights) else real, real.type, inner))


def _constant(tensor: torch.Tensor) -> Node:
    constant = build.constant(to_numpy(tensor))
    return noted("integers", constant) if constant.dtype == INT8 and constant.rank == 2 else constant
