"""What a stage does with each cell before it stores it: the elementwise nodes of its group."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from lowtide.ir import Node, ops
from lowtide.ir.evaluate import real_values
from lowtide.ir.ops.elementwise import COMPARISONS
from lowtide.ir.types import BOOL, FLOAT32, INT8, INT32, UINT8, Quant
from lowtide.kernels.place.views import View, weights
from lowtide.micro.plan.expressions import Seed, Sum
from lowtide.micro.plan.fixed_point import NEGLIGIBLE, FixedPoint, Inexact, Real

STORED_STEPS = 2**23  # in the bound of a float tensor that is kept as integers. A sum of 256 of them still fits
_ACTIVATIONS = ("sigmoid", "hardsigmoid", "tanh", "silu", "hardswish", "gelu", "leaky_relu", "abs", "neg")
_ADDITIVE = ("add", "sub", "maximum", "minimum")
_LEAST_KEPT_STEPS = 1024
_MOST_SWAMPING = 256  # times larger than a tensor, for what is added to it, such as a mask of attention
_MOST_BIAS = 2**29
_SEGMENTS = {True: 256, False: 1024}  # of a blended table, for results of 8 bits and for finer ones


@dataclass(frozen=True)
class Sums:
    """Integers that stand for `(sums + correction) * steps + bias`. With the correction, they are within `bounds`.

    The arrays broadcast to the stage's shape.
    """

    steps: np.ndarray
    bounds: np.ndarray
    correction: np.ndarray = field(default_factory=lambda: np.array(0))
    bias: np.ndarray = field(default_factory=lambda: np.array(0.0))


@dataclass(frozen=True)
class Cellwise:
    """A group as placed. `leaves` are what it reads, in the stage's shape: views, or the values of constants."""

    shape: tuple[int, ...]
    root: Node
    nodes: Sequence[Node]
    leaves: Mapping[Node, View | np.ndarray]
    seed: Node | None = None


@dataclass(frozen=True)
class Formula:
    """`start` is the operand that the seed's sums begin from, if there is one."""

    operands: Sequence[View]
    start: int | None


@dataclass(frozen=True)
class IntegerFormula(Formula):
    result: Sum
    tables: Sequence[View] = ()


@dataclass(frozen=True)
class PlainFormula(Formula):
    """The nodes as the graph states them, a cell at a time. The operands of `scaling` are the seed's steps and bias."""

    group: Cellwise
    leaves: Mapping[Node, int | np.ndarray]
    scaling: tuple[int, int] | None = None


def _stored_range(view: View) -> tuple[int, int]:
    assert view.quant
    return (-STORED_STEPS, STORED_STEPS) if view.dtype == INT32 else view.quant.limits


def stored_magnitude(view: View) -> int:
    """How far a quantized tensor's stored values can be from their zero point."""
    assert view.quant
    return max(abs(end - view.quant.zero_point) for end in _stored_range(view))


