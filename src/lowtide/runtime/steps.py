"""Running a program call by call, for delegates that Lowtide runs itself."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lowtide.errors import FormatError
from lowtide.formats import pte
from lowtide.formats.container import ALIGNMENT
from lowtide.ir.memory import align
from lowtide.ir.signature import Signature
from lowtide.ir.types import TensorType
from lowtide.runtime.delegate import BACKENDS, Delegate, Runner
from lowtide.runtime.host_calls import excerpt, is_conversion, is_size_call, open_conversion, with_earlier_sizes
from lowtide.runtime.state import FILLED
from lowtide.runtime.stock import open_stock


class _Step(NamedTuple):
    run: Runner
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    last_reads: tuple[int, ...]  # no later step needs these


def as_function(program: pte.StoredProgram, signature: Signature) -> pte.StoredProgram:
    """The method with its state as further inputs and outputs, and without the calls that fill and overwrite it."""
    places, calls = program.state, list(program.calls)
    match calls:
        case [pte.KernelCall(args=[mark, *_]), pte.Jump(count=count), *rest] if mark == places.get(FILLED):
            calls = rest[count:]
    updates: list[int] = []
    for tensor in reversed(signature.written):
        match calls and calls.pop():
            case pte.KernelCall(pte.COPY, [place, update, _, _]) if place == places[tensor.name]:
                updates.insert(0, update)
            case _:
                raise FormatError("the file is damaged: it does not update its state")
    values = list(program.values)
    start = align(program.arena_bytes, ALIGNMENT)
    for index in places.values():
        held = program.tensor(index)
        values[index] = replace(held, offset=start + held.offset, data=None, state="")
    inputs = (*program.inputs, *(places[tensor.name] for tensor in signature.state))
    return pte.StoredProgram(values, inputs, (*program.outputs, *updates), calls, start + program.state_bytes)


def _with_scalars(program: pte.StoredProgram, call: pte.Call) -> pte.Call:
    if not isinstance(call, pte.DelegateCall) or pte.SCALARS_SPEC not in call.specs:
        return call
    words = call.specs[pte.SCALARS_SPEC].split()
    args = tuple(int(word) if word.isdigit() and len(word) < 10 else -1 for word in words)
    for index in args:
        program.tensor(index)
    return replace(call, args=args)


def _groups(program: pte.StoredProgram) -> Iterator[list[pte.Call]]:
    """Each needs nothing of the others but tensors. A runner gives its own outputs their sizes."""
    calls = [_with_scalars(program, call) for call in program.calls if not _sets_sizes(call)]
    size_calls = {call.args[-1]: call for call in calls if is_size_call(call)}
    for is_kernel, run in itertools.groupby(calls, lambda call: not isinstance(call, pte.DelegateCall)):
        members = list(run)
        work = [call for call in members if not is_size_call(call)]
        if is_kernel and not all(is_conversion(call, program) for call in work):
            yield with_earlier_sizes(program, members, size_calls)
        else:
            yield from ([call] for call in work)


def _sets_sizes(call: pte.Call) -> bool:
    return isinstance(call, pte.KernelCall) and call.operator == pte.SET_SIZES


def _variables(program: pte.StoredProgram, used: Sequence[int]) -> list[int]:
    tensors = (i for i in dict.fromkeys(used) if isinstance(program.values[i], pte.TensorValue))
    return [index for index in tensors if program.tensor(index).data is None]


def _delegate(program: pte.StoredProgram, call: pte.DelegateCall, input_count: int, threads: int | None) -> Delegate:
    tensors = list(map(program.tensor, call.args))
    types = tuple(TensorType(tensor.sizes, tensor.dtype) for tensor in tensors)
    inputs, outputs = types[:input_count], types[input_count:]
    dynamic = tuple(tensor.dynamic for tensor in tensors[input_count:])
    return Delegate(call.backend, call.payload, call.specs, inputs, outputs, threads, dynamic_outputs=dynamic)


def sole_delegate(program: pte.StoredProgram, threads: int | None) -> Delegate | None:
    """The call that takes the program's inputs to its outputs, if one does. Its runner then needs no steps."""
    match [call for call in program.calls if not (_sets_sizes(call) or is_size_call(call))]:
        case [pte.DelegateCall() as call] if call.backend in BACKENDS and call.args == program.inputs + program.outputs:
            return _delegate(program, call, len(program.inputs), threads)
    return None


def _steps(program: pte.StoredProgram, threads: int | None) -> Iterator[_Step]:
    groups = list(_groups(program))
    uses = [list(pte.with_members(program.values, (i for call in group for i in call.args))) for group in groups]
    last_use = {index: position for position, used in enumerate([*uses, program.outputs]) for index in used}
    known = set(program.inputs)
    for position, (group, used) in enumerate(zip(groups, uses, strict=True)):
        call, variables = group[0], _variables(program, used)
        reads = tuple(index for index in variables if index in known)
        writes = tuple(index for index in variables if index not in known)
        if isinstance(call, pte.DelegateCall) and call.backend in BACKENDS and call.args == reads + writes:
            run = _delegate(program, call, len(reads), threads).open()
        elif isinstance(call, pte.DelegateCall) or not writes:
            raise FormatError("the file is damaged: it has a call that Lowtide does not write")
        elif len(group) == 1 and is_conversion(call, program) and writes == call.args[-1:] != call.args[:1]:
            run = open_conversion(program, call)
        else:
            writes = tuple(index for index in writes if last_use[index] > position)
            run = open_stock(pte.write_program(excerpt(program, group, reads, writes)), None)
        known.update(writes)
        yield _Step(run, reads, writes, tuple(index for index in reads if last_use[index] == position))
    if not known.issuperset(program.outputs):
        raise FormatError("the file is damaged: nothing writes one of its outputs")


def open_steps(program: pte.StoredProgram, threads: int | None) -> Runner:
    steps = list(_steps(program, threads))
    inputs, outputs = program.inputs, program.outputs

    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        values = dict(zip(inputs, arrays, strict=True))
        for step in steps:
            results = step.run(*(values[index] for index in step.reads))
            if len(results) != len(step.writes):
                raise FormatError("the file is damaged: a call gives other outputs than its program states")
            values.update(zip(step.writes, results, strict=True))
            for index in step.last_reads:
                del values[index]
        return [values[index] for index in outputs]

    return run
