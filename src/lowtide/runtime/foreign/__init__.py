"""Inspecting and running a file that ExecuTorch's own compiler wrote, so that it can be compared with Lowtide's."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from lowtide.errors import FormatError
from lowtide.formats import pte
from lowtide.formats.foreign_pte import ForeignMethod, read_foreign_methods
from lowtide.formats.pte_schema import SCALAR_TYPES
from lowtide.ir import Quant, TensorType, ops
from lowtide.ir.dims import Symbol
from lowtide.ir.signature import Signature
from lowtide.runtime.foreign.describe import describe
from lowtide.runtime.foreign.runners import open_runner
from lowtide.runtime.manifest import Manifest, packed
from lowtide.runtime.methods import Method


def foreign_methods(file: memoryview, threads: int | None) -> dict[str, Method]:
    """Those that compute something. ExecuTorch also stores settings as methods, which only return a constant."""
    methods = read_foreign_methods(file)
    settings = {
        name: it.program.values[it.program.outputs[0]]
        for name, it in methods.items()
        if not (it.program.calls or it.program.inputs) and len(it.program.outputs) == 1
    }
    return {
        name: Method(_manifest(method, settings), partial(open_runner, file, method, threads))
        for name, method in methods.items()
        if name not in settings or len(settings) == len(methods)
    }


def _manifest(method: ForeignMethod, settings: Mapping[str, pte.Value]) -> Manifest:
    program = method.program
    inputs, outputs = (
        [
            _type(tensor, f"{side}{place}", program.name, settings)
            for place, index in enumerate(indices)
            if isinstance(tensor := program.values[index], pte.TensorValue)
        ]
        for side, indices in (("input", program.inputs), ("output", program.outputs))
    )
    names = ["input"] if len(inputs) == 1 else [f"input_{number}" for number in range(len(inputs))]
    signature = Signature.flat(names, len(outputs))
    results = dict(zip(signature.output_names, outputs, strict=True))
    report = describe(method, dict(zip(names, inputs, strict=True)), results)
    return Manifest(tuple(map(ops.Input, names, inputs)), tuple(outputs), signature, packed(report))


def _type(tensor: pte.TensorValue, role: str, method: str, settings: Mapping[str, pte.Value]) -> TensorType:
    """The file says that a tensor is dynamic, but not along which axes."""
    if tensor.dtype not in SCALAR_TYPES:
        raise FormatError(f"{role} of method {method!r} has a type of which Lowtide has no tensors")
    shape = tuple(
        Symbol(f"{role}_{axis}", 1, size) if tensor.dynamic and size > 1 else size
        for axis, size in enumerate(tensor.sizes)
    )
    # ExecuTorch's passes for integer inputs and outputs leave these settings.
    scale, zero_point = (
        settings.get(f"{method}_{role}_{key}", settings.get(f"{role}_{key}")) for key in ("scale", "zp")
    )
    if not (tensor.dtype.kind in "iu" and isinstance(scale, float) and scale > 0 and isinstance(zero_point, int)):
        return TensorType(shape, tensor.dtype)
    return TensorType(shape, tensor.dtype, Quant(tensor.dtype, (scale,), zero_point))
