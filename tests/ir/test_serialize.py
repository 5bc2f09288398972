"""Graphs as bytes."""

from random import Random

import numpy as np
import pytest
import torch
from support.oracle import arrays, graph_of

from lowtide.errors import FormatError
from lowtide.ir import Graph, Quant, TensorType, build
from lowtide.ir.evaluate import evaluate
from lowtide.ir.serialize import ALIGNMENT, decode_graph, encode_graph
from lowtide.ir.text import format_graph
from lowtide.ir.types import FLOAT32, INT8
from lowtide.testing.cases import OPERATOR_CASES, Case, Data

NAMES = [
    "conv_transpose2d output_padding", "transformer layer", "max_unpool2d", "adaptive_avg_pool2d", "type promotion",
    "resize bilinear uneven", "gather", "max with indices", "pad cropping", "cast to float16", "attention causal",
]  # fmt: skip


def round_trip(graph):
    payload = encode_graph(graph)
    decoded = decode_graph(payload)
    assert format_graph(decoded) == format_graph(graph)
    assert encode_graph(decoded) == payload
    return decoded


@pytest.mark.parametrize("name", NAMES)
def test_round_trip(name):
    model, inputs = OPERATOR_CASES[name].build()
    graph = graph_of(model, inputs)
    np.testing.assert_equal(evaluate(round_trip(graph), arrays(inputs)), evaluate(graph, arrays(inputs)))


def test_dynamic_dimensions_and_foreign_operators_survive():
    model, inputs = Case("", ("x[1:].cumsum(0) + torch.arange(x.shape[0] - 1)",), (Data((5,)),)).build()
    graph = graph_of(model, inputs, ({0: torch.export.Dim("length", min=3, max=9)},))
    assert [node.type for node in round_trip(graph).nodes] == [node.type for node in graph.nodes]


def test_quantization_survives():
    x = build.placeholder("x", TensorType((2, 3), FLOAT32))
    weight = build.constant([[1, 2, 3], [4, 5, 6]], quant=Quant(INT8, (0.1, 0.3), axis=0))
    graph = Graph((x,), (build.binary("mul", x, weight, Quant(INT8, (0.7,), -3)),))
    assert [node.quant for node in round_trip(graph).nodes] == [node.quant for node in graph.nodes]


def test_a_damaged_description_is_a_graph_or_a_format_error():
    payload = encode_graph(graph_of(*OPERATOR_CASES["conv_transpose2d overlapping"].build()))
    end = payload.index(b'"outputs"') + ALIGNMENT
    random, refused = Random(0), 0
    for _ in range(1000):
        damaged = bytearray(payload)
        damaged[random.randrange(end)] = random.choice(b'0123456789-[]{}",.e\0')
        try:
            decode_graph(damaged[: random.choice((len(damaged), random.randrange(len(damaged))))])
        except FormatError:
            refused += 1
    assert refused > 800
