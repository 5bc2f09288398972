"""Type rules, the text form and the rewrite driver."""

import numpy as np
import pytest

from lowtide.errors import GraphError
from lowtide.ir import Graph, Node, Origin, Quant, Sliding, TensorType, build, ops, originating
from lowtide.ir.evaluate import evaluate
from lowtide.ir.rewrite import Rewriter, rewrite
from lowtide.ir.text import format_graph
from lowtide.ir.types import FLOAT32, INT8, INT64

X = build.placeholder("x", TensorType((2, 6), FLOAT32))


def chain(*functions):
    node = X
    for function in functions:
        node = build.unary(function, node)
    return Graph((X,), (node,))


def functions_of(graph):
    return [node.op.function for node in graph.operations]


def abs_as_maximum(node):
    if node.op == ops.Unary("abs"):
        return build.binary("maximum", node.inputs[0], build.unary("neg", node.inputs[0]))
    return None


def neg_as_product(node):
    return build.binary("mul", node.inputs[0], -1) if node.op == ops.Unary("neg") else None


@pytest.mark.parametrize(
    ("op", "others", "message"),
    [
        (ops.Reshape((5, 2)), [], "does not fit"),
        (ops.Slice((0, 4), (2, 3), (1, 1)), [], "reaches outside"),
        (ops.Pool("max", (None, Sliding(7))), [], "no output"),
        (ops.Reduce("sum", (2,)), [], "axes"),
        (ops.Binary("add"), [build.constant(np.zeros((2, 6)), INT64)], "dtypes differ"),
        (ops.Binary("add"), [build.constant(np.zeros((2, 3)), FLOAT32)], "do not broadcast"),
    ],
)
def test_a_node_that_breaks_its_type_rule_cannot_be_built(op, others, message):
    with pytest.raises(GraphError, match=message):
        Node(op, [X, *others])


def test_only_selecting_operators_keep_a_quantization():
    quantized = build.quantize(X, Quant(INT8, (0.5,), 1))
    assert build.reduce("max", quantized, [1]).quant == quantized.quant
    assert build.reduce("mean", quantized, [1]).type == TensorType((2, 1), FLOAT32)
    values = np.float32([[0.25, 0.75, -0.75, 100, -100, np.nan]] * 2)
    assert evaluate(Graph((X,), (quantized,)), [values])[0][0].tolist() == [1, 3, -1, 127, -128, 1]


def test_text_form():
    with originating(Origin("aten.max_pool1d.default", "head.pool", "model.py:7")):
        pooled = build.pool("max", X, {1: Sliding(3, 2, pad=(1, 0))})
    assert format_graph(Graph((X,), (build.binary("mul", pooled, 2),))).splitlines() == [
        "%0: float32[2, 6] = input x",
        "%1: float32[2, 3] = pool kind=max windows=[-, <size 3 stride 2 pad (1, 0)>] (%0)"
        "  # aten.max_pool1d.default in head.pool at model.py:7",
        "%2: float32[1, 1] = constant 2.0",
        "%3: float32[2, 3] = binary function=mul (%1, %2)",
        "return %3",
    ]


def test_new_nodes_are_rewritten_in_turn_and_inherit_the_origin():
    with originating(Origin("aten.abs.default")):
        graph = chain("abs")
    rewritten = rewrite(graph, [abs_as_maximum, neg_as_product])
    assert functions_of(rewritten) == ["mul", "maximum"]
    assert {node.origin.operator for node in rewritten.operations} == {"aten.abs.default"}


def test_a_limit_stops_the_rewriting():
    assert functions_of(rewrite(chain("neg", "neg", "neg"), [neg_as_product], limit=2)) == ["mul", "mul", "neg"]


def test_a_rule_that_changes_a_type_is_named():
    def flatten(node):
        return build.reshape(node, [12])

    with pytest.raises(AssertionError, match=r"flatten turned float32\[2, 6\] into float32\[12\]"):
        rewrite(chain("exp"), [flatten])


def test_a_reader_that_was_rewritten_away_no_longer_counts():
    def cancel(node):
        is_pair = node.op == node.inputs[0].op == ops.Unary("neg")
        return build.unary("sin", node.inputs[0].inputs[0]) if is_pair else None

    graph = chain("exp", "neg", "neg")
    rewriter = Rewriter(graph)
    assert functions_of(rewriter.run([cancel])) == ["exp", "sin"]
    assert not rewriter.is_shared(graph.operations[0])


def test_a_long_chain_needs_no_recursion():
    graph = rewrite(chain(*["neg"] * 5001), [neg_as_product])
    assert evaluate(graph, [np.ones((2, 6), np.float32)])[0].tolist() == [[-1] * 6] * 2
