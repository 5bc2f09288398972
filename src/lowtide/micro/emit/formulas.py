"""Computing a stage's formula for some consecutive cells, and storing them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lowtide.ir import Node
from lowtide.ir.types import BOOL, FLOAT32, INT8, INT32, DType, Quant
from lowtide.kernels.abi import Fault, Region
from lowtide.kernels.emit import formats
from lowtide.kernels.emit.formulas import apply_node, may_divide_by_zero
from lowtide.kernels.place.views import View
from lowtide.kernels.ssa.values import SsaValue
from lowtide.micro.code import WORD
from lowtide.micro.emit.kernel import Kernel
from lowtide.micro.machine.dsp import Cells, saturated
from lowtide.micro.plan.expressions import Expression, Load, Lookup, Quotient, Search, Seed, Sum, Term
from lowtide.micro.plan.formula import IntegerFormula, PlainFormula, takes_vectors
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
    stored = kernel.get(pointer, formats.stored_element(view.dtype), 1, min(view.dtype.itemsize, WORD))
    return formats.decode(stored, view.dtype, view.quant)


def _encoded(value: SsaValue, dtype: DType, quant: Quant | None) -> SsaValue:
    if not quant or dtype == INT32:
        return formats.encode(value, dtype, quant)
    # Adding the rounder leaves a whole number in the low bits. The bits of a float that is too large saturate too.
    reciprocal = float(1 / FLOAT32.type(quant.scale))  # as the stock kernel has it
    bits = (value.is_nan().select(0, value) * reciprocal + formats.ROUNDER).bitcast("i32", 0)
    steps = bits.apply("ssub.sat", _ROUNDER_BITS - quant.zero_point)
    return saturated(steps, *quant.limits).convert("trunc", formats.stored_element(dtype))


def write_real(kernel: Kernel, view: View, pointer: SsaValue, value: SsaValue) -> None:
    kernel.put(pointer, _encoded(value, view.dtype, view.quant), min(view.dtype.itemsize, WORD))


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

    def finish(self, seed: Cells) -> None:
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

    def _search(self, search: Search, index: SsaValue) -> SsaValue:
        assert isinstance(self.formula, IntegerFormula)
        kernel, piece = self.kernel, index.like(0)
        starts, bases, slopes = (
            kernel.at(kernel.pointer(self.formula.tables[search.table]), part * search.pieces * WORD)
            for part in range(3)
        )
        for bit in reversed(range(search.pieces.bit_length() - 1)):
            later = piece + (1 << bit)
            piece = (kernel.isa.look_up(kernel, starts, later) <= index).select(later, piece)
        start, base, slope = (kernel.isa.look_up(kernel, part, piece) for part in (starts, bases, slopes))
        return base + slope * (index - start)

    def _quotient(self, quotient: Quotient, dividend: SsaValue, divisor: SsaValue) -> SsaValue:
        if dividend.lanes:  # there is no division of vectors
            for lane in range(dividend.lanes):
                dividend = dividend.with_lane(lane, self._quotient(quotient, dividend.lane(lane), divisor.lane(lane)))
            return dividend
        is_zero = divisor.equals(0)
        top, bottom = (it.convert("sext", "i64") for it in (dividend, is_zero.select(1, divisor)))
        result = saturated(top * quotient.multiplier / (bottom << quotient.shift), quotient.low, quotient.high)
        return is_zero.select(saturated(dividend, -1, 1) * quotient.high, result.convert("trunc", "i32"))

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
            case Search():
                return [self._search(expression, index) for index in self._value(expression.index, seed)]
        assert isinstance(expression, Quotient)
        pairs = zip(self._value(expression.dividend, seed), self._value(expression.divisor, seed), strict=True)
        return [self._quotient(expression, *pair) for pair in pairs]

    def _store_integers(self, formula: IntegerFormula, seed: Cells) -> None:
        result, dtype = formula.result, self.kernel.stage.target.dtype
        limits = np.iinfo(dtype := INT8 if dtype == BOOL else dtype)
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
            keep(node, apply_node(node, inputs))
        write_real(kernel, kernel.stage.target, self.target, values[group.root])


def formula_views(kernel: Kernel) -> list[View]:
    """In the order of a site's pointers."""
    assert kernel.stage.formula
    return [kernel.stage.target, *kernel.stage.formula.operands]


def strides_along(views: Sequence[View], axis: int) -> list[int]:
    return [byte_strides(view)[axis] for view in views]


def lanes_of(kernel: Kernel) -> int:
    assert kernel.stage.formula
    return kernel.isa.lanes if takes_vectors(kernel.stage.formula, kernel.stage.target) else 1


def narrowed(total: SsaValue, shift: int) -> SsaValue:
    """A sum that has 64 bits if it has a shift, in 32."""
    return ((total + (1 << shift >> 1)) >> shift).convert("trunc", "i32") if shift else total
