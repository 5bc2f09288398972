"""Computing a stage's formula for some consecutive cells, and storing them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lowtide.ir import Node
from lowtide.ir.types import INT32, DType, Quant
from lowtide.kernels.abi import Fault, Region
from lowtide.kernels.emit import formats
from lowtide.kernels.emit.formulas import apply_node, may_divide_by_zero
from lowtide.kernels.place.views import View
from lowtide.kernels.ssa.values import SsaValue
from lowtide.micro.code import WORD, element_of
from lowtide.micro.emit.kernel import Kernel
from lowtide.micro.machine.dsp import Cells, saturated
from lowtide.micro.plan.expressions import Expression, Load, Lookup, Reciprocal, Seed, Sum, Term
from lowtide.micro.plan.formula import IntegerFormula, PlainFormula
from lowtide.micro.plan.rules import ShareOfOne
from lowtide.micro.plan.stages import byte_strides

_ROUNDER_BITS = int(np.float32(formats.ROUNDER).view(np.int32))
_MOST_LATE_ZERO = 255


def report_fault(kernel: Kernel, condition: SsaValue, fault: Fault) -> None:
    """The first one stays."""
    with kernel.when(condition, rarely=True):
        status = kernel.pointer(Region.STATUS)
        earlier = kernel.fetch(status, "i32", align=WORD)
        kernel.put(status, earlier.equals(0).select(int(fault), earlier), WORD)


def read_real(kernel: Kernel, view: View, pointer: SsaValue) -> SsaValue:
    """One cell, in the form that the float functions take: a vector of one lane."""
    stored = kernel.get(pointer, element_of(view.dtype), 1, min(view.dtype.itemsize, WORD))
    return formats.decode(stored, view.dtype, view.quant)


def _encoded(value: SsaValue, dtype: DType, quant: Quant | None) -> SsaValue:
    if not quant or dtype == INT32:
        return formats.encode(value, dtype, quant)
    # Adding the rounder leaves a whole number in the low bits. The bits of a float that is too large saturate too.
    bits = (value.is_nan().select(0, value) * (1 / quant.scale) + formats.ROUNDER).bitcast("i32", 0)
    steps = bits.apply("ssub.sat", _ROUNDER_BITS - quant.zero_point)
    return saturated(steps, *quant.limits).convert("trunc", element_of(dtype))


class Site:
    """`count` consecutive cells. `pointers` are to them in the target and in each operand."""

    def __init__(self, kernel: Kernel, pointers: Sequence[SsaValue], count: int, strides: Sequence[int]) -> None:
        assert kernel.stage.formula
        self.kernel, self.formula, self.count, self.strides = kernel, kernel.stage.formula, count, strides
        self.target, *self.pointers = pointers
        self.zeros = [kernel.constant(0, "i32", kernel.isa.lanes // 2)] * 2 if count > 1 else [kernel.number(0)]

    def operand(self, index: int) -> Cells:
        kernel, view = self.kernel, self.formula.operands[index]
        if self.count > 1 and not self.strides[1 + index]:
            (value,) = kernel.isa.load(kernel, self.pointers[index], view.dtype, 1)
            return [value.splat(self.zeros[0].lanes)] * 2
        has_slack = view.buffer.region == Region.WEIGHTS and self.count > 1  # so that no lane needs a mask
        return kernel.isa.load(kernel, self.pointers[index], view.dtype, kernel.isa.lanes if has_slack else self.count)

    def start(self) -> Cells:
        """What the seed's sums are added to."""
        return self.zeros if self.formula.start is None else self.operand(self.formula.start)

    def finish(self, seed: Cells = ()) -> None:  # type: ignore[assignment]
        if isinstance(self.formula, IntegerFormula):
            self._store_integers(self.formula, seed)
        else:
            assert isinstance(self.formula, PlainFormula)
            self._store_plainly(self.formula, seed)

    def _term(self, term: Term, seed: Cells) -> Cells:
        values = self._value(term.value, seed)
        if term.multiplier == 1 and term.shift is None:
            return values
        if isinstance(term.multiplier, int):
            multipliers = [zero.like(term.multiplier) for zero in self.zeros]
        else:
            multipliers = self._value(term.multiplier, seed)
        if term.shift is None:
            return [a * b for a, b in zip(values, multipliers, strict=True)]
        raised = [value << term.shift if term.shift else value for value in values]
        return [self.kernel.isa.multiply_high(self.kernel, a, b) for a, b in zip(raised, multipliers, strict=True)]

    def _sum(self, total: Sum, seed: Cells, offset: int, clamps: tuple[bool, bool]) -> Cells:
        result = []
        for first, *others in zip(*[self._term(term, seed) for term in total.terms] or [self.zeros], strict=True):
            value = sum(others, first + offset if offset else first)
            if total.parity is not None:
                value -= ((value >> total.fraction) ^ total.parity) & 1
            value = value >> total.fraction if total.fraction else value
            value = value.apply("smax", total.low) if clamps[0] else value
            result.append(value.apply("smin", total.high) if clamps[1] else value)
        return result

    def _look_up(self, lookup: Lookup, index: SsaValue) -> SsaValue:
        assert isinstance(self.formula, IntegerFormula)
        kernel, bits = self.kernel, lookup.fraction
        table = kernel.pointer(self.formula.tables[lookup.table])
        if 1 < self.count < kernel.isa.lanes:  # the unused lanes hold anything
            index = index.apply("umin", lookup.index.high)
        if not bits:
            return kernel.isa.look_up(kernel, table, index)
        near, far = (kernel.isa.look_up(kernel, kernel.at(table, offset), index >> bits) for offset in (0, WORD))
        return near + kernel.isa.multiply_high(kernel, (far - near) << 1, (index & ((1 << bits) - 1)) << (31 - bits))

    def _reciprocal(self, reciprocal: Reciprocal, value: SsaValue) -> SsaValue:
        is_zero = value.equals(0)
        quotient = reciprocal.numerator / is_zero.select(1, value).convert("sext", "i64")
        return is_zero.select(
            reciprocal.high, saturated(quotient, reciprocal.low, reciprocal.high).convert("trunc", "i32")
        )

    def _value(self, expression: Expression, seed: Cells) -> Cells:
        match expression:
            case Seed():
                return seed
            case Load():
                return self.operand(expression.operand)
            case Sum():
                return self._sum(expression, seed, expression.offset, expression.clamps)
            case Lookup():
                return [self._look_up(expression, index) for index in self._value(expression.index, seed)]
        assert isinstance(expression, Reciprocal)
        return [self._reciprocal(expression, value) for value in self._value(expression.value, seed)]

    def _store_integers(self, formula: IntegerFormula, seed: Cells) -> None:
        result, dtype = formula.result, self.kernel.stage.target.dtype
        limits = np.iinfo(dtype)
        # Storing saturates, and adds a zero point to narrower lanes.
        clamps = result.clamps[0] and result.low > limits.min, result.clamps[1] and result.high < limits.max
        is_late = not result.fraction and not any(clamps) and abs(result.offset) <= _MOST_LATE_ZERO
        zero = result.offset * is_late
        cells = self._sum(result, seed, result.offset - zero, clamps)
        self.kernel.isa.store(self.kernel, self.target, cells, dtype, self.count, zero)

    def _real(self, leaf: int | np.ndarray) -> SsaValue:
        if isinstance(leaf, np.ndarray):
            return self.kernel.constant(leaf.item(), formats.working_element(leaf.dtype), 1)
        return read_real(self.kernel, self.formula.operands[leaf], self.pointers[leaf])

    def _store_plainly(self, formula: PlainFormula, seed: Cells) -> None:
        kernel, group = self.kernel, formula.group
        values = {node: self._real(leaf) for node, leaf in formula.leaves.items()}

        def keep(node: Node, value: SsaValue) -> None:
            values[node] = value if node is group.root else formats.rounded(value, node.dtype, node.quant)

        if group.seed and formula.scaling:
            steps, bias = map(self._real, formula.scaling)
            keep(group.seed, seed[0].convert("sitofp", "float").bitcast("float", 1) * steps + bias)
        elif group.seed:
            keep(group.seed, seed[0])
        for node in group.nodes:
            inputs = [values[source] for source in node.inputs]
            if may_divide_by_zero(node):
                report_fault(kernel, inputs[1].equals(0).lane(0), Fault.DIVISION_BY_ZERO)
            keep(node, 1 / inputs[0] if isinstance(node.op, ShareOfOne) else apply_node(node, inputs))
        target = kernel.stage.target
        kernel.put(
            self.target, _encoded(values[group.root], target.dtype, target.quant), min(target.dtype.itemsize, WORD)
        )


def formula_views(kernel: Kernel) -> list[View]:
    """In the order of a site's pointers."""
    assert kernel.stage.formula
    return [kernel.stage.target, *kernel.stage.formula.operands]


def strides_along(views: Sequence[View], axis: int) -> list[int]:
    return [byte_strides(view)[axis] for view in views]
