"""The operators with which torchao and PT2E quantize in blocks, or with parameters that they choose at run time."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from lowtide.errors import UnsupportedError
from lowtide.frontend.aten.indexing import take
from lowtide.frontend.aten.products import matmul
from lowtide.frontend.aten.table import Declined, imports
from lowtide.frontend.packed.blocks import Blocks, Limits
from lowtide.frontend.packed.notes import Note, Weights, noted, unnoted
from lowtide.ir import Node, TensorType, build, ops
from lowtide.ir.dims import Dim, static
from lowtide.ir.types import FLOAT32, INT8, INT32

imports_stepwise = partial(imports, stepwise=True)  # `Blocks` computes in float32

_BYTES = (-128, 127)
_LEAST_TOKEN_PEAK = 1e-5


def _limits(dtype: torch.dtype, low: int | None, high: int | None) -> Limits:
    """PyTorch has no `iinfo` for integers narrower than a byte."""
    kind, _, bits = str(dtype).removeprefix("torch.").partition("int")
    if not bits.isdigit():
        raise UnsupportedError(f"it quantizes to {dtype}, and only integers are supported")
    lowest = 0 if kind else -(1 << int(bits) - 1)
    return lowest if low is None else low, lowest + (1 << int(bits)) - 1 if high is None else high


def _along_rows(x: Node, size: Dim) -> Blocks:
    return Blocks(x.shape, (*[1] * (x.rank - 1), size))


@imports_stepwise("export::access_subclass_inner_tensor")
def inner_tensor(x: Node, name: str) -> Node:
    if not isinstance(x.op, Weights):
        raise UnsupportedError("it reads a part of a tensor subclass that the model does not hold as it is")
    return x.op.inner[name]


@imports_stepwise("torchao::choose_qparams_affine")
def choose_affine(
    x: Node,
    mapping: str,
    sizes: Sequence[Dim],
    dtype: torch.dtype,
    quant_min: int | None = None,
    quant_max: int | None = None,
    eps: float | None = None,
    *_: Any,
    result: Sequence[TensorType],
    **__: Any,
) -> tuple[Node, Node]:
    least = float(np.finfo(FLOAT32).tiny) if eps is None else eps
    return Blocks(x.shape, sizes).choose(x, _limits(dtype, quant_min, quant_max), least, mapping, result[0].shape)


@imports_stepwise("quantized_decomposed::choose_qparams")
def choose_per_tensor(x: Node, low: int, high: int, eps: float, _: torch.dtype) -> tuple[Node, Node]:
    return Blocks(x.shape, x.shape).choose(x, (low, high), eps, "ASYMMETRIC", (1,))


@imports_stepwise("quantized_decomposed::choose_qparams_symmetric")
def choose_symmetric(x: Node, low: int, high: int, eps: float, _: torch.dtype) -> tuple[Node, Node]:
    return Blocks(x.shape, x.shape).choose(x, (low, high), eps, "SYMMETRIC", (1,))


@imports_stepwise("quantized_decomposed::choose_qparams_per_token")
def choose_per_token(x: Node, _: torch.dtype) -> tuple[Node, Node]:
    high = _BYTES[1]
    return _along_rows(x, x.shape[-1]).choose(
        x, (-high, high), _LEAST_TOKEN_PEAK / high, "SYMMETRIC", (*x.shape[:-1], 1)
    )


@imports_stepwise(
    "quantized_decomposed::choose_qparams_per_token_asymmetric",
    "quantized_decomposed::_choose_qparams_per_token_asymmetric_impl",
)
def choose_per_token_asymmetric(x: Node, _: torch.dtype) -> tuple[Node, Node]:
    least = float(np.finfo(FLOAT32).eps)
    return _along_rows(x, x.shape[-1]).choose(x, _BYTES, least, "ASYMMETRIC", (*x.shape[:-1], 1))


@imports_stepwise("torchao::quantize_affine")
def quantize_affine(
    x: Node,
    sizes: Sequence[Dim],
    scale: Node,
    zero_point: Node | None,
    dtype: torch.dtype,
    quant_min: int | None = None,
    quant_max: int | None = None,
    *,
    result: TensorType,
) -> Node:
    return Blocks(x.shape, sizes).quantize(x, scale, zero_point, _limits(dtype, quant_min, quant_max), result.dtype)


@imports_stepwise("torchao::dequantize_affine")
def dequantize_affine(
    x: Node,
    sizes: Sequence[Dim],
    scale: Node,
    zero_point: Node | None,
    dtype: torch.dtype,
    quant_min: int | None = None,
    quant_max: int | None = None,
    output_dtype: Any = None,
    *,
    result: TensorType,
) -> Node:
    return Blocks(x.shape, sizes).dequantize(x, scale, zero_point, _limits(dtype, quant_min, quant_max), result.dtype)


@imports_stepwise("quantized_decomposed::quantize_per_token")
def quantize_per_token(x: Node, scales: Node, zeros: Node, low: int, high: int, _: Any, *, result: TensorType) -> Node:
    return _along_rows(x, x.shape[-1]).quantize(x, scales, zeros, (low, high), result.dtype)


@imports_stepwise("quantized_decomposed::dequantize_per_token")
def dequantize_per_token(x: Node, scales: Node, zeros: Node, low: int, high: int, *_: Any, result: TensorType) -> Node:
    return _along_rows(x, x.shape[-1]).dequantize(x, scales, zeros, (low, high), result.dtype)


@imports_stepwise("quantized_decomposed::quantize_per_channel_group")
def quantize_groups(
    x: Node, scales: Node, zeros: Node, low: int, high: int, _: Any, size: int, *, result: TensorType
) -> Node:
    return _along_rows(x, min(size, static(x.shape[-1]))).quantize(x, scales, zeros, (low, high), result.dtype)


@imports_stepwise("quantized_decomposed::dequantize_per_channel_group")
def dequantize_groups(
    x: Node, scales: Node, zeros: Node | None, low: int, high: int, _: Any, size: int, __: Any, *, result: TensorType
) -> Node:
    return _along_rows(x, min(size, static(x.shape[-1]))).dequantize(x, scales, zeros, (low, high), result.dtype)


@imports_stepwise("quantized_decomposed::embedding_byte")
def embedding_of_bytes(
    table: Node, scales: Node, zeros: Node | None, low: int, high: int, indices: Node, *, result: TensorType, **_: Any
) -> Node:
    block = static(table.type.size) // static(scales.type.size)
    return take(_along_rows(table, block).dequantize(table, scales, zeros, (low, high), result.dtype), 0, indices)


@imports_stepwise("quantized_decomposed::embedding_4bit")
def embedding_of_nibbles(table: Node, *arguments: Any, result: TensorType, **_: Any) -> Node:
    """The earlier weight is a byte's high half."""
    if not (table := unnoted(table)).is_constant:
        raise Declined
    nibbles = np.stack([table.data >> 4, table.data & 15], -1).reshape(len(table.data), -1)
    (scales, zeros), indices = arguments[:2], arguments[-1]
    return embedding_of_bytes(build.constant(nibbles.astype(INT8) - 8), scales, zeros, -8, 7, indices, result=result)


@imports_stepwise("_int_mm")
def product_of_bytes(a: Node, b: Node) -> Node:
    """With quantized weights it is summed in float32, as the layer's result will be."""
    if not (isinstance(b.op, ops.Transpose) and b.inputs[0].op == Note("integers")):
        return matmul(build.cast(a, INT32), build.cast(b, INT32))
    return noted("product", build.cast(matmul(build.cast(a, FLOAT32), build.cast(b, FLOAT32)), INT32), a, b)
