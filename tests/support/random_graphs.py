"""Seeded random graphs that mix convolutions and pools with every kind of data movement."""

from random import Random

import numpy as np

from lowtide.ir import Graph, Node, Sliding, TensorType, build, ops
from lowtide.ir.types import FLOAT32


class Grower:
    def __init__(self, seed):
        self.random, self.numbers = Random(seed), np.random.default_rng(seed)
        self.nodes = []

    def weights(self, *shape):
        return build.constant(self.numbers.normal(size=shape) / np.sqrt(np.prod(shape[1:])), FLOAT32)

    def axis(self, x):
        return self.random.randrange(x.rank)

    def window(self, length):
        size = self.random.randint(1, min(length, 3))
        pad = (self.random.randint(0, size // 2),) * 2
        return Sliding(size, self.random.randint(1, 2), pad=pad)

    def conv(self, x):
        if not 3 <= x.rank <= 4:
            return x
        windows, channels = tuple(map(self.window, x.shape[2:])), x.shape[1]
        groups, outputs = self.random.choice([(1, 4), (1, 6), (channels, channels)])
        weight = self.weights(outputs, channels // groups, *(window.size for window in windows))
        return Node(ops.Conv(windows, groups), [x, weight, self.weights(outputs)])

    def pool(self, x):
        axes = {self.axis(x), x.rank - 1}
        return build.pool(
            self.random.choice(["max", "average"]), x, {axis: self.window(x.shape[axis]) for axis in axes}
        )

    def linear(self, x):
        return Node(
            ops.Linear(),
            [build.reshape(x, (x.shape[0], x.type.size // x.shape[0])), self.weights(6, x.type.size // x.shape[0])],
        )

    def reshape(self, x):
        shape, axis = list(x.shape), self.axis(x)
        if x.rank < 5 and (x.rank < 3 or self.random.random() < 0.6):
            factor = self.random.choice([f for f in range(1, shape[axis] + 1) if shape[axis] % f == 0])
            shape[axis : axis + 1] = factor, shape[axis] // factor
        else:
            shape[axis : axis + 2] = [int(np.prod(shape[axis : axis + 2]))]
        return build.reshape(x, shape)

    def transpose(self, x):
        return build.transpose(x, self.random.sample(range(x.rank), x.rank))

    def slice(self, x):
        axis, step = self.axis(x), self.random.choice([1, 1, 2, -1])
        start = self.random.randrange(x.shape[axis])
        return build.slice_axis(x, axis, start, len(range(x.shape[axis])[start::step]), step)

    def pad(self, x):
        return build.pad(x, {self.axis(x): (self.random.randint(0, 2), 1)}, self.random.choice([0.0, -0.5]))

    def concat(self, x):
        return build.concat([x, self.random.choice([y for y in self.nodes if y.shape == x.shape])], self.axis(x))

    def binary(self, x):
        fitting = [
            y
            for y in self.nodes
            if y.rank == x.rank and all(b in (1, a) for a, b in zip(x.shape, y.shape, strict=True))
        ]
        constant = self.weights(*(self.random.choice([1, size]) for size in x.shape))
        function = self.random.choice(["add", "sub", "mul", "maximum"])
        return build.binary(function, x, self.random.choice([*fitting, constant]))

    def activation(self, x):
        return self.random.choice([build.clamp(x, 0), build.clamp(x, -1, 1), build.unary("silu", x)])

    def reduce(self, x):
        return build.reduce(self.random.choice(["mean", "max"]), x, {self.axis(x), self.axis(x)})

    def softmax(self, x):
        return Node(ops.Softmax(self.axis(x)), [x])


STEPS = "conv conv conv pool linear reshape reshape transpose slice pad concat binary binary activation reduce softmax"


def random_graph(seed, steps=10):
    """A graph and its inputs."""
    grower = Grower(seed)
    shape = (grower.random.randint(1, 2), 4, 6, grower.random.randint(5, 8))
    grower.nodes.append(build.placeholder("x", TensorType(shape, FLOAT32)))
    for _ in range(steps):
        step = getattr(grower, grower.random.choice(STEPS.split()))
        grower.nodes.append(step(grower.random.choice(grower.nodes[-2:])))
    outputs = (grower.nodes[-1], grower.nodes[-2], grower.random.choice(grower.nodes))
    return Graph((grower.nodes[0],), outputs), [grower.numbers.normal(size=shape).astype(np.float32)]
