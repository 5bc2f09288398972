"""SSA values with Python's operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Protocol, TypeAlias

from lowtide.ir.dims import Dim

_FLOATS = ("half", "float", "double")
_UNKNOWN = "this value is not known until the code runs: branch with `when`, or choose with `select`"


class Code(Protocol):
    """What a value needs of the function that it belongs to."""

    def pure(self, element: str, lanes: int, text: str) -> SsaValue: ...

    def constant(self, number: float, element: str, lanes: int = 0) -> SsaValue: ...

    def intrinsic(self, name: str, element: str, lanes: int, arguments: Sequence[SsaValue]) -> SsaValue: ...

    def vector(self, numbers: Sequence[float], element: str) -> SsaValue: ...

    def integer(self, index: Index) -> SsaValue: ...

    def quotient(self, dividend: SsaValue, divisor: Dim) -> SsaValue: ...


@cache
def type_name(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>" if lanes else element


@cache
def _suffix(element: str, lanes: int) -> str:
    element = {"half": "f16", "float": "f32", "double": "f64", "ptr": "p0"}.get(element, element)
    return f"v{lanes}{element}" if lanes else element


def _arithmetic(
    for_floats: str, for_integers: str, *, swapped: bool = False
) -> Callable[[SsaValue, ValueOrNumber], SsaValue]:
    def operator(self: SsaValue, other: ValueOrNumber) -> SsaValue:
        left, right = (self.like(other), self) if swapped else (self, self.like(other))
        opcode = for_floats if self.element in _FLOATS else for_integers
        return self.code.pure(self.element, self.lanes, f"{opcode} {left.type} {left.name}, {right.name}")

    return operator


def _comparison(for_floats: str, for_integers: str) -> Callable[[SsaValue, ValueOrNumber], SsaValue]:
    def operator(self: SsaValue, other: ValueOrNumber) -> SsaValue:
        opcode = f"fcmp {for_floats}" if self.is_float else f"icmp {for_integers}"
        return self.code.pure("i1", self.lanes, f"{opcode} {self}, {self.like(other).name}")

    return operator


class SsaValue:
    """A scalar (`lanes` is 0) or a vector. Integers are signed. As a string, it is a typed LLVM operand."""

    __slots__ = ("code", "element", "lanes", "name", "type")

    def __init__(self, code: Code, element: str, lanes: int, name: str) -> None:
        self.code, self.element, self.lanes, self.name = code, element, lanes, name
        self.type = type_name(element, lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError(_UNKNOWN)

    @property
    def is_float(self) -> bool:
        return self.element in _FLOATS

    @property
    def suffix(self) -> str:
        """How an overloaded intrinsic's name spells this type."""
        return _suffix(self.element, self.lanes)

    def like(self, other: ValueOrNumber) -> SsaValue:
        return other if isinstance(other, SsaValue) else self.code.constant(other, self.element, self.lanes)

    __add__, __radd__ = _arithmetic("fadd", "add"), _arithmetic("fadd", "add", swapped=True)
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", swapped=True)
    __mul__, __rmul__ = _arithmetic("fmul", "mul"), _arithmetic("fmul", "mul", swapped=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", "sdiv"), _arithmetic("fdiv", "sdiv", swapped=True)
    __mod__ = _arithmetic("frem", "srem")
    __and__, __or__, __xor__ = _arithmetic("", "and"), _arithmetic("", "or"), _arithmetic("", "xor")
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "ashr")
    __lt__, __le__ = _comparison("olt", "slt"), _comparison("ole", "sle")
    __gt__, __ge__ = _comparison("ogt", "sgt"), _comparison("oge", "sge")
    equals, differs = _comparison("oeq", "eq"), _comparison("une", "ne")
    below_unsigned = _comparison("", "ult")

    def __neg__(self) -> SsaValue:
        return self.code.pure(self.element, self.lanes, f"fneg {self}") if self.is_float else 0 - self

    def __invert__(self) -> SsaValue:
        return self ^ -1

    def __abs__(self) -> SsaValue:
        return self.apply("fabs") if self.is_float else (self < 0).select(-self, self)

    def is_nan(self) -> SsaValue:
        return self.code.pure("i1", self.lanes, f"fcmp uno {self}, {self.name}")

    def select(self, if_true: ValueOrNumber, if_false: ValueOrNumber) -> SsaValue:
        typed = if_true if isinstance(if_true, SsaValue) else if_false
        assert isinstance(typed, SsaValue)
        text = f"select {self}, {typed.like(if_true)}, {typed.like(if_false)}"
        return self.code.pure(typed.element, typed.lanes, text)

    def apply(self, intrinsic: str, *others: ValueOrNumber) -> SsaValue:
        """An LLVM intrinsic whose operands and result all have this value's type."""
        operands = [self, *map(self.like, others)]
        return self.code.intrinsic(f"llvm.{intrinsic}.{self.suffix}", self.element, self.lanes, operands)

    def fma(self, factor: ValueOrNumber, addend: ValueOrNumber) -> SsaValue:
        return self.apply("fmuladd", factor, addend)

    def convert(self, opcode: str, element: str) -> SsaValue:
        if element == self.element:
            return self
        return self.code.pure(element, self.lanes, f"{opcode} {self} to {type_name(element, self.lanes)}")

    def bitcast(self, element: str, lanes: int | None = None) -> SsaValue:
        lanes = self.lanes if lanes is None else lanes
        return self.code.pure(element, lanes, f"bitcast {self} to {type_name(element, lanes)}")

    def shuffle(self, other: SsaValue | None, picks: list[int | None]) -> SsaValue:
        """Lanes of this vector followed by `other`. A pick of None may hold anything."""
        if len(picks) == self.lanes and all(pick in (None, lane) for lane, pick in enumerate(picks)):
            return self
        mask = ", ".join("i32 undef" if pick is None else f"i32 {pick}" for pick in picks)
        second = f"{self.type} undef" if other is None else other
        text = f"shufflevector {self}, {second}, <{len(picks)} x i32> <{mask}>"
        return self.code.pure(self.element, len(picks), text)

    def splat(self, lanes: int) -> SsaValue:
        poison = SsaValue(self.code, self.element, lanes, "poison")
        text = f"shufflevector {poison.with_lane(0, self)}, {poison}, <{lanes} x i32> zeroinitializer"
        return self.code.pure(self.element, lanes, text)

    def with_lane(self, lane: int, scalar: SsaValue) -> SsaValue:
        return self.code.pure(self.element, self.lanes, f"insertelement {self}, {scalar}, i32 {lane}")

    def lane(self, lane: int) -> SsaValue:
        return self.code.pure(self.element, 0, f"extractelement {self}, i32 {lane}")

    def any(self) -> SsaValue:
        return self.bitcast(f"i{self.lanes}", 0).differs(0)


