"""Models that PT2E has quantized. Its quantize and dequantize calls become casts, which then fold into types."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from lowtide.errors import UnsupportedError
from lowtide.frontend.aten.table import imports
from lowtide.frontend.packed import pack_layers
from lowtide.frontend.packed.blocks import Blocks
from lowtide.frontend.packed.notes import unnoted
from lowtide.frontend.tensors import numpy_dtype
from lowtide.ir import Graph, Node, Quant, build, ops, originating
from lowtide.ir.types import FLOAT32, INT8, INT16, UINT8


@dataclass(frozen=True)
class _Parameters:
    """Each is a number or a tensor. Where they make no `Quant`, the call is imported as its arithmetic."""

    scale: Any
    zero_point: Any
    dtype: torch.dtype
    axis: int | None = None

    @property
    def quant(self) -> Quant | None:
        """A type holds neither scales that are computed at run time, nor zero points that differ by channel."""
        given = (self.scale, self.zero_point or 0)
        if any(isinstance(value, Node) and not value.is_constant for value in given):
            return None
        scales, zeros = (np.ravel(value.data if isinstance(value, Node) else value) for value in given)
        quant = Quant(numpy_dtype(self.dtype), tuple(scales.astype(np.float32).tolist()), int(zeros[0]), self.axis)
        return quant if (zeros == zeros[0]).all() else None

    def blocks(self, x: Node) -> Blocks:
        return Blocks(x.shape, [1 if axis == self.axis else size for axis, size in enumerate(x.shape)])


def _quantized(x: Node, parameters: _Parameters, low: int, high: int) -> Node:
    quant = parameters.quant
    if quant and x.is_constant:
        return build.constant(np.clip(quant.quantize(x.data), low, high), quant=quant)
    if quant and quant.axis is None:
        x = build.quantize(x, quant)
        # A symmetric range leaves out the lowest integer. One step, in a saturated value, is not worth a clamp.
        if low <= quant.limits[0] + 1 and high == quant.limits[1]:
            return x
        return build.clamp(x, (low - quant.zero_point) * quant.scale, (high - quant.zero_point) * quant.scale, quant)
    dtype = numpy_dtype(parameters.dtype)
    return parameters.blocks(x).quantize(x, parameters.scale, parameters.zero_point, (low, high), dtype)


def _dequantized(x: Node, parameters: _Parameters, low: int, high: int) -> Node:
    x, quant = unnoted(x), parameters.quant
    if quant and x.is_constant:
        x = build.constant(x.data, quant=quant)
    if not x.quant:
        return parameters.blocks(x).dequantize(x, parameters.scale, parameters.zero_point, (low, high), FLOAT32)
    if x.quant != quant:
        raise UnsupportedError(f"it reads {x.type} with another scale or zero point")
    return Node(ops.Cast(FLOAT32), [x])  # folding a constant here would lose its integers


@imports("quantized_decomposed::quantize_per_tensor")
def quantize_per_tensor(x: Node, scale: Any, zero_point: Any, low: int, high: int, dtype: torch.dtype) -> Node:
    return _quantized(x, _Parameters(scale, zero_point, dtype), low, high)


@imports("quantized_decomposed::quantize_per_channel")
def quantize_per_channel(x: Node, scales: Any, zeros: Any, axis: int, low: int, high: int, dtype: torch.dtype) -> Node:
    return _quantized(x, _Parameters(scales, zeros, dtype, axis % x.rank), low, high)


@imports("quantized_decomposed::dequantize_per_tensor")
def dequantize_per_tensor(
    x: Node, scale: Any, zero_point: Any, low: int, high: int, dtype: torch.dtype, *, out_dtype: Any = None
) -> Node:
    return _dequantized(x, _Parameters(scale, zero_point, dtype), low, high)


@imports("quantized_decomposed::dequantize_per_channel")
def dequantize_per_channel(
    x: Node, scales: Any, zeros: Any, axis: int, low: int, high: int, dtype: torch.dtype, *, out_dtype: Any = None
) -> Node:
    return _dequantized(x, _Parameters(scales, zeros, dtype, axis % x.rank), low, high)


def fold_quantization(graph: Graph) -> Graph:
    """An operation between dequantized operands and a quantized result becomes one node on integers."""
    graph = pack_layers(graph)
    if not any(node.quant for node in graph.nodes):
        return graph
    wanted = _wanted(graph)
    new: dict[Node, Node] = {}
    reals: dict[Node, Node] = {}

    def real(node: Node) -> Node:
        if node not in reals:
            reals[node] = build.cast(new[node], FLOAT32) if new[node].quant else new[node]
        return reals[node]

    for node in graph.nodes:
        with originating(node.origin):
            inputs = [new[source] for source in node.inputs]
            if node.is_constant and node.quant:
                new[node] = _stored(node, node.quant)
            elif _is_conversion(node):
                new[node] = build.quantize(inputs[0], _signed(node.quant)) if node.quant else inputs[0]
            elif on_integers := _on_integers(node, inputs, _signed(node.quant) if node.quant else wanted.get(node)):
                new[node] = on_integers
            else:
                new[node] = Node(node.op, list(map(real, node.inputs))) if node.inputs else node
    outputs = (build.quantize(new[node], node.quant) if node.quant else real(node) for node in graph.outputs)
    return Graph(graph.inputs, tuple(outputs))


def _is_conversion(node: Node) -> bool:
    return node.op == ops.Cast(FLOAT32) and bool(node.quant or node.inputs[0].quant)


def _signed(quant: Quant) -> Quant:
    """Targets compute on signed integers."""
    return replace(quant, dtype=INT8, zero_point=quant.zero_point - 128) if quant.dtype == UINT8 else quant


def _stored(constant: Node, quant: Quant) -> Node:
    """A bias is kept in float, and each target rounds it again."""
    if quant.dtype not in (INT8, UINT8, INT16):
        return build.cast(constant, FLOAT32)
    return build.quantize(constant, _signed(quant))


def _wanted(graph: Graph) -> dict[Node, Quant]:
    """The quantization that all of a tensor's readers give it, directly or after clamping or moving it."""
    outputs = set(graph.outputs)
    wanted: dict[Node, Quant] = {}

    def given_by(user: Node) -> Quant | None:
        if _is_conversion(user):
            return user.quant and _signed(user.quant)
        return wanted.get(user) if user.op.selects or isinstance(user.op, ops.Clamp) else None

    for node in reversed(graph.operations):
        given = set(map(given_by, graph.users[node]))
        if node not in outputs and node.dtype == FLOAT32 and len(given) == 1 and (quant := given.pop()):
            wanted[node] = quant
    return wanted


