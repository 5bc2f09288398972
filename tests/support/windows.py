"""Seeded random pools and reductions, built directly in the IR."""

import numpy as np

from lowtide.ir import Adaptive, Graph, Node, Quant, Sliding, TensorType, build, ops
from lowtide.ir.evaluate import evaluate
from lowtide.ir.types import FLOAT32, INT8


def _window(random, kind, length, adaptive, counts):
    if adaptive:
        return Adaptive(int(random.integers(1, length + 3)))
    size = int(random.integers(1, min(length, 12) + 1))
    stride = int(random.choice([1, 2, 3, 4, 5, 6, size]))
    dilation = int(random.choice([1, 1, 2, 3])) if kind == "max" else 1
    span = dilation * (size - 1) + 1
    pad = int(random.integers(0, size // 2 + 1))
    after = min(pad + stride - 1, span - 1) if random.random() < 0.3 else pad
    if length + pad + after < span:
        return Sliding(size, stride)
    return Sliding(size, stride, dilation, (pad, after), (pad, pad) if counts else (0, 0))


def random_op(random, indices=False):
    """A pool in one to three dimensions or a reduction, and its input's shape."""
    spatial = [int(random.integers(1, 18)) for _ in range(random.integers(1, 4))]
    leading = [int(random.integers(1, 4)) for _ in range(random.integers(1, 3))]
    shape = (*leading, *spatial)
    if not indices and random.random() < 0.2:
        axes = random.choice(len(shape), random.integers(1, len(shape) + 1), replace=False)
        return ops.Reduce(str(random.choice(["sum", "mean", "max", "min"])), tuple(sorted(axes.tolist()))), shape
    kind = "max" if indices or random.random() < 0.4 else "average"
    adaptive, counts = random.random() < 0.25, kind == "average" and random.random() < 0.5
    windows = (None,) * len(leading) + tuple(_window(random, kind, n, adaptive, counts) for n in spatial)
    if indices:
        return ops.PoolIndices(windows), shape
    has_divisor = kind == "average" and not adaptive and random.random() < 0.25
    return ops.Pool(kind, windows, int(random.choice([1, 2, 7, -3])) if has_divisor else None), shape


def covering(values, dtype):
    """The quantization of this range: asymmetric in 8 bits, symmetric in 16."""
    low, high = min(float(values.min()), 0), max(float(values.max()), 1e-3)
    if dtype != INT8:
        return Quant(dtype, (max(-low, high) / 32767,))
    scale = (high - low) / 255
    return Quant(dtype, (scale,), round(-128 - low / scale))


def single_op(op, values, stored=FLOAT32):
    """A graph of one op and its stored input. An integer `stored` quantizes it as the quantizer would."""
    if stored.kind != "i":
        x = build.placeholder("x", TensorType(values.shape, stored))
        return Graph((x,), (Node(op, [x]),)), values.astype(stored)
    quant = result_quant = covering(values, stored)
    x = build.placeholder("x", TensorType(values.shape, stored, quant))
    if isinstance(op, ops.PoolIndices):
        result_quant = None
    elif isinstance(op, ops.Pool) and op.divisor:
        area = np.prod([window.size for window in op.windows if window])
        result_quant = covering(values * area / op.divisor, stored)
    elif isinstance(op, ops.Reduce) and not op.selects:
        result_quant = covering(evaluate(single_op(op, values)[0], [values])[0], stored)
    return Graph((x,), (Node(op, [x], result_quant),)), quant.quantize(values)
