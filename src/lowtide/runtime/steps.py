"""Running a program call by call, for delegates that Lowtide runs itself.

Conversions at a delegate's boundary are done in NumPy, so that they need no ExecuTorch. Each run of other kernel calls
becomes a program of its own for the stock runtime.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lowtide.errors import FormatError
from lowtide.formats import pte
from lowtide.ir.types import Quant, TensorType
from lowtide.runtime.delegate import RUNNERS, Delegate, Runner
from lowtide.runtime.stock import open_stock

_QUANTIZE = "quantized_decomposed::quantize_per_tensor.out"
_DEQUANTIZE = "quantized_decomposed::dequantize_per_tensor.out"
_CONVERSIONS = (_QUANTIZE, _DEQUANTIZE, "aten::_to_copy.out", "aten::view_copy.out")

_Call = pte.KernelCall | pte.DelegateCall


class _Step(NamedTuple):
    run: Runner
    reads: tuple[int, ...]
    writes: tuple[int, ...]


def _with_scalars(program: pte.Program, call: _Call) -> _Call:
    if not isinstance(call, pte.DelegateCall) or pte.SCALARS_SPEC not in call.specs:
        return call
    args = tuple(
        int(word) if word.isdigit() and len(word) < 10 else -1 for word in call.specs[pte.SCALARS_SPEC].split()
    )
    for index in args:
        program.tensor(index)
    return replace(call, args=args)


def _groups(calls: Sequence[_Call]) -> Iterator[list[_Call]]:
    for is_kernel, run in itertools.groupby(calls, lambda call: isinstance(call, pte.KernelCall)):
        members = list(run)
        if is_kernel and any(isinstance(c, pte.KernelCall) and c.operator not in _CONVERSIONS for c in members):
            yield members
        else:
            yield from ([call] for call in members)


def _variables(program: pte.Program, used: Sequence[int]) -> list[int]:
    tensors = (i for i in dict.fromkeys(used) if isinstance(program.values[i], pte.Tensor))
    return [index for index in tensors if program.tensor(index).data is None]


def _conversion(program: pte.Program, call: pte.KernelCall) -> Runner:
    source, result = (program.tensor(index) for index in (call.args[0], call.args[-1]))
    arguments: list[pte.Value] = [program.values[index] for index in call.args[1:3]]
    scale, zero_point, *_ = [*arguments, None, None]
    integers = {_QUANTIZE: result.dtype, _DEQUANTIZE: source.dtype}.get(call.operator)
    if source.nbytes // source.dtype.itemsize != result.nbytes // result.dtype.itemsize:
        raise FormatError("the file is damaged: a conversion changes a tensor's size")
    quant = None
    if integers is not None:
        if not (isinstance(scale, float) and isinstance(zero_point, int) and integers.kind in "iu"):
            raise FormatError("the file is damaged: a conversion has bad arguments")
        quant = Quant(integers, (scale,), zero_point)

    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        x = source.data if source.data is not None else arrays[0]
        with np.errstate(all="ignore"):
            if quant:
                x = quant.quantize(x) if call.operator == _QUANTIZE else quant.dequantize(x)
            return [x.astype(result.dtype, copy=not quant).reshape(result.sizes)]

    return run


def _steps(program: pte.Program, stand_ins: Sequence[bytes | None], threads: int | None) -> Iterator[_Step]:
    groups = list(_groups([_with_scalars(program, call) for call in program.calls]))
    uses = [list(pte.with_members(program.values, (i for call in group for i in call.args))) for group in groups]
    last_use = {index: position for position, used in enumerate([*uses, program.outputs]) for index in used}
    known = set(program.inputs)
    remaining_stand_ins = iter(stand_ins)
    for position, (group, used) in enumerate(zip(groups, uses, strict=True)):
        call, variables = group[0], _variables(program, used)
        reads = tuple(index for index in variables if index in known)
        writes = tuple(index for index in variables if index not in known)
        if isinstance(call, pte.DelegateCall) and call.backend in RUNNERS and call.args == reads + writes:
            inputs, outputs = (
                tuple(TensorType(tensor.sizes, tensor.dtype) for tensor in map(program.tensor, side))
                for side in (reads, writes)
            )
            stand_in = next(remaining_stand_ins, None)
            run = Delegate(call.backend, memoryview(call.data), call.specs, inputs, outputs, threads, stand_in).open()
        elif isinstance(call, pte.DelegateCall) or not writes:
            raise FormatError("the file is damaged: it has a call that Lowtide does not write")
        elif len(group) == 1 and call.operator in _CONVERSIONS and writes == call.args[-1:] != call.args[:1]:
            run = _conversion(program, call)
        else:
            writes = tuple(index for index in writes if last_use[index] > position)
            wanted = set(used)
            values = [value if index in wanted else None for index, value in enumerate(program.values)]
            part = replace(program, values=values, inputs=reads, outputs=writes, calls=group, named_data={})
            run = open_stock(pte.write_program(part), None)
        known.update(writes)
        yield _Step(run, reads, writes)
    if not known.issuperset(program.outputs):
        raise FormatError("the file is damaged: nothing writes one of its outputs")


def open_steps(program: pte.Program, stand_ins: Sequence[bytes | None], threads: int | None) -> Runner:
    steps = list(_steps(program, stand_ins, threads))
    inputs, outputs = program.inputs, program.outputs

    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        values = dict(zip(inputs, arrays, strict=True))
        for step in steps:
            values.update(zip(step.writes, step.run(*(values[index] for index in step.reads)), strict=True))
        return [values[index] for index in outputs]

    return run
