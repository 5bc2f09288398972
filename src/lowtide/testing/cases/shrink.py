"""Making a failing case as small as it can be."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from lowtide.ir.ops import replaced
from lowtide.testing.cases.case import Call, Case, Data


def shrink(case: Case, fails: Callable[[Case], bool]) -> Case:
    """A valid case that still fails, and that no single step makes smaller."""
    while smaller := next((other for other in _smaller_cases(case) if other.is_valid() and fails(other)), None):
        case = smaller
    return case


def _smaller_cases(case: Case) -> Iterator[Case]:
    for index, step in enumerate(case.steps):
        if len(case.steps) > 1:
            yield replace(case, steps=case.steps[:index] + case.steps[index + 1 :])
        for call in _smaller_calls(step) if isinstance(step, Call) else ():
            yield replace(case, steps=replaced(case.steps, index, call))
    for index, data in enumerate(case.inputs):
        for smaller in _smaller_data(data):
            yield replace(case, inputs=replaced(case.inputs, index, smaller))


def _smaller_calls(call: Call) -> Iterator[Call]:
    for name, value in call.options.items():
        yield Call(call.function, {other: kept for other, kept in call.options.items() if other != name})
        for smaller in _smaller_values(value):
            yield Call(call.function, call.options | {name: smaller})


def _smaller_data(data: Data) -> Iterator[Data]:
    if data.channels_last:
        yield replace(data, channels_last=False)
    if data.values in ("negative", "ties", "nan", "infinite"):
        yield replace(data, values="normal")
    for shape in _smaller_values(data.shape):
        yield replace(data, shape=shape)


def _smaller_values(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from (replaced(value, index, smaller) for smaller in _smaller_values(item))
    elif type(value) is int and value > 1:
        yield from dict.fromkeys((1, value // 2, value - 1))
