from functools import partial

import numpy as np
import pytest

from lowtide.ir import Graph, Node, Quant, Sampling, Sliding, TensorType, build, ops
from lowtide.ir.evaluate import evaluate, real_values
from lowtide.ir.types import BOOL, FLOAT16, FLOAT32, INT8, INT64
from lowtide.passes import decompose

INPUT = Quant(INT8, (1 / 32,), 5)
RESULT = Quant(INT8, (1 / 8,), -3)
both = pytest.mark.parametrize("quant", [None, INPUT], ids=["float", "int8"])
seeds = pytest.mark.parametrize("seed", range(12))


def tensor(*shape, quant=None, dtype=FLOAT32):
    return build.placeholder("x", TensorType(shape, quant.dtype if quant else dtype, quant))


def weights(*shape, quant=None):
    values = np.random.default_rng(1).normal(size=shape).astype(np.float32) / 4
    if not quant:
        return build.constant(values)
    per_channel = Quant(INT8, tuple(np.linspace(0.005, 0.01, shape[0]).tolist()), axis=0)
    return build.constant(per_channel.quantize(values), quant=per_channel)


def rewritten(rule, node, *values, atol=1e-5, steps=0):
    """Check that the rule keeps the node's meaning, and return the operations that replace it."""
    replacement = rule(node)
    assert replacement is not None
    assert replacement is not node
    assert replacement.type == node.type
    inputs = tuple(source for source in node.inputs if not source.is_constant)
    random = np.random.default_rng(0)
    if not values:
        reals = [random.normal(size=x.type.sizes).astype(np.float32) * 2 for x in inputs]
        values = [x.quant.quantize(v) if x.quant else v.astype(x.dtype) for x, v in zip(inputs, reals, strict=True)]
    expected, actual = (real_values(v, node.type) for v in evaluate(Graph(inputs, (node, replacement)), values))
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=atol + (steps * node.quant.scale if node.quant else 0))
    return Graph(inputs, (replacement,)).operations


@pytest.mark.parametrize(
    "function",
    ["silu", "hardsigmoid", "hardswish", "gelu", "gelu_tanh", "erf", "softplus", "mish", "elu", "leaky_relu", "expm1",
     "log1p", "sqrt", "rsqrt", "neg", "abs", "sign", "ceil", "trunc", "round"],
)  # fmt: skip
def test_activations(function):
    values = np.concatenate([np.arange(-6, 6, 1 / 64), [-200, -30, 30, 80, 1e4]]).astype(np.float32)
    node = build.unary(function, tensor(len(values)), alpha=0.3)
    assert node.op not in [piece.op for piece in rewritten(decompose.expand_activation, node, values, atol=1e-6)]


def test_activations_leave_quantized_nodes_alone():
    assert decompose.expand_activation(build.unary("silu", tensor(4, quant=INPUT), quant=RESULT)) is None


@pytest.mark.parametrize("exponent", [1, 2, 3, 6, -1, -2, 0.5, -0.5, 1 / 3, 2.5])
def test_power(exponent):
    rewritten(decompose.expand_power, build.binary("pow", tensor(9), exponent), np.arange(-4, 5, dtype=np.float32))


@pytest.mark.parametrize(
    ("rule", "function"),
    [(decompose.expand_prelu, "prelu"), (decompose.division_as_reciprocal, "div")]
    + [(decompose.expand_division, function) for function in ("floor_div", "trunc_div", "remainder", "fmod")],
)
def test_binary_functions(rule, function):
    rewritten(rule, build.binary(function, tensor(6, 5), tensor(1, 5)))


@pytest.mark.parametrize("op", [ops.Softmax(0), ops.Softmax(1, log=True), ops.Softmax(1, masked=True)])
def test_softmax(op):
    values = np.random.default_rng(0).normal(size=(3, 4, 5)).astype(np.float32) * 40
    values[0, :, 0] = values[1, 1] = -np.inf
    rewritten(decompose.softmax_by_parts, Node(op, [tensor(3, 4, 5)]), values)


def test_normalize_does_not_overflow_float16():
    values = np.random.default_rng(0).normal(size=(2, 3, 8)).astype(np.float16) * 500
    node = Node(ops.Normalize((1, 2), 1e-5), [tensor(2, 3, 8, dtype=FLOAT16)])
    rewritten(decompose.normalize_by_parts, node, values, atol=2e-3)


@both
@seeds
@pytest.mark.parametrize(
    ("rule", "rank"), [(decompose.conv1d_as_2d, 1), (decompose.conv3d_as_2d, 3), (decompose.split_groups, 2)]
)
def test_convolutions(rule, rank, seed, quant):
    random = np.random.default_rng(seed)
    windows = tuple(
        Sliding(*random.integers(1, 4, 3).tolist(), pad=tuple(random.integers(0, 3, 2).tolist())) for _ in range(rank)
    )
    groups = int(random.integers(2 if rule is decompose.split_groups else 1, 4))
    x = tensor(2, 2 * groups, *[8] * rank, quant=quant)
    weight = weights(3 * groups, 2, *(window.size for window in windows), quant=quant)
    node = Node(ops.Conv(windows, groups), [x, weight, weights(3 * groups)], quant and RESULT)
    convolutions = [piece.op for piece in rewritten(rule, node, steps=1) if isinstance(piece.op, ops.Conv)]
    assert {len(op.windows) for op in convolutions} == {2}
    assert len(convolutions) == (groups if rule is decompose.split_groups else 1)


