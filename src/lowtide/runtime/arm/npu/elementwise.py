"""Operations on one or two feature maps, element by element."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from lowtide.runtime.arm.npu import feature_maps, output
from lowtide.runtime.arm.npu.encoding import as_signed
from lowtide.runtime.arm.npu.faults import require
from lowtide.runtime.arm.npu.rounding import fits, scaled, scaled_as, shift_right
from lowtide.runtime.arm.npu.state import State

_WORD_BITS = 32
_HEADROOM = {1: 20, 2: 15}  # by an element's bytes, the fraction that a U55 or U65 gives the operands of an addition


def _leading_zeros(a: np.ndarray) -> np.ndarray:
    return np.where(a < 0, 0, _WORD_BITS - np.frexp(a)[1].astype(np.int64))


def _quotient(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    require(b.all(), "it divides by zero")
    return np.sign(a) * np.sign(b) * (np.abs(a) // np.abs(b))


def _truth(compare: np.ufunc) -> Callable[..., np.ndarray]:
    return lambda a, b: -compare(a, b).astype(np.int64)  # true has every bit set


_UNARY: dict[str, Callable[..., np.ndarray]] = {"abs": np.abs, "clz": _leading_zeros, "not": np.invert}
_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = _UNARY | {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _quotient,
    "min": np.minimum,
    "max": np.maximum,
    "shl": np.left_shift,
    "eq": _truth(np.equal),
    "ne": _truth(np.not_equal),
    "ge": _truth(np.greater_equal),
    "gt": _truth(np.greater),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "and_not": lambda a, b: a & ~b,
}


def elementwise(state: State) -> None:
    function = state["function"]
    feature_maps.require_modest(state.output_shape)
    names = ("ifm",) if function in _UNARY else ("ifm", "ifm2")
    require(len({state[f"{name}.size"] for name in names}) == 1, "the operands' elements differ in size")
    operands = [_operand(state, name) for name in names]
    if state.npu.is_u85:
        operands = [scaled_as(state, name, values) for name, values in zip(names, operands, strict=True)]
        require(all(fits(values, _WORD_BITS) for values in operands), "a scaled operand overflows 32 bits")
    elif len(operands) == 2:
        operands = operands[::-1] if state["ifm2.is_first"] else operands
        operands = _scaled_terms(state, operands) if function in ("add", "sub") else operands
    if function in ("shl", "shr"):
        require(operands[1].min() >= 0 and operands[1].max() < _WORD_BITS, "a shift is not of 0 to 31 bits")
    if function == "shr":
        results = shift_right(operands[0], operands[1], state["ofm.rounding"])
    else:
        results = _FUNCTIONS[function](*operands)
    if state["ofm.has_one_scale"]:
        require(state["ofm.scale"] == 1 or _can_scale(state), "a 32-bit result is scaled by more than a shift")
        results = scaled_as(state, "ofm", results)
    output.store(state, np.broadcast_to(results, state.output_shape))


def _operand(state: State, name: str) -> np.ndarray:
    if state[f"{name}.is_scalar"]:
        bits = 8 * state[f"{name}.size"]
        value = as_signed(state["scalar"], bits) if state[f"{name}.signed"] else state["scalar"]
        return np.full((1, 1, 1), value - feature_maps.zero_point(state, name), np.int64)
    shape = [1 if state[f"{name}.broadcast"] >> axis & 1 else size for axis, size in enumerate(state.output_shape)]
    return feature_maps.read(state, name, shape)


def _scaled_terms(state: State, terms: list[np.ndarray]) -> list[np.ndarray]:
    """A U55 or U65 multiplies both by 16-bit integers, or else one by a 32-bit scale and the other by a half."""
    chosen = state["ifm.scaled_operand"]
    if chosen is None:
        return [term * (state[f"operand{index}.scale"] & 0xFFFF) for index, term in enumerate(terms)]
    require(state["ifm.size"] in _HEADROOM, "a 32-bit operand is scaled")
    headroom = _HEADROOM[state["ifm.size"]]
    scale = state["operand0.scale"], state["operand0.shift"], state["ifm.rounding"], headroom
    return [scaled(term, *scale) if index == chosen else term << (headroom - 1) for index, term in enumerate(terms)]


def _can_scale(state: State) -> bool:
    if state.npu.is_u85:
        return state["function"] != "mul" or state["ifm.size"] < 4
    return max(state["ifm.size"], state["ofm.size"]) < 4
