from collections import Counter

import pytest
from support.hostile import outcome

from lowtide.errors import FormatError
from lowtide.ir import Adaptive, Graph, Sliding, TensorType, build
from lowtide.ir.serialize import encode_graph
from lowtide.ir.types import FLOAT32
from lowtide.runtime.cpu import CpuModel


def test_an_edited_graph_is_refused_or_stays_in_bounds():
    outcomes = Counter(map(outcome, range(400)))
    assert outcomes["refused"] > 200 and outcomes["ran"] > 20


@pytest.mark.parametrize("window", [Adaptive(1 << 30), Sliding(1 << 30, pad=(1 << 30, 0))], ids=str)
def test_a_vast_window_is_refused_before_anything_is_built(window):
    x = build.placeholder("x", TensorType((4,), FLOAT32))
    with pytest.raises(FormatError, match="limit"):
        encode_graph(Graph((x,), (build.pool("max", x, {0: window}),)))


def test_a_vast_arena_is_refused():
    x = build.placeholder("x", TensorType((1, 1), FLOAT32))
    parts = [build.pad(x, {0: (0, 1 << 16), 1: (0, 1 << 17)}, value) for value in range(10)]
    total = parts[0]
    for part in parts:
        total = build.binary("add", part, total)
    with pytest.raises(FormatError, match="working memory"):
        CpuModel(Graph((x,), (build.reduce("max", total, [0, 1]),)))
