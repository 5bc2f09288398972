"""The report of a method that ExecuTorch wrote, as far as its file tells: what runs where, and what is slow."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from lowtide.formats import pte
from lowtide.formats.container import blob_size
from lowtide.formats.foreign_pte import ForeignMethod
from lowtide.formats.xnnpack import survey_payload
from lowtide.ir import TensorType
from lowtide.runtime.delegate import STOCK_BACKENDS
from lowtide.runtime.host_calls import VIEW, is_size_call

TARGET = "executorch"

_NOTE = "ExecuTorch's compiler wrote this file, which names no layers"
_UNCOUNTED = "; a delegate call other than XNNPACK's counts as one operation"
_REMEDY = "compile the model with Lowtide, which rewrites what a delegate refuses and says why it cannot"
_INTEGER_BACKENDS = {"EthosUBackend"}
_CONVERSIONS = ("quantize_per_tensor", "dequantize_per_tensor", "_to_copy", "_to_dim_order_copy")
# The operators of ExecuTorch 1.5's optimized kernel library. Every other ATen operator has only a portable kernel.
_OPTIMIZED = {
    *("_fft_c2r", "_fft_r2c", "_log_softmax", "add", "bmm", "div", "elu", "exp", "gelu", "grid_sampler_2d", "le"),
    *("linear", "mm", "mul", "native_layer_norm", "sub", "sum", "where"),
}
_HEAVY = ("convolution", "addmm", "pool")  # parts of the names of operators that read many cells for each result


def describe(
    method: ForeignMethod, inputs: Mapping[str, TensorType], outputs: Mapping[str, TensorType]
) -> dict[str, Any]:
    program = method.program
    surveys = [
        survey_payload(it.payload) if it.backend in STOCK_BACKENDS else (1, it.backend in _INTEGER_BACKENDS)
        for it in program.delegates
    ]
    kernels = Counter(it.operator for it in program.calls if isinstance(it, pte.KernelCall) and not is_size_call(it))
    is_quantized = (
        any(is_quantized for _, is_quantized in surveys)
        or any("quantize" in operator for operator in kernels)
        or any(type.quant for type in inputs.values())
    )
    constants = sum(it.nbytes for it in program.values if isinstance(it, pte.TensorValue) and it.data is not None)
    blobs = [*program.named_data.values(), *(call.payload for call in program.delegates)]
    graph, fallbacks = _graph(program, inputs)
    return {
        "target": TARGET,
        "precision": "integers" if is_quantized else "float",
        "note": _NOTE + _UNCOUNTED * any(it.backend not in STOCK_BACKENDS for it in program.delegates),
        "inputs": _tensors(inputs),
        "outputs": _tensors(outputs),
        "partitions": [
            {"backend": call.backend, "operations": count, "payload_bytes": len(call.payload), "estimates": {}}
            for call, (count, _) in zip(program.delegates, surveys, strict=True)
        ],
        "host_kernels": dict(kernels),
        "fallbacks": fallbacks,
        "rewrites": [],
        "memory": {
            "weight_bytes": constants + sum(map(blob_size, blobs)),
            "activation_bytes": method.arena_bytes,
            "arena_bytes": method.arena_bytes,
        },
        "estimates": {},
        "graph": graph,
    }


def _tensors(types: Mapping[str, TensorType]) -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "type": str(type),
            "scale": type.quant.scale if type.quant else None,
            "zero_point": type.quant.zero_point if type.quant else None,
        }
        for name, type in types.items()
    ]


def _graph(program: pte.StoredProgram, inputs: Mapping[str, TensorType]) -> tuple[list[Any], list[Any]]:
    """A node for each input and call, and the fallbacks among them."""
    graph = [_node("input", name, str(type), [], None) for name, type in inputs.items()]
    makers = {index: position for position, index in enumerate(_variables(program, program.inputs))}
    ends = {*program.inputs, *program.outputs}
    partitions = {call: number for number, call in enumerate(program.delegates)}
    fallbacks = []
    for call in program.calls:
        used = list(_variables(program, call.args))
        if isinstance(call, pte.DelegateCall):
            name, written, limit = call.backend, [index for index in used if index not in makers], None
        elif isinstance(call, pte.KernelCall) and (written := list(_variables(program, call.args[-1:]))):
            name, limit = call.operator, _limit(call, is_at_boundary=not ends.isdisjoint(used))
        else:
            continue
        type = ", ".join(f"{it.dtype.name}{list(it.sizes)}" for it in map(program.tensor, written[:1]))
        sources = list(dict.fromkeys(makers[index] for index in used if makers.get(index, len(graph)) < len(graph)))
        if limit:
            origin = {"operator": name, "module": "", "source": ""}
            fallbacks.append(origin | {"limit": limit, "remedy": _REMEDY, "node": len(graph)})
        makers |= dict.fromkeys(written, len(graph))
        graph.append(_node(_short(name), name, type, sources, partitions.get(call)))  # type: ignore[arg-type]
    return graph, fallbacks


def _node(op: str, operator: str, type: str, inputs: list[int], partition: int | None) -> dict[str, Any]:
    origin = {"operator": operator, "module": "", "source": ""}
    return origin | {"op": op, "detail": operator, "type": type, "inputs": inputs, "partition": partition}


def _variables(program: pte.StoredProgram, indices: Sequence[int]) -> Iterator[int]:
    for index in pte.with_members(program.values, indices):
        if isinstance(value := program.values[index], pte.TensorValue) and value.data is None:
            yield index


def _short(operator: str) -> str:
    return operator.rpartition("::")[2].partition(".")[0]


def _limit(call: pte.KernelCall, is_at_boundary: bool) -> str | None:
    """What a host kernel costs. None for one that is free, or that only converts an input or an output."""
    name = _short(call.operator)
    if is_size_call(call) or call.operator in (VIEW, pte.COPY) or (name in _CONVERSIONS and is_at_boundary):
        return None
    if not call.operator.startswith(("aten::", "dim_order_ops::")):
        return "it runs on the host, as a kernel from a library other than the portable one"
    if name in _OPTIMIZED:
        return "it runs on the host, and is slow unless the runtime is built with the optimized kernels"
    if any(part in name for part in _HEAVY):
        return "it is very slow: the host has only a portable kernel for it, which visits each cell in plain loops"
    return "it is slow: the host has only a portable kernel for it, which is written for clarity and not for speed"
