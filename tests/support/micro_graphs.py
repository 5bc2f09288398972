"""Seeded random quantized graphs of odd sizes, in the forms that the quantizer makes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from lowtide.ir import Graph, Node, Sliding, TensorType, build, ops
from lowtide.ir.control import Cond, While, stand_ins
from lowtide.ir.evaluate import evaluate_node, real_values
from lowtide.ir.ops.elementwise import COMPARISONS
from lowtide.ir.types import FLOAT32, INT8, INT16, INT32, INT64, DType, Quant
from lowtide.ir.windows import Adaptive, Sampling

ACTIVATIONS = ("sigmoid", "tanh", "silu", "hardswish", "hardsigmoid", "gelu", "leaky_relu", "elu", "abs", "mish")


class Maker:
    """Computes each node as it is built, so that its steps suit its values."""

    def __init__(self, seed: int, dtype: DType | None = None) -> None:
        self.random = np.random.default_rng(seed)
        self.dtype = dtype or self.pick(INT8, INT8, INT16)
        self.inputs: list[Node] = []
        self.values: dict[Node, np.ndarray] = {}

    def pick(self, *choices: Any) -> Any:
        return choices[self.random.integers(len(choices))]

    def size(self, low: int, high: int) -> int:
        return int(self.random.integers(low, high + 1))

    def value(self, node: Node) -> np.ndarray:
        if node not in self.values:
            self.values[node] = evaluate_node(node, [self.value(source) for source in node.inputs])
        return self.values[node]

    def quant(self, real: np.ndarray) -> Quant:
        low, high = min(float(real.min()), 0) * 0.9, max(float(real.max()), 1e-3) * 0.9  # some values saturate
        if self.dtype == INT16:
            return Quant(INT16, (max(high, -low) / 32767,))
        return Quant(INT8, ((high - low) / 255,), round(-128 - low * 255 / (high - low)))

    def given(self, values: np.ndarray, quant: Quant | None = None) -> Node:
        node = build.placeholder(f"x{len(self.inputs)}", TensorType(values.shape, values.dtype, quant))
        self.inputs.append(node)
        self.values[node] = values
        return node

    def input(self, *shape: int) -> Node:
        """Quantized, and in memory with its channels first or last."""
        order = ops.channels_last_order(len(shape)) if len(shape) > 2 and self.pick(0, 1) else range(len(shape))
        real = (self.random.normal(size=shape) + self.pick(0, 1)).astype(FLOAT32).transpose(order)
        quant = self.quant(real)
        return build.transpose(self.given(quant.quantize(real), quant), ops.inverse(tuple(order)))

    def quantized(self, node: Node) -> Node:
        if node.quant:
            return node
        quant = self.quant(real_values(self.value(node), node.type))
        return Node(node.op, node.inputs, quant) if self.pick(0, 1) else build.quantize(node, quant)

    def layer(self, op: ops.Op, x: Node, *shape: int) -> Node:
        assert x.quant
        scales = self.random.uniform(0.3, 1, shape[0]) / 70 / np.sqrt(np.prod(shape[1:]))
        weight = build.constant(
            self.random.integers(self.pick(-127, -127, -128), 128, shape), quant=Quant(INT8, tuple(scales), 0, 0)
        )
        bias, quant = self.random.normal(size=shape[0]) / 2, Quant(INT32, tuple(scales * x.quant.scale), 0, 0)
        biases = [build.constant(bias, FLOAT32)], [build.constant(quant.quantize(bias), quant=quant)], []
        return Node(op, [x, weight, *self.pick(*biases)])

    def window(self, length: int, most: int = 5) -> Sliding:
        size, dilation = self.pick(1, 3, 3, self.size(1, most)), self.pick(1, 1, 1, 2, 3)
        reach = (size - 1) * dilation
        pad = self.pick((reach // 2, reach - reach // 2), (reach, 0), (self.size(0, reach), self.size(0, reach)))
        pad = pad if length + sum(pad) > reach else (reach, 0)
        return Sliding(size, self.pick(1, 1, 2, 3), dilation, pad)

    def conv(self, x: Node, outputs: int, groups: int = 1, windows: tuple[Sliding, ...] = ()) -> Node:
        _, channels, *lengths = x.type.sizes
        windows = windows or tuple(self.window(length) for length in lengths)
        return self.layer(ops.Conv(windows, groups), x, outputs, channels // groups, *(it.size for it in windows))

    def epilogue(self, x: Node) -> Node:
        match self.size(0, 7):
            case 0:
                x = build.clamp(x, self.pick(0, -0.5), self.pick(0.7, np.inf))
            case 1:
                x = build.binary(self.pick("add", "sub"), x, build.cast(self.input(*x.type.sizes), FLOAT32))
            case 2:
                x = build.unary(self.pick(*ACTIVATIONS), x, 0.1)
            case 3:
                gains = self.random.normal(size=ops.replaced((1,) * x.rank, 1, x.shape[1]))
                x = build.binary(self.pick("mul", "add", "prelu"), x, build.constant(gains, FLOAT32))
            case 4:
                return x
        return self.quantized(x)

    def graph(self, *outputs: Node) -> Graph:
        last = [
            build.transpose(x, ops.channels_last_order(x.rank)) if x.rank > 2 and self.pick(0, 1, 1) else x
            for x in outputs
        ]
        return Graph(tuple(self.inputs), tuple(last))

    def image(self, channels: int) -> Node:
        lengths = self.pick([self.size(1, 40)], [self.size(1, 9), self.size(1, 13)], [self.size(3, 9), self.size(3, 9)])
        return self.input(self.pick(1, 1, 2), channels, *lengths)


def convolution(make: Maker) -> Node:
    groups = make.pick(1, 1, 1, 2, 3)
    x = make.image(groups * make.pick(1, 3, 4, 16, make.size(1, 40)))
    windows = make.pick((), (), (Sliding(1, make.pick(1, 2)),) * (x.rank - 2))
    return make.epilogue(make.conv(x, groups * make.pick(8, make.size(1, 20), make.size(1, 90)), groups, windows))


def depthwise(make: Maker) -> Node:
    channels = make.pick(8, make.size(2, 35))
    return make.epilogue(make.conv(make.image(channels), channels * make.pick(1, 1, 1, 2), channels))


def float_convolution(make: Maker) -> Node:
    groups = make.size(1, 3)
    layer = make.conv(make.image(groups * make.size(1, 4)), groups * make.size(1, 3), groups)
    x, weight, *bias = layer.inputs
    weight = make.pick(build.cast(weight, FLOAT32), make.input(*weight.type.sizes))
    return make.epilogue(Node(layer.op, [x, weight, *bias]))


def linear(make: Maker) -> Node:
    x = make.input(*make.pick([1], [make.size(2, 9)], [2, 3]), make.pick(64, make.size(1, 70), make.size(300, 1500)))
    return make.epilogue(make.layer(ops.Linear(), x, make.size(1, 150), x.type.sizes[-1]))


def matmul(make: Maker) -> Node:
    depth = make.size(1, 30)
    a, b = make.input(2, make.size(1, 7), depth), make.input(make.pick(1, 2), depth, make.size(1, 9))
    return make.epilogue(Node(ops.MatMul(), [a, b]))


def pool(make: Maker) -> Node:
    x, kind = make.pick(make.image(make.size(1, 20)), make.input(1, 9, 4, 3, 5)), make.pick("max", "average")
    windows: dict[int, Any] = {}
    for axis in make.pick(range(2, x.rank), range(2, x.rank), [1]):
        size = make.size(1, min(x.type.sizes[axis], 4))
        pad = (size // 2,) * 2
        sliding = Sliding(size, make.size(1, 3), 1, pad, make.pick(pad, (0, 0)))
        windows[axis] = make.pick(sliding, sliding, Adaptive(make.size(1, 5)))
    return make.quantized(build.pool(kind, x, windows))


def reduction(make: Maker) -> Node:
    x = make.input(2, make.size(2, 20), make.size(2, 9), make.size(2, 9))
    axes = make.pick([2, 3], [1], [3], [0, 2], [1, 2, 3])
    return make.quantized(build.reduce(make.pick("mean", "sum", "max", "min"), x, axes))


def elementwise(make: Maker) -> Node:
    a = make.image(make.size(1, 20))
    b = make.input(*(make.pick(size, size, 1) for size in a.type.sizes))
    binary = build.binary(make.pick("add", "sub", "mul", "mul", "maximum", "minimum"), a, b)
    unary = build.unary(make.pick(*ACTIVATIONS, "exp", "sin"), a, 0.2)
    with_numbers = build.binary("pow", a, 2), build.binary("div", 0.5, build.clamp(a, 0.1, quant=a.quant))
    chosen = build.where(build.binary("gt", a, 0.25), a, b)
    return make.quantized(make.pick(binary, binary, binary, unary, unary, chosen, *with_numbers))


def normalization(make: Maker) -> Node:
    x, axis = make.input(2, make.size(2, 30), make.size(5, 30)), make.size(1, 2)
    x = make.pick(
        x, x, make.layer(ops.Linear(), x, 19, x.type.sizes[-1]), make.given(real_values(make.value(x), x.type))
    )
    norm = ops.Normalize(make.pick((axis,), (1, 2)), make.pick(1e-5, 0.1))
    op = make.pick(ops.Softmax(axis), ops.Softmax(axis, log=True), norm, norm)
    return make.pick(make.quantized, make.quantized, lambda node: node)(Node(op, [x]))


def movement(make: Maker) -> Node:
    x = make.input(1, make.size(2, 20), make.size(2, 7), make.size(2, 7))
    sizes, axis = x.type.sizes, make.size(1, 3)
    other = make.input(*ops.replaced(sizes, axis, 3))
    indices = make.given(make.random.integers(0, sizes[axis], 5).astype(make.pick(INT32, INT64)))
    sampling = Sampling(make.size(1, 12), make.pick("nearest", "linear"))
    return make.pick(
        build.concat([x, other], axis),
        build.pad(x, {1: (0, 2), 3: (make.size(0, 2), 1)}, 0.5),
        build.reshape(build.transpose(x, (0, 2, 1, 3)), (sizes[1], sizes[2] * sizes[3])),
        build.slice_axis(x, axis, sizes[axis] - 1, sizes[axis] // 2, -2),
        Node(ops.Take(axis), [x, indices]),
        make.quantized(Node(ops.Resize((None, None, sampling, sampling)), [x])),
        Node(ops.ArgReduce(make.pick("max", "min"), axis), [x]),
        make.quantized(make.conv(build.slice_axis(x, axis, sizes[axis] - 1, sizes[axis] - 1, -1), 5)),
    )


def _any_kind(make: Maker, *shape: int) -> Node:
    """Quantized, in floats, or of integers, with many ties."""
    whole = make.random.integers(-3, 4, shape)
    return make.pick(
        lambda: build.cast(make.input(*shape), FLOAT32),
        lambda: make.given(whole.astype(FLOAT32) / 2),
        lambda: make.given(whole.astype(make.pick(INT32, INT64))),
    )()


def positions(make: Maker) -> Node:
    x, axis = _any_kind(make, 2, make.size(1, 6), make.size(1, 9), make.size(1, 30)), make.size(1, 3)
    if x.type.is_float and make.pick(0, 1):
        sizes = {axis: make.size(1, min(x.type.sizes[axis], 3)) for axis in range(axis, 4)}
        sliding = {axis: Sliding(size, make.size(1, 2), 1, (size // 2,) * 2) for axis, size in sizes.items()}
        windows = {axis: make.pick(window, Adaptive(make.size(1, 4))) for axis, window in sliding.items()}
        return Node(ops.PoolIndices(tuple(map(windows.get, range(4)))), [x])
    return Node(ops.ArgSort(axis, make.size(1, x.type.sizes[axis]), make.pick(False, True)), [x])


def totals(make: Maker) -> Node:
    x, axis = _any_kind(make, 2, make.size(2, 9), make.size(2, 9)), make.size(1, 2)
    combine = make.pick("add", "add", "mul", "maximum", "minimum", "logaddexp" if x.type.is_float else "add")
    reduced = build.reduce(make.pick("sum", "prod", "max", "min"), x, [axis])
    return make.pick(Node(ops.Cumulate(combine, axis), [x]), reduced)


def indexing(make: Maker) -> Node:
    x, axis, count = make.input(make.size(2, 5), make.size(2, 9), make.size(2, 9)), make.size(0, 2), make.size(1, 4)
    length, shape = x.type.sizes[axis], ops.replaced(x.type.sizes, axis, count)
    each, updates = make.given(make.random.integers(0, length, shape)), make.input(*shape)
    rows = make.given(make.random.integers(-length, length, count).astype(INT32))
    reals = build.cast(x, FLOAT32), build.cast(updates, FLOAT32)
    return make.pick(
        Node(ops.Gather(axis), [x, each]),
        Node(ops.Scatter(axis, length), [updates, each]),
        build.quantize(Node(ops.Put((axis,), wraps=True), [*reals, rows]), x.quant),
        Node(ops.Put((axis,), make.pick("set", "add", "maximum")), [*reals, each]),
    )


def comparison(make: Maker) -> Node:
    a = make.image(make.size(1, 20))
    levels = real_values(make.value(a), a.type).reshape(-1)
    bound = make.pick(make.input(*a.type.sizes), float(make.pick(*levels[:9])), 0.0, 1e-9, -np.inf, 0.3)
    truth = build.binary(make.pick(*COMPARISONS), *make.pick((a, bound), (bound, a)))
    return make.pick(truth, build.where(truth, a, make.pick(-np.inf, 0.2), a.quant))


def steep_function(make: Maker) -> Node:
    x = make.input(3, make.size(5, 60))
    positive = make.quantized(build.clamp(x, 0.01))
    return make.quantized(
        make.pick(
            build.unary(make.pick("log", "sqrt", "rsqrt"), positive),
            build.unary(make.pick("floor", "round", "sign"), x),
            build.binary("div", make.pick(1.0, make.input(*x.type.sizes)), positive),
        )
    )


def masked_softmax(make: Maker) -> Node:
    x, hiding = make.input(2, 6, make.size(2, 20)), make.pick(-np.inf, float(np.finfo(FLOAT32).min))
    shown = make.random.random((1, *x.type.sizes[1:])) < np.linspace(0, 1, 6)[:, None]  # from no cell to all
    mask, scores = make.pick(make.given, build.constant)(shown), build.cast(x, FLOAT32)
    hidden = make.pick(
        build.where(mask, scores, hiding), build.binary("add", scores, build.where(mask, build.scalar(0, x), hiding))
    )
    return make.quantized(Node(ops.Softmax(2, masked=True), [hidden]))


def control(make: Maker) -> Node:
    x, limit = build.cast(make.input(make.size(1, 4), 5), FLOAT32), make.given(np.array(make.size(0, 5)))
    operands = [x, build.constant(0, INT64), limit]
    value, turn, most = inputs = tuple(stand_ins(operands))
    mixed = build.binary("add", build.unary("tanh", value), build.reduce("max", value, [1]))
    if make.pick(0, 1):
        bodies = Graph(inputs, (build.binary("lt", turn, most),)), Graph(inputs, (mixed, build.binary("add", turn, 1)))
        return Node(While(0, bodies), operands)
    bodies = Graph(inputs, (mixed, turn)), Graph(inputs, (value, most))
    return Node(Cond(0, bodies), [build.binary("gt", limit, 2), *operands])


LAYERS: tuple[Callable[[Maker], Node], ...] = (
    convolution, convolution, depthwise, linear, matmul, pool, reduction, elementwise, normalization, movement,
    float_convolution, positions, totals, indexing, comparison, steep_function, masked_softmax, control,
)  # fmt: skip


def network(make: Maker, size: int) -> Node:
    """Blocks with shortcuts, strides and pools, from a float image."""
    image = make.random.normal(size=(1, 3, size, size + 1)).astype(FLOAT32)
    x = build.quantize(make.given(image), make.quant(image))
    same = (Sliding(3, pad=(1, 1)),) * 2
    for _ in range(3):
        x = make.quantized(make.conv(x, make.size(5, 20), 1, (make.window(9, 4), Sliding(3, 2, pad=(1, 1)))))
        channels = x.type.sizes[1]
        wide = make.quantized(make.conv(x, 3 * channels, 1, (Sliding(1),) * 2))
        wide = make.quantized(build.clamp(make.conv(wide, 3 * channels, 3 * channels, same), 0))
        wide = make.pick(wide, build.pool("max", wide, {2: same[0], 3: same[1]}))
        shortcut = make.pick(x, make.conv(x, channels, 1, same))
        x = make.quantized(build.binary("add", make.conv(wide, channels, 1, (Sliding(1),) * 2), shortcut))
    return x
