"""A graph as an OpenVINO model.

Inside the model, every float or quantized tensor holds float32 numbers. A quantized one passes through a FakeQuantize,
from which OpenVINO chooses its integer kernels.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from lowtide.ir import Graph, Node, Quant, TensorType, ops
from lowtide.ir.types import BFLOAT16, FLOAT32
from lowtide.passes.precision import NARROW_FLOATS
from lowtide.passes.quotients import before_steps
from lowtide.runtime.openvino import as_tensor
from lowtide.targets.openvino.floats import float_constant, passes_bfloat16, rounded
from lowtide.targets.openvino.operators import OPERATORS, element_type, exact_quotient, opset, ov
from lowtide.targets.openvino.sizes import Sizes, pattern, reshaped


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
    elif type.dtype == BFLOAT16:
        real = rounded(real, BFLOAT16)
    return (
        real if real.get_element_type() == element_type(type.dtype) else opset.convert(real, element_type(type.dtype))
    )


def _constant(data: np.ndarray) -> Any:
    """It shares the array where it can, so the model must not outlive the graph."""
    shareable = data.flags.c_contiguous and data.flags.writeable
    return ov.op.Constant(as_tensor(data if shareable else np.array(data, order="C")), shareable)


def _is_extreme_operand(constant: Node, graph: Graph) -> bool:
    is_weight = all(isinstance(user.op, ops.Conv | ops.Linear) for user in graph.users[constant])
    return constant.dtype == FLOAT32 and not is_weight and passes_bfloat16(constant.data)


def _keeps_quantization(node: Node) -> bool:
    alike = all(source.quant == node.quant for source in node.inputs if source.type.real.is_float)
    return node.op.selects and alike


def _holds_several_constants(node: Node) -> bool:
    while node.op.selects and len(node.inputs) == 1:
        (node,) = node.inputs
    return node.is_constant and node.data.size > 1


def _scaled_by_channel(graph: Graph) -> set[Node]:
    """The operations that may have scaled or shifted each channel by its own constant since the last FakeQuantize."""
    found: set[Node] = set()
    for node in graph.operations:
        scales = isinstance(node.op, ops.Binary) and any(map(_holds_several_constants, node.inputs))
        if scales or any(x in found and not x.quant for x in node.inputs):
            found.add(node)
    return found


def _fenced(real: Any) -> Any:
    """The same to a FakeQuantize, but nothing before it can be folded into one.

    The CPU plugin folds a constant for each channel into a FakeQuantize after it has noted that one range serves all
    channels, and its kernel then gives them all the first channel's constant.
    """
    return opset.maximum(real, np.finfo(np.float32).min)


def _reads_tied_table(node: Node, graph: Graph) -> bool:
    table = node.inputs[0]
    return isinstance(node.op, ops.Take) and table.is_constant and table.type.is_float and len(graph.users[table]) > 1


def _apart_from_table(rows: Any, node: Node) -> Any:
    """The same rows. The CPU plugin would move a scale or a function that follows them into a copy of the table."""
    return opset.maximum(rows, np.full([abs(size) for size in pattern(node.shape[-1:])], -np.inf, np.float32))


def convert(graph: Graph) -> Any:
    """The model takes and gives a scalar as a vector of one. Each result has a node of its own, as it must."""
    parameters = [opset.parameter(pattern(node.shape) or [1], element_type(node.dtype)) for node in graph.inputs]
    sizes = Sizes(graph, parameters)
    values: dict[Node, Any] = {}
    scaled, stepped = _scaled_by_channel(graph), before_steps(graph)
    delicate = {node for node in before_steps(graph, outputs=True) if node.op == ops.Binary("div")}
    for node, parameter in zip(graph.inputs, parameters, strict=True):
        values[node] = _real(parameter if node.rank else reshaped(parameter, ()), node.type)
    for node in graph.nodes[len(graph.inputs) :]:
        if node.is_constant and _is_extreme_operand(node, graph):
            values[node] = float_constant(node.data)
        elif node.is_constant:
            values[node] = _real(_constant(node.data), node.type)
        else:
            operator = exact_quotient if node in delicate else OPERATORS[type(node.op)]
            value = operator(sizes, node, node.op, *(values[source] for source in node.inputs))
            if node.inputs and _reads_tied_table(node, graph):
                value = _apart_from_table(value, node)
            if node.quant and not _keeps_quantization(node):
                value = _fake_quantize(_fenced(value) if node in scaled else value, node.quant)
            elif node in stepped and node.dtype in NARROW_FLOATS and not node.op.selects:
                value = rounded(value, node.dtype)
            values[node] = value
    results = [sizes.reshaped(_stored(values[node], node.type), node.shape or (1,)) for node in graph.outputs]
    model = ov.Model([opset.result(value) for value in results], parameters + sizes.parameters, "forward")
    # Otherwise a float input to int8 weights is quantized anew on each call.
    model.set_rt_info("0", ["runtime_options", "DYNAMIC_QUANTIZATION_GROUP_SIZE"])
    return model
