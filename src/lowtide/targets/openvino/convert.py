"""A graph as an OpenVINO model.

Inside the model, every float or quantized tensor holds float32 numbers. A quantized one passes through a FakeQuantize,
from which OpenVINO chooses its integer kernels.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from lowtide.ir import Graph, Node, Quant, TensorType, ops
from lowtide.ir.types import FLOAT32
from lowtide.runtime.openvino import as_tensor
from lowtide.targets.openvino.operators import OPERATORS, element_type, opset, ov


def _real(stored: Any, type: TensorType) -> Any:
    if type.dtype == FLOAT32 or not type.real.is_float:
        return stored
    real = opset.convert(stored, ov.Type.f32)
    if not type.quant:
        return real
    if type.quant.zero_point:
        real = opset.subtract(real, np.float32(type.quant.zero_point))
    return opset.multiply(real, type.quant.scale_array(type.rank))


def _fake_quantize(real: Any, quant: Quant, to_integers: bool = False) -> Any:
    low, high = quant.limits
    ends = [np.float32((limit - quant.zero_point) * quant.scale) for limit in (low, high)]
    results = [np.float32(low), np.float32(high)] if to_integers else ends
    return opset.fake_quantize(real, *ends, *results, high - low + 1)


def _stored(real: Any, type: TensorType) -> Any:
    if type.quant:
        real = _fake_quantize(real, type.quant, to_integers=True)
    return (
        real if real.get_element_type() == element_type(type.dtype) else opset.convert(real, element_type(type.dtype))
    )


def convert(graph: Graph) -> Any:
    parameters = [opset.parameter(node.type.sizes, element_type(node.dtype)) for node in graph.inputs]
    values: dict[Node, Any] = {}
    for node, parameter in zip(graph.inputs, parameters, strict=True):
        values[node] = _real(parameter, node.type)
    for node in graph.nodes[len(graph.inputs) :]:
        if node.is_constant:
            values[node] = _real(ov.op.Constant(as_tensor(np.array(node.data, order="C")), False), node.type)
            continue
        value = OPERATORS[type(node.op)](node, node.op, *(values[source] for source in node.inputs))
        keeps_steps = (
            node.op.selects
            and not isinstance(node.op, ops.Pad)
            and all(source.quant == node.quant for source in node.inputs if source.type.real.is_float)
        )
        values[node] = _fake_quantize(value, node.quant) if node.quant and not keeps_steps else value
    results = [opset.result(_stored(values[node], node.type)) for node in graph.outputs]
    return ov.Model(results, parameters, "forward")
