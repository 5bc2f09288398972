"""The payload of ExecuTorch's XNNPACK delegate: a short header, a flatbuffer, and any constants that it holds."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from lowtide.formats import container, flat
from lowtide.formats.flat import F32, I16, I32, U8, U32, U64, Table, Union, Vector
from lowtide.formats.pte import SLACK
from lowtide.ir.memory import align

NO_VALUE = 0xFFFF_FFFF
MAX_RANK = 6
MAX_EXTERNALS = 4096
EXTERNAL_INPUT, EXTERNAL_OUTPUT = 1, 2
TRANSPOSED_WEIGHTS = 0x01
ALIGN_CORNERS = 0x08
KEEP_DIMS = 0x40

DATATYPES = {"float32": 1, "float16": 2, "int8": 3, "uint8": 4, "int32": 5, "bfloat16": 14}
PER_CHANNEL_DATATYPES = {"int8": 6, "int32": 7}
PACKED_DATATYPES = {8: 6, 4: 8}  # by bits, with a scale for each row
BLOCKWISE_INT4 = 10
PER_ROW_INT8 = 9  # each row gets its scale and zero point as it comes


def _numbers(names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), U32)


_TAIL = _numbers("a output flags")
_UNARY = Table(**_TAIL)
_BINARY = Table(**_numbers("a b output flags"))
_WITH_ALPHA = Table(alpha=F32, **_TAIL)
_CONCAT = Table(**_numbers("axis a b c d output flags e"))
_WINDOW = _numbers("top right bottom left size_y size_x stride_y stride_x dilation_y dilation_x")
_POOL = Table(**_WINDOW, **_TAIL)
_CONV = Table(**_WINDOW, **_numbers("group_inputs group_outputs groups adjust_y adjust_x a b c output flags"))

# In every node, `a` to `e` are the operands.
_NODE = Union(
    Add=_BINARY,
    FullyConnected=Table(**_numbers("a b c output flags")),
    Softmax=_UNARY,
    Sigmoid=_UNARY,
    Transpose=Table(rank=U32, order=Vector(U32), **_TAIL),
    Clamp=_UNARY,
    Conv=_CONV,
    Divide=_BINARY,
    ResizeBilinear=Table(height=U32, width=U32, **_TAIL),
    Pad=Table(before=Vector(U32), after=Vector(U32), value=F32, **_TAIL),
    AveragePool=_POOL,
    Minimum=_BINARY,
    DepthwiseConv=None,
    MaxPool=_POOL,
    Multiply=_BINARY,
    Subtract=_BINARY,
    Floor=_UNARY,
    Convert=_UNARY,
    GlobalAveragePool=_UNARY,
    Reshape=Table(rank=U32, shape=Vector(U32), **_TAIL),
    ArgMaxPool=None,
    SquareRoot=_UNARY,
    Ceiling=_UNARY,
    Hardswish=_UNARY,
    LeakyRelu=_WITH_ALPHA,
    Maximum=_BINARY,
    Negate=_UNARY,
    Square=None,
    Elu=_WITH_ALPHA,
    Abs=_UNARY,
    Prelu=_BINARY,
    Concat2=_CONCAT,
    Concat3=_CONCAT,
    Concat4=_CONCAT,
    Slice=Table(rank=U32, starts=Vector(U32), sizes=Vector(U32), **_TAIL),
    Attention=None,
    BatchMatMul=_BINARY,
    Concat5=_CONCAT,
    TransposedConv=_CONV,
    ReciprocalSquareRoot=_UNARY,
    Log=_UNARY,
    Gelu=_UNARY,
    Tanh=_UNARY,
    Exp=_UNARY,
    Sin=_UNARY,
    Copy=_UNARY,
    Cos=_UNARY,
)
_TENSOR = Table(datatype=I16, rank=U32, sizes=Vector(U32), **_numbers("constant external flags id"))
_STORED_SCALES = _numbers("scales_constant scale_count")
_QUANT = Union(
    PerChannel=Table(scales=Vector(F32), axis=I32, **_STORED_SCALES),
    PerTensor=Table(scale=F32, zero_point=I32),
    PerRow=Table(row_axes=I32),
    PerBlock=Table(scales=None, axis=I32, block=I32, old_scales=None, **_STORED_SCALES),
)
GRAPH = Table(
    version=str,
    nodes=Vector(Table(node=_NODE, debug_handle=None, clamp=Table(low=F32, high=F32))),
    values=Vector(Table(value=Union(Tensor=_TENSOR, Quantized=Table(tensor=_TENSOR, quant=_QUANT)))),
    externals=U32,
    inputs=Vector(U32),
    outputs=Vector(U32),
    constant_buffers=None,
    buffer_sizes=None,
    constants=Vector(Table(offset=U64, size=U64, key=str)),
)

_OUTLINE = Table(version=None, nodes=Vector(Table()), values=Vector(Table(kind=U8)))  # a union starts with its tag
_QUANTIZED = 2
_MAGIC = b"XH00"
_NAMED = 2**64 - 1  # the offset of a constant that is not in the payload
_HEADER = struct.Struct("<4x4sHIIIQ2x")  # magic, its length, then the flatbuffer's and the constants' offset and size


def survey_payload(payload: memoryview) -> tuple[int, bool]:
    """How many nodes any writer's payload has, and whether it has a quantized tensor."""
    if len(payload) >= _HEADER.size and (header := _HEADER.unpack_from(payload))[0] == _MAGIC:
        payload = payload[header[2] : header[2] + header[3]]
    graph = flat.read(_OUTLINE, payload)
    return len(graph["nodes"]), any(entry["kind"] == _QUANTIZED for entry in graph["values"])


def write_payload(graph: flat.Record, constants: Mapping[str, np.ndarray], inline: bool) -> bytearray:
    """Values refer to `constants` by position, counted from 1. Unless they are `inline`, they are named data."""
    held = list(constants.values()) if inline else []
    offsets, held_size = container.place(held)
    entries: list[flat.Record]
    if inline:
        entries = [{"offset": offset, "size": array.nbytes} for offset, array in zip(offsets, held, strict=True)]
    else:
        entries = [{"offset": _NAMED, "size": array.nbytes, "key": key} for key, array in constants.items()]
    body = flat.write(GRAPH, {"version": "0", "constants": [{}, *entries], **graph}, b"XN01")
    start = align(_HEADER.size + len(body), container.ALIGNMENT)
    payload = bytearray(start + held_size + SLACK)
    _HEADER.pack_into(payload, 0, _MAGIC, _HEADER.size - 2, _HEADER.size, len(body), start, held_size)
    payload[_HEADER.size : _HEADER.size + len(body)] = body
    for offset, array in zip(offsets, held, strict=True):
        np.ndarray(array.shape, array.dtype, payload, start + offset)[...] = array
    return payload
