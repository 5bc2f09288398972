"""Seeded random graphs with dynamic sizes, built directly in the IR."""

import numpy as np
from support.graphs import CHANNELS, Builder

from lowtide.ir import Adaptive, Sampling, Sliding, TensorType, build, ops
from lowtide.ir.dims import Symbol, bind, lower_bound, upper_bound
from lowtide.ir.types import FLOAT32, INT64


class DynamicBuilder(Builder):
    """Its windows have an output at every size. `arrays` are for the largest."""

    def input(self, *shape):
        self.inputs.append(build.placeholder(f"x{len(self.inputs)}", TensorType(shape, FLOAT32)))
        self.arrays.append(self.normal(*map(upper_bound, shape)))
        return self.inputs[-1]

    def size(self, name, low, high, chance=0.75):
        return Symbol(name, low, high) if self.random() < chance else self.randint(max(low, 1), high)

    def window(self, length, *choices):
        return super().window(lower_bound(length), *choices)

    def any_pool(self, x):
        def window(length):
            if self.random() < 0.2:
                return Adaptive(self.choice([1, 3, 7, length // 2 + 1]))
            sliding = self.window(length, (1, 2, 2, 3, 3, 4, 5, 9, 40), (1, 1, 2, 2, 3, 17))
            lengths = range(lower_bound(length), upper_bound(length) + 1)
            return sliding if all(sliding.cells(it)[1].min() for it in lengths) else Sliding(1)

        windows = {axis: window(x.shape[axis]) for axis in range(2, x.rank)}
        if self.random() < 0.1:
            return build.cast(build.apply(ops.PoolIndices(tuple(map(windows.get, range(x.rank)))), x), FLOAT32)
        return build.pool(self.choice(["max", "average"]), x, windows)

    def move(self, x):
        axis = self.randrange(2, x.rank)
        length, step = x.shape[axis], self.choice([1, 2, -1])
        mode = self.choice(["nearest", "nearest_exact", "linear", "linear_corners"])
        sampling = Sampling(self.choice([length * 2, length + 3, 11]), mode)
        return self.choice(
            [
                lambda: build.transpose(x, (0, 1, *self.sample(range(2, x.rank), x.rank - 2))),
                lambda: build.slice_axis(x, axis, length - 1 if step < 0 else 0, (length + 1) // 2, step),
                lambda: build.pad(x, {axis: (self.randint(0, 2), self.choice([0, 1, -length % 4]))}, 0.5),
                lambda: build.concat([x, self.activation(x)], self.choice([0, axis])),
                lambda: build.reshape(x, (*x.shape[:2], *reversed(x.shape[2:]))),
                lambda: build.apply(ops.Resize(ops.replaced((None,) * x.rank, axis, sampling)), x),
            ]
        )()

    def over_axes(self, x):
        axes = tuple(sorted(self.sample(range(1, x.rank), self.randint(1, x.rank - 1))))
        extreme = ops.ArgReduce("max", axes[-1])
        return self.choice(
            [
                lambda: build.binary("sub", x, build.reduce(self.choice(["mean", "max", "min"]), x, axes)),
                lambda: build.binary("add", x, build.binary("mul", build.reduce("sum", x, [0]), 0.2)),
                lambda: build.binary("sub", x, build.apply(ops.Gather(axes[-1]), x, build.apply(extreme, x))),
                lambda: build.apply(ops.Softmax(axes[-1], self.random() < 0.5), x),
                lambda: build.apply(ops.Normalize(axes, 0.1), x),
            ]
        )()

    def linear(self, x, outputs):
        weight = self.normal(outputs, x.shape[-1], scale=x.shape[-1] ** -0.5)
        return build.apply(ops.Linear(), x, build.constant(weight), build.constant(self.normal(outputs)))

    def attention(self, x):
        batch, length, width = x.shape
        heads = self.choice([count for count in (1, 2, 3, 4) if width % count == 0])
        query, key, value = (
            build.transpose(build.reshape(self.linear(x, width), (batch, length, heads, width // heads)), (0, 2, 1, 3))
            for _ in range(3)
        )
        scores = build.apply(ops.MatMul(), query, build.transpose(key, (0, 1, 3, 2)))
        places = build.apply(ops.Iota(0, length))
        is_earlier = build.binary("le", build.reshape(places, (1, length)), build.reshape(places, (length, 1)))
        weights = build.apply(ops.Softmax(3), build.where(is_earlier, build.binary("mul", scores, 0.3), -np.inf))
        mixed = build.transpose(build.apply(ops.MatMul(), weights, value), (0, 2, 1, 3))
        return build.apply(ops.Normalize((2,), 0.1), build.binary("add", x, build.reshape(mixed, x.shape)))


def dynamic_transformer(seed):
    builder = DynamicBuilder(seed)
    batch, length, width = (
        builder.size("b", 0, 3),
        Symbol("n", 0, builder.choice([5, 40, 90])),
        builder.choice(CHANNELS),
    )
    x, table = builder.input(batch, length, width), build.constant(builder.normal(length.high + 2, width))
    positions = build.apply(ops.Take(0), table, build.cast(build.apply(ops.Iota(2, length)), INT64))
    x = build.binary("add", x, builder.choice([positions, build.slice_axis(table, 0, 1, length)]))
    x = builder.activation(builder.linear(builder.attention(x), builder.choice([7, 64, 100])))
    return builder.finish(x, build.reduce("sum", x, [1]))[0]


def dynamic_network(seed, layers=3, largest=40):
    builder = DynamicBuilder(seed)
    kinds = [
        builder.any_conv, builder.any_conv, builder.any_pool, builder.any_pool, builder.residual, builder.move,
        builder.inverted_residual, builder.squeeze_excite, builder.dense_layer, builder.over_axes,
    ]  # fmt: skip
    axes = builder.choice([1, 2, 2, 2, 2, 3])
    longest = {1: largest * 6, 2: largest, 3: largest // 4}[axes]
    sides = [builder.size(f"s{axis}", builder.choice([1, 1, 4]), longest) for axis in range(axes)]
    batch = builder.size("b", 0, 3, chance=1 if all(isinstance(side, int) for side in sides) else 0.5)
    values = [builder.input(batch, builder.choice(CHANNELS), *sides)]
    for _ in range(layers):
        if upper_bound(values[-1].type.size) < 500_000 and values[-1].shape[1] < 300:
            values.append(builder.choice(kinds)(values[-1]))
    return builder.finish(values[-1], *builder.sample(values, builder.choice([0, 0, 1])))[0]


def dynamic_graph(seed):
    return dynamic_transformer(seed) if seed % 5 == 0 else dynamic_network(seed)


def calls_of(graph, seed, count=4):
    """Sizes and inputs: the least, the greatest, and some between."""
    builder = Builder(seed)
    least, most = ({it.name: getattr(it, end) for it in graph.symbols} for end in ("low", "high"))
    ones = {it.name: max(it.low, 1) for it in graph.symbols}
    between = ({name: builder.randint(ones[name], most[name]) for name in most} for _ in range(count))
    for sizes in (least, ones, most, *between):
        values = [builder.normal(*(bind(dim, sizes) for dim in node.shape)) for node in graph.inputs]
        yield sizes, [it.quant.quantize(x) if it.quant else x for it, x in zip(graph.inputs, values, strict=True)]
