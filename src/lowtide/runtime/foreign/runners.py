"""Running a method that ExecuTorch wrote: on the stock runtime, or with Lowtide's runners for the other backends."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from lowtide.errors import FormatError, UnsupportedError
from lowtide.formats import pte
from lowtide.formats.foreign_pte import ForeignMethod
from lowtide.ir import ops
from lowtide.runtime.delegate import BACKENDS, STOCK_BACKENDS, Runner
from lowtide.runtime.host_calls import VIEW
from lowtide.runtime.steps import open_steps
from lowtide.runtime.stock import StockProgram, as_tensor

ALIAS = "executorch_prim::et_view.default"  # a view that copies nothing


def open_runner(file: memoryview, method: ForeignMethod, threads: int | None) -> Runner:
    program = method.program
    backends = {call.backend for call in program.delegates}
    if method.has_external_weights:
        raise UnsupportedError("the file's weights are in a .ptd file: export it again with them inside")
    if backends <= STOCK_BACKENDS:
        return partial(_OnStockRuntime(bytes(file), threads, method).run, program.name)
    if others := sorted(backends - BACKENDS.keys()):
        together = " beside another backend" if others == sorted(STOCK_BACKENDS) else ""
        raise UnsupportedError(
            f"the file calls {others[0]!r}, which Lowtide cannot run{together}: it can only inspect it"
        )
    if not method.is_plain:
        raise UnsupportedError(
            f"Lowtide runs ExecuTorch's files for {min(backends)} only without branches, state and channels-last "
            "tensors: it can only inspect this one"
        )
    inputs, outputs = (
        tuple(index for index in side if isinstance(program.values[index], pte.TensorValue))
        for side in (program.inputs, program.outputs)
    )
    calls = list(map(_copying, program.calls))
    try:
        return open_steps(replace(program, inputs=inputs, outputs=outputs, calls=calls), threads)
    except FormatError as error:  # which would call the file damaged, where it may only be unusual
        problem = str(error).removeprefix("the file is damaged: ")
        raise UnsupportedError(f"Lowtide can only inspect this file of ExecuTorch's, since {problem}") from error


def _copying(call: pte.Call) -> pte.Call:
    is_alias = isinstance(call, pte.KernelCall) and call.operator == ALIAS
    return pte.KernelCall(VIEW, (*call.args, *call.args[-1:])) if is_alias else call


class _OnStockRuntime(StockProgram):
    verification = "InternalConsistency"  # no checksum has vouched for the file

    def __init__(self, data: bytes, threads: int | None, method: ForeignMethod) -> None:
        self._method = method
        super().__init__(data, threads, {method.program.name: ()})

    def _arguments(self, arrays: Sequence[np.ndarray]) -> list[Any]:
        """An argument that is no tensor must have the value that the model was exported with."""
        program, given = self._method.program, iter(arrays)
        return [
            _in_order(next(given), self._method.orders.get(index))
            if isinstance(value := program.values[index], pte.TensorValue)
            else value
            for index in program.inputs
        ]


def _in_order(array: np.ndarray, order: Sequence[int] | None) -> Any:
    return as_tensor(array.transpose(order)).permute(ops.inverse(order)) if order else as_tensor(array)
