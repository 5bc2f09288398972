"""Writes TOSA 1.0 flatbuffers with Arm's serializer."""

from __future__ import annotations

import struct
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from lowtide.errors import UnsupportedError
from lowtide.ir.contents import Contents
from lowtide.ir.memory import align
from lowtide.targets.tosa.tensors import INT48, Tensor, in_order

_DTYPES = {
    "bool": "BOOL",
    "int8": "INT8",
    "uint8": "INT8",  # a tensor has no sign of its own: the rescale that reads it says so
    "int16": "INT16",
    "int32": "INT32",
    "int64": "INT48",
    "float16": "FP16",
    "bfloat16": "BF16",
    "float32": "FP32",
}
# The serializer's name for an operator's attributes, where it is not the operator's in title case.
_ATTRIBUTE_NAMES = {"ARGMAX": "ArgMax", "INTDIV": "IntDiv", "MATMUL": "MatMul"}
_WITH_NAN_MODE = ("ARGMAX", "CLAMP", "MAXIMUM", "MINIMUM", "MAX_POOL2D", "REDUCE_MAX", "REDUCE_MIN")
_SHARED_SIZE = 8  # constants up to this size, such as shapes and zero points, are written once
_APPENDED_BYTES = 4096
_DATA_FIELD = 10  # where a tensor's vtable locates its fourth field, the data
_LENGTH, _ALIGNMENT = struct.Struct("<I"), 8
_MAX_FILE = 2**31 - 1


def serialize(inputs: Sequence[Tensor], outputs: Sequence[Tensor], places: Mapping[Tensor, int]) -> bytearray:
    """A tensor's name ends with the place in the graph of the node that it was made for."""
    import tosa_serializer as tosa

    writer = tosa.TosaSerializer("", targetMajor=1, targetMinor=0, targetPatch=0, targetDraft=False)
    block = writer.currRegion.currBasicBlock
    names: dict[Tensor, str] = {}
    shared: dict[object, str] = {}
    weights: dict[bytes, np.ndarray] = {}
    for tensor in dict.fromkeys([*inputs, *in_order(outputs)]):
        name = names[tensor] = f"{tensor.operator.lower() or 'input'}_{len(names)}_of_{places[tensor]}"
        dtype = (
            tosa.DType.SHAPE if tensor.operator == "CONST_SHAPE" else getattr(tosa.DType, _DTYPES[tensor.dtype.name])
        )
        if tensor.data is None:
            block.addTensor(name, tensor.shape, dtype)
            if tensor.operator:
                operands = [names[source] for source in tensor.inputs]
                writer.addOperator(getattr(tosa.Op, tensor.operator), operands, [name], _attributes(tosa, tensor))
            continue
        if tensor.data.size <= _SHARED_SIZE:
            names[tensor] = shared.setdefault((dtype, tensor.shape, tensor.data.tobytes()), name)
        if tensor.data.nbytes > _APPENDED_BYTES and tensor.dtype != INT48:
            writer.addConst(tensor.shape, dtype, np.zeros(1, tensor.dtype), name)
            weights[name.encode()] = tensor.data
        elif names[tensor] == name:
            writer.addConst(tensor.shape, dtype, np.ascontiguousarray(tensor.data), name)
    for tensor in inputs:
        block.addInput(names[tensor])
    for tensor in outputs:
        block.addOutput(names[tensor])
    return _with_weights(writer.serialize(), weights)


def places_of(file: bytes | bytearray, operators: Sequence[int]) -> list[int]:
    """For some operators of a file from `serialize`, by their numbers, the places of their nodes."""
    block = _block(file)
    return [int(block.Operators(number).Outputs(0).rpartition(b"_")[2]) for number in operators]


def _block(file: bytes | bytearray) -> Any:
    from tosa.TosaGraph import TosaGraph

    return TosaGraph.GetRootAs(file).Regions(0).Blocks(0)


def _with_weights(outline: bytes, weights: dict[bytes, np.ndarray]) -> bytearray:
    """Append each weight as a vector, and point its tensor there. The serializer would hold three copies of it."""
    block = _block(outline)
    places, end = [], len(outline)
    contents = Contents()
    starts: dict[Hashable, int] = {}  # equal weights share a vector
    for tensor in map(block.Tensors, range(block.TensorsLength() if weights else 0)):
        if (data := weights.get(tensor.Name())) is not None:
            start = starts.setdefault(contents.key(data), align(end + _LENGTH.size, _ALIGNMENT))
            places.append((tensor._tab.Pos + tensor._tab.Offset(_DATA_FIELD), start, data))
            end = max(end, start + data.nbytes)
    if end > _MAX_FILE:
        raise UnsupportedError(f"a TOSA file holds at most 2 GiB, and this one needs {end} bytes: quantize the model")
    file = bytearray(end)
    file[: len(outline)] = outline
    for field, start, data in places:
        _LENGTH.pack_into(file, field, start - _LENGTH.size - field)
        _LENGTH.pack_into(file, start - _LENGTH.size, data.nbytes)
        np.ndarray(data.shape, data.dtype, file, start)[...] = data
    return file


def _attributes(tosa: Any, tensor: Tensor) -> Any:
    values = dict(tensor.attributes)
    if tensor.operator in _WITH_NAN_MODE:
        values["nan_mode"] = tosa.NanPropagationMode.PROPAGATE
    if "acc_type" in values:
        values["acc_type"] = getattr(tosa.DType, _DTYPES[values["acc_type"].name])
    for key, enum in (("rounding_mode", tosa.RoundingMode), ("mode", tosa.ResizeMode)):
        if key in values:
            values[key] = getattr(enum, values[key])
    name = _ATTRIBUTE_NAMES.get(tensor.operator) or "".join(map(str.capitalize, tensor.operator.split("_")))
    attributes = tosa.TosaSerializerAttribute()
    getattr(attributes, f"{name}Attribute")(**values)
    return attributes
