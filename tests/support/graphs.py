"""Seeded random graphs, built directly in the IR so that hundreds take a moment."""

from random import Random

import numpy as np

from lowtide.frontend.simulation import Simulation
from lowtide.ir import Adaptive, Graph, Sampling, Sliding, TensorType, build, ops
from lowtide.ir.evaluate import trace
from lowtide.ir.types import FLOAT32
from lowtide.quantize import Constraints, Quantization, Scheme, quantize

CHANNELS = (1, 2, 3, 4, 7, 8, 12, 16, 17, 24, 32, 40, 58, 64, 96)


class Builder(Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.numbers = np.random.default_rng(seed)
        self.inputs, self.arrays = [], []

    def normal(self, *shape, scale=1.0):
        return (self.numbers.standard_normal(shape) * scale).astype(np.float32)

    def input(self, *shape):
        self.inputs.append(build.placeholder(f"x{len(self.inputs)}", TensorType(shape, FLOAT32)))
        self.arrays.append(self.normal(*shape))
        return self.inputs[-1]

    def finish(self, *outputs):
        return Graph(tuple(self.inputs), outputs), self.arrays

    def window(self, length, sizes=(1, 2, 3, 3, 3, 5, 7), strides=(1, 1, 1, 2, 3)):
        size, dilation = self.choice(sizes), self.choice([1, 1, 1, 1, 2])
        span = dilation * (size - 1) + 1
        before = self.choice([0, span // 2, span // 2, span - 1])
        after = max(self.choice([before, before, 0]), span - length - before)
        return Sliding(size, self.choice(strides), dilation, (before, after), self.choice([(0, 0), (before, after)]))

    def conv(self, x, channels, windows, groups=1, constant=True):
        shape = (channels, x.shape[1] // groups, *(window.size for window in windows))
        weight = (
            build.constant(self.normal(*shape, scale=np.prod(shape[1:]) ** -0.5)) if constant else self.input(*shape)
        )
        bias = [build.constant(self.normal(channels, scale=0.3))] * (self.random() < 0.8)
        return build.apply(ops.Conv(tuple(windows), groups), x, weight, *bias)

    def same_conv(self, x, channels, size, stride=1, groups=1):
        return self.conv(x, channels, [Sliding(size, stride, 1, (size // 2,) * 2)] * (x.rank - 2), groups)

    def any_conv(self, x):
        divisors = [count for count in range(1, x.shape[1] + 1) if x.shape[1] % count == 0]
        groups = self.choice([1, 1, x.shape[1], self.choice(divisors)])
        channels = self.choice(CHANNELS) if groups == 1 else groups * self.choice([1, 1, 1, 2, 5])
        return self.conv(x, channels, [self.window(n) for n in x.shape[2:]], groups, constant=self.random() < 0.93)

    def activation(self, x):
        name = self.choice(["relu", "relu", "relu6", "hardswish", "silu", "gelu", "none"])
        if name.startswith("relu"):
            return build.clamp(x, 0, 6 if name == "relu6" else np.inf)
        return x if name == "none" else build.unary(name, x)

    def pool_window(self, length):
        if self.random() < 0.2:
            return Adaptive(self.randint(1, length + 1))
        sliding = self.window(length, (1, 2, 2, 3, 3, 4, 5, 9, 13, 40), (1, 1, 2, 2, 3, 4, 17))
        return sliding if sliding.cells(length)[1].min() else Sliding(1)

    def any_pool(self, x):
        return build.pool(
            self.choice(["max", "average"]), x, {axis: self.pool_window(x.shape[axis]) for axis in range(2, x.rank)}
        )

    def residual(self, x):
        return self.activation(build.binary("add", x, self.same_conv(x, x.shape[1], self.choice([1, 3]))))

    def inverted_residual(self, x):
        wide = self.activation(self.same_conv(x, x.shape[1] * 3, 1))
        wide = self.activation(
            self.same_conv(wide, wide.shape[1], self.choice([3, 5]), self.choice([1, 2]), wide.shape[1])
        )
        y = self.same_conv(wide, x.shape[1], 1)
        return build.binary("add", x, y) if y.shape == x.shape else y

    def squeeze_excite(self, x):
        gate = self.same_conv(build.reduce("mean", x, range(2, x.rank)), x.shape[1], 1)
        return build.binary("mul", x, build.unary("sigmoid", gate))

    def dense_layer(self, x):
        scaled = build.binary("mul", x, build.constant(self.normal(1, x.shape[1], *[1] * (x.rank - 2))))
        parts = [x, self.same_conv(self.activation(scaled), self.choice(CHANNELS[:10]), self.choice([1, 3]))]
        return build.concat(self.sample(parts, 2), 1)

    def shuffle_channels(self, x):
        images, channels, *rest = x.shape
        if channels % 2:
            return x
        halves = [build.slice_axis(x, 1, start, channels // 2) for start in (0, channels // 2)]
        joined = build.concat([halves[0], self.same_conv(halves[1], channels // 2, 1)], 1)
        swapped = build.transpose(
            build.reshape(joined, (images, 2, channels // 2, *rest)), (0, 2, 1, *range(3, x.rank + 1))
        )
        return build.reshape(swapped, x.shape)

    def move(self, x):
        axis = self.randrange(x.rank)
        length, step = x.shape[axis], self.choice([1, 2, -1])
        size = self.randint((length + 3) // 4, (length + 1) // 2)
        return self.choice(
            [
                lambda: build.transpose(x, (0, *self.sample(range(1, x.rank), x.rank - 1))),
                lambda: build.slice_axis(x, axis, length - 1 if step < 0 else 0, size, step),
                lambda: build.pad(x, {it: (self.randint(0, 2), self.randint(0, 2)) for it in {axis, x.rank - 1}}, 0.5),
                lambda: build.concat([x, self.activation(x)], axis),
                lambda: build.reshape(x, (*x.shape[:-2], x.shape[-1], x.shape[-2])),
                lambda: build.apply(
                    ops.Resize(ops.replaced((None,) * x.rank, axis, Sampling(length + size, "linear"))), x
                ),
            ]
        )()

    def over_axes(self, x):
        axes = tuple(sorted(self.sample(range(x.rank), self.randint(1, x.rank - 1))))
        return self.choice(
            [
                lambda: build.binary("sub", x, build.reduce(self.choice(["mean", "max", "min"]), x, axes)),
                lambda: build.apply(ops.Softmax(axes[-1], self.random() < 0.5), x),
                lambda: build.apply(ops.Normalize(axes, 0.1), x),
                lambda: build.apply(
                    ops.Linear(), x, build.constant(self.normal(19, x.shape[-1], scale=x.shape[-1] ** -0.5))
                ),
                lambda: build.apply(
                    ops.MatMul(), x, build.binary("mul", self.input(*[1] * (x.rank - 2), x.shape[-1], 21), 0.2)
                ),
            ]
        )()

    def image(self, largest):
        axes = self.choice([1, 2, 2, 2, 2, 3])
        longest = {1: largest * 8, 2: largest, 3: largest // 5}[axes]
        return self.input(
            self.choice([1, 1, 2, 3]), self.choice(CHANNELS), *(self.randint(1, longest) for _ in range(axes))
        )


def random_network(seed, layers=4, largest=48):
    """A graph and its inputs. Layers meet every layout that other layers leave."""
    builder = Builder(seed)
    kinds = [
        builder.any_conv, builder.any_conv, builder.any_pool, builder.any_pool, builder.activation, builder.residual,
        builder.inverted_residual, builder.squeeze_excite, builder.dense_layer, builder.shuffle_channels, builder.move,
        builder.move, builder.over_axes,
    ]  # fmt: skip
    values = [builder.image(largest)]
    for _ in range(layers):
        if values[-1].type.size < 1_000_000 and values[-1].shape[1] < 400:
            values.append(builder.choice(kinds)(values[-1]))
    return builder.finish(values[-1], *builder.sample(values, builder.choice([0, 0, 1])))


def quantized(graph, inputs, precision="int8"):
    """With the outputs left as integers, so that results can be compared in steps."""
    scheme = Scheme(precision, Quantization(rounding="nearest", repair=False), Constraints())
    result = quantize(graph, [tuple(inputs)], Simulation, scheme)[0]
    dequantized = [isinstance(node.op, ops.Cast) and node.inputs[0].quant for node in result.outputs]
    return Graph(
        result.inputs, tuple(n.inputs[0] if it else n for n, it in zip(result.outputs, dequantized, strict=True))
    )


def node_by_node(graph, inputs):
    """Each computing node alone, on the oracle's values of its inputs: a tie rounded otherwise cannot then grow."""
    values = dict(trace(graph, inputs))
    sources = {
        node: build.placeholder(f"x{at}", node.type) for at, node in enumerate(graph.nodes) if not node.is_constant
    }
    outputs = [node.with_inputs([sources.get(it, it) for it in node.inputs]) for node in graph.operations]
    return Graph(tuple(sources.values()), tuple(outputs)), [np.ascontiguousarray(values[node]) for node in sources]
