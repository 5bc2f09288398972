"""The weights of torchao's `Int4WeightOnlyConfig`, which are laid out for one device's kernel."""

from __future__ import annotations

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from lowtide.frontend.aten.table import Declined, imports
from lowtide.frontend.packed.notes import Weights
from lowtide.frontend.tensors import to_numpy, to_torch
from lowtide.ir import Node, TensorType, ops
from lowtide.ir.blocks import BlockMatrix, stored_values
from lowtide.ir.types import FLOAT32


@imports("_weight_int4pack_mm_for_cpu", stepwise=True)
def product_with_shuffled(x: Node, shuffled: Node, block: int, parameters: Node) -> Node:
    """The order of the nibbles depends on the processor, so PyTorch's kernel reads them out, with unit scales."""
    if not (shuffled.is_constant and parameters.is_constant):
        raise Declined
    scales, offsets = parameters.data.T
    rows, depth = len(scales), scales.shape[1] * block
    unit = torch.tensor([1.0, 0.0]).expand(parameters.data.shape).contiguous()
    steps = torch.ops.aten._weight_int4pack_mm_for_cpu(torch.eye(depth), to_torch(shuffled.data), block, unit)
    values = stored_values(to_numpy(steps).T, 4).copy()
    matrix = BlockMatrix(4, depth, block, values, scales.copy(), offsets=offsets.astype(FLOAT32, order="C"))
    return Node(ops.Linear(), [x, Node(Weights(matrix, TensorType((rows, depth), x.dtype)))])


class PlainInt4Layers(TorchFunctionMode):  # type: ignore[misc]
    """Traces a layer on an `Int4Tensor` with operators that need no GPU."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.linear and len(args) > 1 and type(args[1]).__name__ == "Int4Tensor":
            x, weights, *rest = args
            args = (x if weights.act_pre_scale is None else x * weights.act_pre_scale, _real(weights), *rest)
        return function(*args, **kwargs or {})


def _real(weights: Any) -> Any:
    """A weight is `step * scale + zero_point`. The steps are signed nibbles, the earlier one in a byte's low half."""
    pairs, scales = weights.qdata.to(torch.int8), weights.scale.t()
    steps = torch.stack([pairs << 4 >> 4, pairs >> 4], -1).flatten(1)
    zeros = -weights.zero_point.t().float() / scales
    return torch.ops.torchao.dequantize_affine(
        steps, weights.block_size, scales, zeros, torch.int8, -8, 7, output_dtype=weights.dtype
    )
