"""Trial lowering, partitioning and layout."""

from random import Random

import numpy as np
import pytest
from support.random_graphs import random_graph

from lowtide.ir import Graph, Node, Sliding, TensorType, build, ops
from lowtide.ir.evaluate import evaluate
from lowtide.ir.types import FLOAT32
from lowtide.passes.layout import apply_layout, channels_last
from lowtide.passes.lower import Refusal, lower
from lowtide.passes.partition import partition, with_own_outputs


def _input(*shape):
    return build.placeholder("x", TensorType(shape, FLOAT32))


def _refusing(*functions):
    return lambda node: Refusal(f"no {node.op.function}", "avoid it") if node.op.function in functions else None


def by_sine(node):
    return build.unary("sin", build.binary("add", node.inputs[0], np.pi / 2)) if node.op == ops.Unary("cos") else None


def by_cosine(node):
    return build.unary("cos", build.binary("sub", node.inputs[0], np.pi / 2)) if node.op == ops.Unary("sin") else None


def by_series(node):
    return build.binary("mul", node.inputs[0], 1.0) if node.op == ops.Unary("sin") else None


def test_lowering_backs_out_of_a_rule_whose_pieces_are_refused():
    x = _input(3)
    lowered = lower(Graph((x,), (build.unary("sin", x),)), _refusing("sin", "cos"), [by_cosine, by_series])
    assert [node.op for node in lowered.graph.operations] == [ops.Binary("mul")]
    assert [(rewrite.rules, rewrite.obstacle.limit) for rewrite in lowered.rewrites] == [(("by_series",), "no sin")]


def test_rules_that_undo_each_other_leave_the_node_whole_with_its_reason():
    x = _input(3)
    sine = build.unary("sin", x)
    lowered = lower(Graph((x,), (sine,)), _refusing("sin", "cos"), [by_sine, by_cosine])
    assert lowered.graph.operations == [sine] and lowered.refused[sine].limit == "no sin"


@pytest.mark.parametrize("seed", range(40))
def test_partitions_compute_the_graph_in_the_fewest_delegate_calls(seed):
    graph, inputs = random_graph(seed, steps=14)
    graph, random = with_own_outputs(graph), Random(seed)
    host = {node for node in graph.operations if random.random() < 0.3}
    parts = partition(graph, host)

    values = dict(zip(graph.inputs, inputs, strict=True))
    for part in parts:
        assert all((node not in host) == part.delegated for node in part.members)
        values.update(zip(part.writes, evaluate(part.graph, [values[node] for node in part.reads]), strict=True))
    for node, expected in zip(graph.outputs, evaluate(graph, inputs), strict=True):
        np.testing.assert_array_equal(values[node], expected)

    runs = {}  # the most runs of delegated nodes on a path that ends at each node
    for node in graph.operations:
        starts = [runs.get(x, 0) + (node not in host and (x in host or x not in runs)) for x in node.inputs]
        runs[node] = max(starts)
    assert sum(part.delegated for part in parts) == max(runs.values())


@pytest.mark.parametrize("seed", range(100))
def test_layout_keeps_the_function_and_puts_channels_last(seed):
    graph, inputs = random_graph(seed)
    moved = apply_layout(with_own_outputs(graph), channels_last)
    assert all(node.op.channels_last for node in moved.operations if isinstance(node.op, ops.Conv))
    for actual, expected in zip(evaluate(moved, inputs), evaluate(graph, inputs), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def _conv(x, outputs):
    return Node(ops.Conv((Sliding(1), Sliding(1))), [x, build.constant(np.ones((outputs, x.shape[1], 1, 1)), FLOAT32)])


def _linear(x, outputs):
    return Node(ops.Linear(), [x, build.constant(np.ones((outputs, x.shape[1])), FLOAT32)])


def _excited(x):
    weights = _linear(build.reshape(build.reduce("mean", x, [2, 3]), (2, 4)), 4)
    return _conv(build.binary("mul", build.reshape(weights, (2, 4, 1, 1)), x), 4)


@pytest.mark.parametrize("middle", [_excited, lambda x: build.concat([x, build.slice_axis(x, 1, 1, 2)], 1)])
def test_only_the_input_is_transposed_on_the_way_to_a_flatten(middle):
    x = _input(2, 3, 5, 6)
    features = middle(_conv(x, 4))
    graph = Graph((x,), (_linear(build.reshape(features, (2, features.type.size // 2)), 7),))
    (transpose,) = (node for node in apply_layout(graph, channels_last).nodes if isinstance(node.op, ops.Transpose))
    assert transpose.inputs == (x,)
