"""Taking whole turns off a large angle, for a target whose sine and cosine lose their way from about 1e7."""

from __future__ import annotations

import math

from lowtide.ir import Graph, Node, build, ops
from lowtide.ir.build import add, mul, sub
from lowtide.ir.rewrite import transform
from lowtide.ir.types import FLOAT32
from lowtide.passes.budget import can_afford
from lowtide.passes.quotients import halves

_PRODUCTS_PER_CELL = 200_000  # an angle takes some 200 passes
_LARGE = 2.0**14
_HEADROOM = 2.0**64  # moved from the angle to the digits, which keeps both within float32's range
_TWO_OVER_PI = "A2F 983 6E4 E44 152 9FC 275 7D1 F53 4DD C0D B62 959 000 000 000"  # 12 bits each, as far as they matter
_DIGITS = [int(digit, 16) * 2.0 ** (-12 * place) * _HEADROOM for place, digit in enumerate(_TWO_OVER_PI.split(), 1)]


def reduce_large_angles(graph: Graph) -> Graph:
    waves = {node for node in graph.operations if _is_wave(node)}
    if not waves or not can_afford(graph, waves, _PRODUCTS_PER_CELL):
        return graph
    return transform(graph, lambda node, inputs: node.with_inputs([_reduced(*inputs)] if node in waves else inputs))


def _is_wave(node: Node) -> bool:
    is_wave = node.op in (ops.Unary("sin"), ops.Unary("cos"))
    return is_wave and node.type.is_static and node.dtype == node.inputs[0].dtype == FLOAT32


def _reduced(angle: Node) -> Node:
    """Payne and Hanek's method: each product of 12 bits by 12 is exact, so its whole turns can be dropped."""
    x = build.reshape(angle, (angle.type.size, 1))
    is_large = build.clamp(build.unary("floor", mul(build.unary("abs", x), 1 / _LARGE)), high=1)
    fours = mul(build.unary("floor", mul(x, 1 / 4)), is_large)
    result = sub(x, mul(fours, 4))
    for part in halves(mul(fours, 1 / _HEADROOM)):
        turns = mul(part, build.constant([_DIGITS], FLOAT32))
        fractions = sub(turns, build.unary("floor", add(turns, 0.5)))
        result = add(result, mul(build.reduce("mean", fractions, [1]), 2 * math.pi * len(_DIGITS)))
    return build.reshape(result, angle.shape)