ValueOrNumber: TypeAlias = SsaValue | float


class Offset:
    """A run-time integer plus a constant. Keeping the constant apart lets it become an address's displacement."""

    __slots__ = ("base", "constant")

    def __init__(self, base: SsaValue, constant: int = 0) -> None:
        self.base, self.constant = base, constant

    def __bool__(self) -> bool:
        raise TypeError(_UNKNOWN)

    def __add__(self, other: Index) -> Offset:
        if isinstance(other, Offset):
            return Offset(self.base + other.base, self.constant + other.constant)
        if isinstance(other, int):
            return Offset(self.base, self.constant + other)
        return Offset(self.base + self.base.code.integer(other), self.constant)

    def __mul__(self, factor: Index) -> Index:
        if not isinstance(factor, int):
            # Neighbouring rows then share one product, and their distances are the same in every turn of a loop.
            product = Offset(self.base * self.base.code.integer(factor))
            return product + factor * self.constant
        if factor in (0, 1):
            return self if factor else 0
        return Offset(self.base * factor, self.constant * factor)

    def __sub__(self, other: Index) -> Offset:
        return self + other * -1

    def __rsub__(self, other: Dim) -> Index:
        return self * -1 + other

    def __floordiv__(self, divisor: Dim) -> Index:
        """Of a value that is not negative."""
        if divisor == 1:
            return self
        return Offset(self.base.code.quotient(self.value, divisor))

    def __mod__(self, divisor: Dim) -> Index:
        return 0 if divisor == 1 else self - self // divisor * divisor

    __radd__, __rmul__ = __add__, __mul__

    @property
    def value(self) -> SsaValue:
        return self.base + self.constant if self.constant else self.base


Index: TypeAlias = Offset | Dim
