"""Random packed matrices of every format, and graphs that read them."""

from random import Random

import numpy as np

from lowtide.ir import Graph, TensorType, build
from lowtide.ir.blocks import ROTATION, BlockMatrix, rotated, rounded_in_blocks, stored_values
from lowtide.ir.memory import ceil_div
from lowtide.ir.packed import PackedWeights
from lowtide.ir.types import BFLOAT16, FLOAT16, FLOAT32, INT8, INT32, INT64, UINT8


def random_matrix(seed):
    random, numbers = Random(seed), np.random.default_rng(seed)
    bits, rows = (4, 8)[seed % 2], random.choice([1, 7, 16, 33, 64, 100])
    depth = random.choice([5, 17, 32, 40, 64, 96, 131, 256])
    block = min(random.choice([8, 16, 24, 32, 32, 32, 64, depth]), depth)
    shape, dtype = (rows, ceil_div(depth, block)), [FLOAT32, FLOAT16, BFLOAT16, INT8, UINT8][seed % 5]
    steps = numbers.integers(-(1 << bits - 1), 1 << bits - 1, (rows, depth))
    units = numbers.uniform(1e-3, 2e-3, rows).astype(FLOAT32) if dtype.itemsize == 1 else None
    scales = numbers.normal(size=shape) if units is None else numbers.integers(256, size=shape)
    offsets = numbers.normal(size=shape).astype(FLOAT32) if seed % 3 == 0 else None
    is_rotated = depth % ROTATION == block % ROTATION == 0 and random.random() < 0.5
    return BlockMatrix(bits, depth, block, stored_values(steps, bits), scales.astype(dtype), units, offsets, is_rotated)


def on_steps(x, matrix):
    """Activations that rounding leaves as they are, so that every processor must give one result."""
    turn = rotated if matrix.is_rotated else np.asarray
    return np.ascontiguousarray(turn(rounded_in_blocks(turn(x.astype(FLOAT32)), min(32, matrix.depth))))


def packed_graph(seed, leading=None):
    """A layer with an epilogue, and a lookup in the same matrix."""
    random, numbers, matrix = Random(-seed), np.random.default_rng(seed), random_matrix(seed)
    weights, rows = PackedWeights(matrix), len(matrix.values)
    leading = leading or random.choice([(), (1,), (3,), (12,), (2, 13), (41,)])
    values = on_steps(numbers.normal(size=(*leading, matrix.depth)) ** 3, matrix)
    chosen = numbers.integers(rows, size=5).astype(random.choice([INT32, INT64]))
    x, indices = (build.placeholder(it, TensorType(a.shape, a.dtype)) for it, a in (("x", values), ("i", chosen)))
    bias = build.constant(numbers.normal(size=rows), FLOAT32) if random.random() < 0.5 else None
    rounds = random.random() < 0.8 and (matrix.block == matrix.depth or matrix.block % 32 == 0)
    y = weights.linear(x, bias, 32 * rounds)
    outputs = build.unary("silu", y) if random.random() < 0.3 else y, build.binary("mul", weights.take(indices), 2)
    return Graph((x, indices), outputs), [values, chosen]
