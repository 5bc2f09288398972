"""Seeded short networks that reach each unit of an NPU, with odd sizes and each kind of weights that it stores."""

import math

import numpy as np

from lowtide.ir import Graph, Node, Sampling, Sliding, TensorType, build, ops
from lowtide.ir.types import FLOAT32, INT32

from .random_graphs import STEPS, Grower

_LAYERS = "wide wide wide wide depthwise depthwise dense product resize normalize select function clamp"
_MAX_SIZE = 20_000


class _LayerGrower(Grower):
    def weights(self, *shape):
        """Some have few values, or two zeros in every four inputs, or are mostly zero."""
        values = self.numbers.normal(size=shape)
        match self.random.choice(["any", "any", "few", "three", "sparse", "rare"]) if len(shape) > 1 else "any":
            case "few":
                values = np.rint(2 * values).clip(-3, 3)
            case "three":
                values = np.rint(values).clip(-1, 1)
            case "sparse":
                values[:, 1::2] = 0
            case "rare":
                values *= self.numbers.random(shape) < 0.1
        return build.constant(values / np.sqrt(np.prod(shape[1:])), FLOAT32)

    def channels(self):
        return self.random.choice([1, 3, 8, 16, 17, 32, 40, 64, 70, 130, self.random.randint(1, 300)])

    def kernel(self, length):
        size, dilation = self.random.choice([1, 1, 2, 3, 3, 5, 7, 9, 11]), self.random.choice([1, 1, 1, 2, 3])
        span = (size - 1) * dilation + 1
        pad = [self.random.randint(0, span // 2) for _ in range(2)]
        if length + sum(pad) < span:
            return Sliding(1)
        return Sliding(size, self.random.choice([1, 1, 1, 2, 2, 3, 4]), dilation, tuple(pad))

    def wide(self, x, groups=1):
        if x.rank != 4:
            return self.dense(x)
        windows = (Sliding(1),) * 2 if self.random.random() < 0.3 else tuple(map(self.kernel, x.shape[2:]))
        outputs = groups * self.random.choice([1, 1, 1, 2]) if groups > 1 else self.channels()
        shape = (outputs, x.shape[1] // groups, *(window.size for window in windows))
        if math.prod(shape) > 5 * _MAX_SIZE:
            return x
        return Node(ops.Conv(windows, groups), [x, self.weights(*shape), self.weights(outputs)])

    def depthwise(self, x):
        return self.wide(x, x.shape[1])

    def dense(self, x):
        return Node(ops.Linear(), [x, self.weights(self.channels(), x.shape[-1])])

    def product(self, x):
        order = (*range(x.rank - 2), x.rank - 1, x.rank - 2)
        is_small = math.prod(x.shape[:-1]) <= 100
        return Node(ops.MatMul(), [x, build.transpose(self.function(x), order)]) if is_small else x

    def resize(self, x):
        mode, factor = self.random.choice(["nearest", "linear", "linear_corners"]), self.random.choice([2, 2, 3, 4])
        samplings = (None, None, *(Sampling(factor * length, mode) for length in x.shape[2:]))
        return Node(ops.Resize(samplings), [x]) if x.rank == 4 else x

    def normalize(self, x):
        axis = self.axis(x)
        return Node(self.random.choice([ops.Normalize((axis,), 1e-5), ops.Softmax(axis, log=True)]), [x])

    def select(self, x):
        other = self.function(x)
        return build.where(build.binary(self.random.choice(["gt", "le"]), x, other), x, other)

    def function(self, x):
        return build.unary(self.random.choice(["sigmoid", "tanh", "abs", "neg", "silu"]), x)

    def clamp(self, x):
        return build.clamp(x, self.random.choice([0, -0.5]), self.random.choice([1.5, math.inf]))


def random_layers(seed):
    """A graph of one to four layers, and its inputs."""
    grower = _LayerGrower(seed)
    random, channels = grower.random, grower.channels()
    sides = (random.randint(1, max(math.isqrt(_MAX_SIZE // channels) // 2, 1)) for _ in range(2))
    shape = (random.choice([1, 1, 1, 2]), channels, *sides)
    x = build.placeholder("x", TensorType(shape, FLOAT32))
    grower.nodes.append(x)
    count = random.randint(1, 4)
    while len(grower.nodes) <= count:
        result = getattr(grower, random.choice(random.choice([_LAYERS, STEPS]).split()))(grower.nodes[-1])
        if result is not grower.nodes[-1] and result.type.size <= 4 * _MAX_SIZE:
            grower.nodes.append(result)
    last, axis = grower.nodes[-1], grower.axis(grower.nodes[-1])
    sources, inputs = [x], [(grower.numbers.normal(size=shape) + random.choice([0, 0, 2])).astype(np.float32)]
    if (ending := random.random()) < 0.06:
        last = Node(ops.ArgReduce("max", axis), [last])
    elif ending < 0.12:
        sources.append(build.placeholder("indices", TensorType((5,), INT32)))
        inputs.append(grower.numbers.integers(last.shape[axis], size=5, dtype=np.int32))
        last = Node(ops.Take(axis), [last, sources[1]])
    return Graph(tuple(sources), (last,)), inputs


def random_extreme(seed):
    """One or two layers whose kernel, dilation, padding or axis is past what the NPU's registers hold."""
    grower = _LayerGrower(seed)
    random, axis = grower.random, grower.random.choice([2, 3])
    length, channels = random.choice([(5, 40), (70, 150), (300, 20), (300, 140), (3000, 3), (70_000, 1), (70_000, 2)])
    x = build.placeholder("x", TensorType(ops.replaced((1, channels, *[1 + (length < 99)] * 2), axis, length), FLOAT32))
    size = random.choice([2, 3, 9] if length > 3000 else [2, 3, 9, 30, 65, 200, 290])
    dilation = random.choice([1, 2, 3, 12, 150]) if size < 30 else 1
    span = (size - 1) * dilation + 1
    before = random.choice([0, span // 2, span - 1, span + 2])
    window = Sliding(size, random.choice([1, 1, 2, 5]), dilation, (before, max(span - length - before, before // 2)))
    windows = ops.replaced((Sliding(1), Sliding(1)), axis - 2, window)
    match kind := random.choice(["wide", "wide", "depthwise", "depthwise", "max", "average", "reduce", "other"]):
        case "wide" | "depthwise":
            groups, outputs = (1, min(2 * channels, 8)) if kind == "wide" else (channels, channels)
            weight = grower.weights(outputs, channels // groups, *(window.size for window in windows))
            y = Node(ops.Conv(windows, groups), [x, weight, grower.weights(outputs)])
        case "max" | "average":
            size = min(size, length)
            y = build.pool(kind, x, {axis: Sliding(size, window.stride, pad=(random.choice([0, size // 2]),) * 2)})
        case "reduce":
            y = random.choice([build.reduce("mean", x, [axis]), build.reduce("max", x, [axis])])
        case _:
            y = Node(ops.ArgReduce("max", axis), [x])
    grower.nodes += [x, y]
    if y.type.is_float and random.random() < 0.5:
        y = getattr(grower, random.choice(["transpose", "slice", "pad", "concat", "binary", "activation"]))(y)
    return Graph((x,), (y,)), [grower.numbers.normal(size=x.shape).astype(np.float32)]
