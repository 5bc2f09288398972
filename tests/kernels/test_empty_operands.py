"""An operation with one empty operand may still depend on its others."""

import numpy as np
import pytest
from support.kernels import assert_kernels_match_oracle

from lowtide.ir import Graph, Node, TensorType, build, control, ops
from lowtide.ir.types import BOOL, FLOAT32, INT64


def put(x, nothing, indices, _):
    return [Node(ops.Put((0,)), [x, nothing, indices])]


def scan(x, nothing, *_):
    carried, row = *control.stand_ins([x]), *control.stand_ins([nothing], sliced=True)
    return control.scan(Graph((carried, row), (build.binary("add", carried, row), row)), [x], [nothing], [])


def cond(x, nothing, _, flag):
    operands = tuple(control.stand_ins([x, nothing]))
    bodies = tuple(Graph(operands, (build.binary("add", operands[0], term), operands[1])) for term in (1, 2))
    return control.call(control.Cond(0, bodies), [flag, x, nothing])


@pytest.mark.parametrize("operation", [put, scan, cond])
def test_the_other_operands_still_count(operation):
    arrays = [np.full((4, 3), 5, FLOAT32), np.zeros((0, 3), FLOAT32), np.zeros(0, INT64), np.ones((), BOOL)]
    inputs = tuple(build.placeholder("x", TensorType(it.shape, it.dtype)) for it in arrays)
    assert_kernels_match_oracle(Graph(inputs, tuple(operation(*inputs))), arrays)
