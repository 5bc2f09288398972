"""Running the kernel calls between delegates.

Conversions at a delegate's boundary are done in NumPy, so that they need no ExecuTorch. Each run of other kernel calls
becomes a program of its own for the stock runtime.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeGuard

import numpy as np

from lowtide.errors import FormatError
from lowtide.formats import pte
from lowtide.ir.types import Quant
from lowtide.runtime.delegate import Runner

_QUANTIZE = "quantized_decomposed::quantize_per_tensor.out"
_DEQUANTIZE = "quantized_decomposed::dequantize_per_tensor.out"
VIEW = "aten::view_copy.out"
_CONVERSIONS = (_QUANTIZE, _DEQUANTIZE, "aten::_to_copy.out", VIEW)
_SIZE_OPERATORS = ("aten::sym_size.", "executorch_prim::")


def is_conversion(call: pte.Call, program: pte.StoredProgram) -> TypeGuard[pte.KernelCall]:
    if not isinstance(call, pte.KernelCall) or call.operator not in _CONVERSIONS or not call.args:
        return False
    return call.operator != VIEW or not program.tensor(call.args[-1]).dynamic


def is_size_call(call: pte.Call) -> bool:
    """Whether it works out a dynamic size, into its last argument."""
    return isinstance(call, pte.KernelCall) and call.operator.startswith(_SIZE_OPERATORS) and bool(call.args)


def with_earlier_sizes(
    program: pte.StoredProgram, calls: list[pte.Call], size_calls: Mapping[int, pte.Call]
) -> list[pte.Call]:
    """The calls, after those that work out the sizes that they take. `size_calls` are in order, by their results."""
    needed = set(pte.with_members(program.values, (index for call in calls for index in call.args)))
    own, earlier = set(map(id, calls)), []
    for result, call in reversed(list(size_calls.items())):
        if result in needed and id(call) not in own:
            needed.update(call.args)
            earlier.append(call)
    return [*reversed(earlier), *calls]


def quant_of(program: pte.StoredProgram, call: pte.KernelCall) -> Quant | None:
    """What a conversion quantizes to or dequantizes from, if it does either."""
    source, result = (program.tensor(index) for index in (call.args[0], call.args[-1]))
    arguments: list[pte.Value] = [program.values[index] for index in call.args[1:3]]
    scale, zero_point, *_ = [*arguments, None, None]
    integers = {_QUANTIZE: result.dtype, _DEQUANTIZE: source.dtype}.get(call.operator)
    if source.nbytes // source.dtype.itemsize != result.nbytes // result.dtype.itemsize:
        raise FormatError("the file is damaged: a conversion changes a tensor's size")
    if integers is None:
        return None
    if not (isinstance(scale, float) and isinstance(zero_point, int) and integers.kind in "iu"):
        raise FormatError("the file is damaged: a conversion has bad arguments")
    return Quant(integers, (scale,), zero_point)


def open_conversion(program: pte.StoredProgram, call: pte.KernelCall) -> Runner:
    source, result = (program.tensor(index) for index in (call.args[0], call.args[-1]))
    quant = quant_of(program, call)

    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        x = source.data if source.data is not None else arrays[0]
        with np.errstate(all="ignore"):
            if quant and call.operator == _QUANTIZE:  # the stock kernel multiplies by the scale's reciprocal
                x = replace(quant, scales=(1.0,)).quantize(x * (np.float32(1) / np.float32(quant.scale)))
            elif quant:
                x = quant.dequantize(x)
            return [x.astype(result.dtype, copy=not quant).reshape(x.shape if result.dynamic else result.sizes)]

    return run


def excerpt(
    program: pte.StoredProgram, calls: Sequence[pte.Call], inputs: Sequence[int], outputs: Sequence[int]
) -> pte.StoredProgram:
    """The calls as a program with only their own values, so that its size does not grow with the rest."""
    # They keep their order, because the stock runtime reads a list's members before the list.
    used = sorted(set(pte.with_members(program.values, (index for call in calls for index in call.args))))
    numbers = {index: number for number, index in enumerate(used)}

    def renumbered(indices: Sequence[int]) -> tuple[int, ...]:
        return tuple(-1 if index == -1 else numbers[index] for index in indices)

    values = [
        replace(value, items=renumbered(value.items)) if isinstance(value, pte.List) and value.references else value
        for value in (program.values[index] for index in used)
    ]
    calls = [replace(call, args=renumbered(call.args)) for call in calls]
    return pte.StoredProgram(values, renumbered(inputs), renumbered(outputs), calls, program.arena_bytes)