@both
@pytest.mark.parametrize("shape", [(6,), (1, 6), (2, 3, 6)])
def test_linear(shape, quant):
    operands = [tensor(*shape, quant=quant), weights(4, 6, quant=quant), weights(4)]
    rewritten(decompose.linear_as_matmul, Node(ops.Linear(), operands[: 2 if quant else 3], quant and RESULT), steps=1)


@pytest.mark.parametrize(("a", "b"), [((), ()), ((2, 3), (1, 1)), ((2, 1), (1, 3)), ((1,), (3,))])
def test_matmul(a, b):
    pieces = rewritten(decompose.matmul_as_batch, Node(ops.MatMul(), [tensor(*a, 4, 5), tensor(*b, 5, 6)]))
    (product,) = (piece for piece in pieces if isinstance(piece.op, ops.MatMul))
    assert decompose.matmul_as_batch(product) is None


@both
@pytest.mark.parametrize(("start", "size", "step"), [(1, 33, 3), (99, 100, -1), (98, 5, -7), (70, 9, -2), (4, 1, -1)])
def test_slices(start, size, step, quant):
    node = Node(ops.Slice((1, start, 0), (2, size, 2), (1, step, 2)), [tensor(3, 100, 3, quant=quant)])
    pieces = rewritten(decompose.unit_step_slices, node, atol=0)
    assert {step for piece in pieces if isinstance(piece.op, ops.Slice) for step in piece.op.steps} == {1}
    assert len(pieces) < 50


@both
@pytest.mark.parametrize("rule", [decompose.take_as_slices, decompose.take_as_product])
@pytest.mark.parametrize("indices", [[3], [2, 1, 0, 1, 2, 3, 4, 3], [0, 0, 0, 1, 2, 4, 4], [4, 0, 3, 1]])
def test_take(rule, indices, quant):
    node = Node(ops.Take(1), [tensor(2, 5, 3, quant=quant), build.constant(indices, INT64)])
    assert not any(isinstance(piece.op, ops.Take) for piece in rewritten(rule, node, atol=0))


@both
def test_concatenating_rules(quant):
    x = tensor(1, 3, 1, quant=quant)
    rewritten(decompose.broadcast_as_concat, build.broadcast(x, (2, 3, 11)), atol=0)
    rewritten(decompose.pad_as_concat, build.pad(x, {0: (1, 0), 2: (2, 3)}, 1.5), atol=0)
    wide = build.concat([tensor(2, size, quant=quant) for size in range(1, 12)], 1)
    assert max(len(piece.inputs) for piece in rewritten(partial(decompose.narrow_concat, limit=3), wide, atol=0)) == 3


@both
@pytest.mark.parametrize("mode", ["nearest", "nearest_exact", "linear", "linear_corners"])
@pytest.mark.parametrize("sizes", [(10, 12), (3, 7)])
def test_resize(mode, sizes, quant):
    op = ops.Resize((None, *(Sampling(size, mode) for size in sizes)))
    rewritten(decompose.resize_by_axis, Node(op, [tensor(2, 5, 4, quant=quant)], quant), steps=2)


def highest_rank(pieces):
    return max((piece.rank for piece in pieces if not isinstance(piece.op, ops.Reshape)), default=0)


@seeds
def test_transpose_rank(seed):
    random = np.random.default_rng(seed)
    node = Node(ops.Transpose(tuple(random.permutation(7).tolist())), [tensor(*random.integers(1, 4, 7).tolist())])
    assert highest_rank(rewritten(decompose.lower_transpose_rank, node, atol=0)) <= 4


def test_elementwise_rank():
    node = build.binary("sub", tensor(2, 3, 1, 1, 4, 2), tensor(2, 3, 5, 1, 1, 1))
    assert highest_rank(rewritten(decompose.lower_elementwise_rank, node)) == 3
    alternating = build.where(tensor(2, 1, 2, 1, 2, dtype=BOOL), tensor(1, 3, 1, 3, 1), 0.5)
    assert rewritten(decompose.lower_elementwise_rank, alternating)[-2].rank == 1


@pytest.mark.parametrize(
    "op",
    [
        ops.Slice((1, 0, 0, 2, 0), (1, 3, 1, 2, 2), (1, 1, 1, -2, 1)),
        ops.Pad(((0, 1), (0, 0), (2, 0), (0, 0), (1, 1)), 2.0),
        ops.Broadcast((2, 3, 4, 4, 2)),
        ops.Softmax(3),
        ops.ArgReduce("max", 1),
    ],
)
def test_axis_rank(op):
    assert highest_rank(rewritten(decompose.lower_axis_rank, Node(op, [tensor(2, 3, 1, 4, 2)]))) == 3


def test_through_float():
    node = build.unary("gelu", tensor(50, quant=INPUT), quant=RESULT)
    assert [piece.dtype for piece in rewritten(decompose.through_float, node, atol=0)] == [FLOAT32, FLOAT32, INT8]