class _Lowering:
    """Turns a group into integer arithmetic, or raises `Inexact`."""

    def __init__(self, group: Cellwise, sums: Sums | None) -> None:
        self.group, self.fixed = group, FixedPoint(group.shape, _SEGMENTS[group.root.dtype == INT8])
        self.start: int | None = None
        self.values = {node: self._leaf(leaf) for node, leaf in group.leaves.items()}
        self.stored: dict[Node, Sum] = {}
        if group.seed:
            if sums is None:
                raise Inexact
            self._keep(group.seed, self._seed(sums))
        for node in group.nodes:
            self._compute(node)

    def _leaf(self, leaf: View | np.ndarray) -> Real:
        if isinstance(leaf, np.ndarray):
            return self.fixed.constant(leaf)
        if leaf.quant:
            return Real.of(self.fixed.load(leaf, *_stored_range(leaf)), leaf.quant.scale, leaf.quant.zero_point)
        if leaf.dtype.itemsize > 2:
            raise Inexact
        return Real.of(self.fixed.load(leaf, *((0, 1) if leaf.dtype == BOOL else Quant(leaf.dtype, ()).limits)), 1.0)

    def _seed(self, sums: Sums) -> Real:
        whole = np.clip(np.rint(sums.bias / sums.steps), -_MOST_BIAS, _MOST_BIAS)
        if (start := whole + sums.correction).any():
            self.start = self.fixed.integers(start.astype(np.int64).astype(INT32)).operand
        bounds, rest = sums.bounds + np.abs(whole), sums.bias - whole * sums.steps
        most, largest = int(bounds.max()), float(np.abs(bounds * sums.steps).max())
        value = Real(((Seed(-most, most), sums.steps),), 0.0, -largest, largest)
        # What is left of the bias is most often far below the result's step.
        quant = next((node.quant for node in (self.group.seed, *self.group.nodes) if node and node.quant), None)
        if (error := float(np.abs(rest).max())) <= (quant.scale * NEGLIGIBLE if quant else 0):
            return replace(value, error=error)
        return value + self.fixed.constant(rest)

    def _keep(self, node: Node, value: Real, bounds: tuple[float, float] = (-math.inf, math.inf)) -> None:
        if node.quant:
            self.stored[node] = stored = self.fixed.quantized(value, node.quant, bounds)
            value = Real.of(stored, node.quant.scale, node.quant.zero_point)
        else:
            value = self.fixed.clamp(value, *bounds)
        self.values[node] = value

    def _compute(self, node: Node) -> None:
        x, *others = (self.values[source] for source in node.inputs)
        match node.op:
            case ops.Binary(function) if function in COMPARISONS and all(
                it.quant or it.is_constant for it in node.inputs
            ):
                self.values[node] = self._comparison(function, x, others[0])
            case _ if node.type.real.dtype != FLOAT32:
                raise Inexact
            case ops.Where():
                self._check_swamping(*others)
                self._keep(node, others[1] + self.fixed.product(x, others[0] - others[1]))
            case ops.Cast():
                self._keep(node, x)
            case ops.Clamp(low, high):
                self._keep(node, x, (low, high))
            case ops.Unary():
                self._keep(node, self.fixed.function(x, node.op.evaluate, node.quant))
            case ops.Binary():
                self._keep(node, self._binary(node, x, others[0]))
            case _:
                raise Inexact

    def _comparison(self, function: str, a: Real, b: Real) -> Real:
        is_negated, result = function in ("eq", "le", "ge"), Real.number(0)
        if function not in ("lt", "ge"):
            result += self.fixed.exceeds(a, b)
        if function not in ("gt", "le"):
            result += self.fixed.exceeds(b, a)
        return replace(Real.number(1) - result if is_negated else result, low=0, high=1)

    def _check_swamping(self, *operands: Real) -> None:
        """A result with no step of its own gets one from its bound, which must leave enough of each tensor in it."""
        most = max(it.magnitude for it in operands)
        if not self.group.root.quant and any(it.terms and it.magnitude * _MOST_SWAMPING < most for it in operands):
            raise Inexact

    def _binary(self, node: Node, a: Real, b: Real) -> Real:
        assert isinstance(node.op, ops.Binary)
        if node.op.function in _ADDITIVE:
            self._check_swamping(a, b)
        fixed, evaluate = self.fixed, node.op.evaluate
        match node.op.function:
            case "add":
                return a + b
            case "sub":
                return a - b
            case "mul":
                return fixed.product(a, b)
            case "maximum":
                return a + fixed.clamp(b - a, 0, math.inf)
            case "minimum":
                return a + fixed.clamp(b - a, -math.inf, 0)
            case "prelu":
                return fixed.clamp(a, 0, math.inf) + fixed.product(fixed.clamp(a, -math.inf, 0), b)
            case "div" if isinstance(divisors := self.group.leaves.get(node.inputs[1]), np.ndarray):
                return fixed.product(a, fixed.constant(1 / divisors.astype(np.float64)))
            case "div" if node.quant and node.inputs[1].quant and (a.terms or node.inputs[1].dtype.itemsize > 1):
                return fixed.quotient(a, b, node.quant)
        if not b.terms:
            return fixed.function(a, lambda x: evaluate(x, np.array(b.constant)), node.quant)
        if not a.terms:
            return fixed.function(b, lambda x: evaluate(np.array(a.constant), x), node.quant)
        raise Inexact

    def _numbers(self) -> Iterator[float]:
        """Those that are added to values, or that bound them."""
        for node in self.group.nodes:
            if isinstance(node.op, ops.Clamp):
                yield from (node.op.low, node.op.high)
            elif isinstance(node.op, ops.Binary) and node.op.function in _ADDITIVE:
                yield from (self.values[source].constant for source in node.inputs if not self.values[source].terms)

    def formula(self) -> tuple[IntegerFormula, Quant | None]:
        root = self.group.root
        if root.quant:
            result, quant = self.stored[root], root.quant
        elif root.dtype == BOOL:
            (result, _), quant = self.fixed.rounded(self.values[root], 1.0), None
        else:
            quant = Quant(INT32, (self.values[root].magnitude / (STORED_STEPS - 1),))
            result, error = self.fixed.rounded(self.values[root], quant.scale, 0, -STORED_STEPS, STORED_STEPS)
            # It must not be worse than the float32 that it stands for, nor lose an epsilon that guards a division.
            if error > 2 or any(0 < abs(number) < quant.scale * _LEAST_KEPT_STEPS for number in self._numbers()):
                raise Inexact
        return IntegerFormula(self.fixed.operands, self.start, result, self.fixed.tables), quant


