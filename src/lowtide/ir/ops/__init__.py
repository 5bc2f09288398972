"""The operators. Each one's docstring is its reference."""

from lowtide.ir.ops.base import OPS, Op, Order, Unquantized, along, indexed_place, inverse, reorder, replaced
from lowtide.ir.ops.boxes import RoiAlign, Suppress
from lowtide.ir.ops.elementwise import Binary, Cast, Clamp, Elementwise, Unary, Where
from lowtide.ir.ops.movement import (
    Broadcast,
    Concat,
    Gather,
    Indexed,
    Movement,
    Pad,
    Reshape,
    Scatter,
    Slice,
    Take,
    Transpose,
)
from lowtide.ir.ops.packed import Packed, PackedLinear, PackedTake
from lowtide.ir.ops.pooling import Pool, PoolIndices, Resize
from lowtide.ir.ops.products import Conv, Linear, MatMul, channels_last_order
from lowtide.ir.ops.reductions import ArgReduce, Normalize, Reduce, Softmax
from lowtide.ir.ops.sequences import ArgSort, Cumulate, Cumulation, Fourier
from lowtide.ir.ops.sources import Constant, Foreign, Input, Iota, Operand
from lowtide.ir.ops.updates import Combination, Put

__all__ = [
    "OPS", "ArgReduce", "ArgSort", "Binary", "Broadcast", "Cast", "Clamp", "Combination", "Concat", "Constant", "Conv",
    "Cumulate", "Cumulation", "Elementwise", "Foreign", "Fourier", "Gather", "Indexed", "Input", "Iota", "Linear",
    "MatMul", "Movement", "Normalize", "Op", "Operand", "Order", "Packed", "PackedLinear", "PackedTake", "Pad", "Pool",
    "PoolIndices", "Put", "Reduce", "Reshape", "Resize", "RoiAlign", "Scatter", "Slice", "Softmax", "Suppress", "Take",
    "Transpose", "Unary", "Unquantized", "Where", "along", "channels_last_order", "indexed_place", "inverse", "reorder",
    "replaced",
]  # fmt: skip
