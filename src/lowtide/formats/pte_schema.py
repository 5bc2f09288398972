"""The slots and tags of ExecuTorch's program flatbuffer, as far as Lowtide uses it."""

import ml_dtypes
import numpy as np

from lowtide.formats.flat import BOOL, F64, I8, I32, I64, U8, U32, U64, Table, Union, Vector

SCALAR_TYPES: dict[np.dtype, int] = {
    np.dtype(np.uint8): 0,
    np.dtype(np.int8): 1,
    np.dtype(np.int16): 2,
    np.dtype(np.int32): 3,
    np.dtype(np.int64): 4,
    np.dtype(np.float16): 5,
    np.dtype(np.float32): 6,
    np.dtype(np.float64): 7,
    np.dtype(np.bool_): 11,
    np.dtype(ml_dtypes.bfloat16): 15,
}
DTYPES = {code: dtype for dtype, code in SCALAR_TYPES.items()}
IN_SEGMENT = 1

_TENSOR = Table(
    scalar_type=I8,
    storage_offset=None,
    sizes=Vector(I32),
    dim_order=Vector(U8),
    requires_grad=None,
    constant=U32,
    allocation=Table(arena=U32, offset_low=U32, offset_high=U32),
    layout=None,
    dynamic=I8,
    extra=Table(mutable_segment=None, name=str, is_external=BOOL),
)
_VALUE = Union(
    Null=Table(),
    Int=Table(value=I64),
    Bool=Table(value=BOOL),
    Double=Table(value=F64),
    Tensor=_TENSOR,
    String=Table(value=str),
    IntList=Table(items=Vector(I64)),
    DoubleList=Table(items=Vector(F64)),
    BoolList=Table(items=Vector(BOOL)),
    TensorList=Table(items=Vector(I32)),
    OptionalTensorList=Table(items=Vector(I32)),
)
_CALL = Table(index=I32, args=Vector(I32))
_JUMP = Table(condition=I32, destination=I32)
_INSTRUCTION = Union(KernelCall=_CALL, DelegateCall=_CALL, Move=Table(), Jump=_JUMP, Free=Table())
_CHAIN = Table(
    inputs=Vector(I32),
    outputs=Vector(I32),
    instructions=Vector(Table(call=_INSTRUCTION)),
)
_DELEGATE = Table(
    backend=str,
    payload=Table(location=I8, segment=U32),
    specs=Vector(Table(key=str, value=Vector(U8))),
)
_PLAN = Table(
    name=str,
    containers=Table(inputs=str, outputs=str),
    values=Vector(Table(value=_VALUE)),
    inputs=Vector(I32),
    outputs=Vector(I32),
    chains=Vector(_CHAIN),
    operators=Vector(Table(name=str, overload=str)),
    delegates=Vector(_DELEGATE),
    arenas=Vector(I64),
)
_OFFSETS = Table(segment=U32, offsets=Vector(U64))
PROGRAM = Table(
    version=U32,
    plans=Vector(_PLAN),
    constant_buffer=Vector(Table(data=memoryview)),
    inline_payloads=Vector(Table(data=memoryview)),
    segments=Vector(Table(offset=U64, size=U64)),
    constants=_OFFSETS,
    mutable_segments=Vector(_OFFSETS),
    named_data=Vector(Table(key=str, segment=U32)),
)