def _plain_formula(group: Cellwise, sums: Sums | None) -> PlainFormula:
    operands: list[View] = []

    def operand(leaf: View | np.ndarray) -> int:
        if not isinstance(leaf, View):
            values = leaf.reshape((1,) * (len(group.shape) - leaf.ndim) + leaf.shape)
            leaf = weights(values.shape, values.dtype, lambda: values).broadcast(group.shape)
        operands.append(leaf)
        return len(operands) - 1

    leaves = {
        node: leaf if isinstance(leaf, np.ndarray) and leaf.size == 1 else operand(leaf)
        for node, leaf in group.leaves.items()
    }
    if sums is None:
        return PlainFormula(operands, None, group, leaves)
    start = operand(sums.correction.astype(np.int64).astype(INT32)) if sums.correction.any() else None
    scaling = operand(sums.steps.astype(FLOAT32)), operand(sums.bias.astype(FLOAT32))
    return PlainFormula(operands, start, group, leaves, scaling)


def _keeps_scale(node: Node) -> bool:
    """Whether its result is about as near its bound as its operands are. A square or an exponential is not."""
    if isinstance(node.op, ops.Unary):
        return node.op.function in _ACTIVATIONS
    if isinstance(node.op, ops.Binary) and node.op.function in ("mul", "div", "prelu"):
        return node.inputs[1].is_constant or (node.op.function == "mul" and node.inputs[0].is_constant)
    return not isinstance(node.op, ops.Binary) or node.op.function in _ADDITIVE or node.dtype == BOOL


def plan_formula(group: Cellwise, sums: Sums | None, must_keep_type: bool) -> tuple[Formula, Quant | None]:
    """In integers if they can do it, and how the result is stored: a float tensor may become 32-bit integers."""
    root = group.root
    may_be_whole = not must_keep_type and all(node.quant or _keeps_scale(node) for node in group.nodes)
    if root.quant or root.dtype == BOOL or (root.type.is_float and may_be_whole):
        try:
            with np.errstate(all="ignore"):
                return _Lowering(group, sums).formula()
        except Inexact:
            pass
    return _plain_formula(group, sums), group.root.quant


def constant_leaf(node: Node) -> np.ndarray:
    values = real_values(node.data, node.type)
    return values[(slice(1),) * values.ndim] if (values == values.flat[0]).all() else values


def takes_vectors(formula: Formula, target: View) -> bool:
    """Whether consecutive cells of the last axis can be computed together."""
    is_laid_out = target.strides[-1] == 1 and all(view.strides[-1] in (0, 1) for view in formula.operands)
    return isinstance(formula, IntegerFormula) and is_laid_out and target.dtype != UINT8