def _on_integers(node: Node, inputs: list[Node], quant: Quant | None) -> Node | None:
    """The node with quantized operands, or None if it has to compute in float."""
    if quant and node.op == ops.Binary("div") and inputs[0].is_constant and (inputs[0].data == 1).all():
        inputs = [build.quantize(inputs[0], inputs[0].quant or Quant(quant.dtype, (1.0,))), inputs[1]]  # a reciprocal
    operands = [
        x for x in (inputs[:2] if isinstance(node.op, ops.Conv | ops.Linear) else inputs) if x.type.real.is_float
    ]
    if not operands or not all(x.quant for x in operands) or isinstance(node.op, ops.Foreign):
        return None
    x = inputs[0]
    match node.op:
        case ops.Transpose(order):
            return build.transpose(x, order)
        case ops.Reshape(shape) if x.quant and (x.quant.axis is None or (x.quant.axis, shape[0]) == (0, x.shape[0])):
            return build.reshape(x, shape)
        case ops.Conv() | ops.Linear():
            weight = inputs[1].quant
            assert weight
            symmetric = weight.axis in (None, 0) and (weight.zero_point == 0 or not inputs[1].is_constant)
            inputs = [*inputs[:2], *(build.cast(bias, FLOAT32) for bias in inputs[2:])]
            return Node(node.op, inputs, quant) if quant and symmetric else None
    if any(operand.quant and operand.quant.axis is not None for operand in operands):
        return None
    if node.op.selects and not isinstance(node.op, ops.Concat | ops.Pad):
        return Node(node.op, inputs)
    if quant and isinstance(node.op, ops.Clamp) and x.quant == quant and quant.saturates_at(node.op.low, node.op.high):
        return x
    if quant and (node.op.selects or isinstance(node.op, ops.Where)):
        inputs = [build.quantize(source, quant) if source.quant else source for source in inputs]
    return Node(node.op, inputs, quant) if quant else None
