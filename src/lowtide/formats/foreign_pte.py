"""Reading a `.pte` file that ExecuTorch's own compiler wrote. It has no checksum, and may use all of the format."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lowtide.errors import FormatError
from lowtide.formats import container, flat, pte
from lowtide.formats.pte import item_at, require
from lowtide.formats.pte_schema import DTYPES, IN_SEGMENT, PROGRAM
from lowtide.ir.memory import align

_UNKNOWN = np.dtype("V1")  # stands for a type of which Lowtide has no tensors


@dataclass(frozen=True)
class ForeignMethod:
    """`program` has one arena for all of the file's, and of the instructions only the calls.

    Its inputs and outputs may be numbers as well as tensors.
    """

    program: pte.StoredProgram
    orders: Mapping[int, tuple[int, ...]]  # of the axes in memory, for each tensor that is not row-major
    arena_bytes: int  # as the file states them, without the tensors that it leaves the caller to place
    is_plain: bool  # whether `program` is the whole method: no branch, loop, state, or unusual tensor
    has_external_weights: bool


def read_foreign_methods(file: memoryview) -> dict[str, ForeignMethod]:
    flatbuffer, rest = container.unpack_foreign(file)
    record = flat.read(PROGRAM, flatbuffer)
    require(not any(it["key"].startswith("lowtide.") for it in record["named_data"]), "its header has been changed")
    if (end := max((it["offset"] + it["size"] for it in record["segments"] if it["size"]), default=0)) > len(rest):
        raise FormatError(f"the file is truncated: its last {end - len(rest):,} bytes or more are missing")
    segments = [rest[it["offset"] : it["offset"] + it["size"]] for it in record["segments"]]
    if record["constants"] and record["constants"]["offsets"]:
        held = item_at(segments, record["constants"]["segment"])
        constants = [held[offset:] for offset in record["constants"]["offsets"]]
    else:
        constants = _inline(record["constant_buffer"])
    named = {entry["key"]: item_at(segments, entry["segment"]) for entry in record["named_data"]}
    payloads = {IN_SEGMENT: segments, 0: _inline(record["inline_payloads"])}
    require(record["plans"], "it has no method")
    return {plan["name"]: _method(plan, constants, payloads, named) for plan in record["plans"]}


def _inline(entries: Sequence[flat.Record]) -> list[memoryview]:
    return [entry["data"] or memoryview(b"") for entry in entries]


def _method(
    plan: flat.Record,
    constants: Sequence[memoryview],
    payloads: Mapping[int, Sequence[memoryview]],
    named: Mapping[str, memoryview],
) -> ForeignMethod:
    arenas = [max(size, 0) for size in plan["arenas"][1:]]  # the first entry is reserved
    *starts, end = itertools.accumulate((align(size, container.ALIGNMENT) for size in arenas), initial=0)
    values: list[pte.Value] = []
    tensors: dict[int, flat.Record] = {}
    for index, entry in enumerate(plan["values"]):
        require(entry["value"], "a value is empty")
        kind, record = entry["value"]
        if kind != "Tensor":
            values.append(pte.plain_value(kind, record))
            continue
        tensors[index], tensor = record, _tensor(record, constants)
        if place := record["allocation"]:
            offset = item_at(starts, place["arena"] - 1) + (place["offset_high"] << 32 | place["offset_low"])
            tensor = replace(tensor, offset=offset)
        elif tensor.data is None:
            tensor, end = replace(tensor, offset=end), align(end + tensor.nbytes, container.ALIGNMENT)
        values.append(tensor)
    instructions = [entry["call"] for chain in plan["chains"] for entry in chain["instructions"]]
    require(all(instructions), "an instruction is empty")
    calls = [
        pte.kernel_call(plan, call) if kind == "KernelCall" else _delegate_call(plan, call, payloads)
        for kind, call in instructions
        if kind in ("KernelCall", "DelegateCall")
    ]
    program = pte.StoredProgram(values, plan["inputs"], plan["outputs"], calls, end, named, plan["name"])
    for index in (*program.inputs, *program.outputs):
        item_at(values, index)
    pte.check_indices(program)
    orders = {at: it["dim_order"] for at, it in tensors.items() if list(it["dim_order"]) != sorted(it["dim_order"])}
    is_plain = (
        len(calls) == len(instructions)
        and not orders
        and all(it["scalar_type"] in DTYPES and not (it["constant"] and it["allocation"]) for it in tensors.values())
        and not any(isinstance(call, pte.KernelCall) and _writes_in_place(call) for call in calls)
    )
    return ForeignMethod(program, orders, sum(arenas), is_plain, any(map(_is_external, tensors.values())))


def _is_external(tensor: flat.Record) -> bool:
    return bool(tensor["extra"] and tensor["extra"]["is_external"])


def _writes_in_place(call: pte.KernelCall) -> bool:
    return call.operator.partition(".")[0].endswith("_")


def _tensor(record: flat.Record, constants: Sequence[memoryview]) -> pte.TensorValue:
    sizes, dtype = record["sizes"], DTYPES.get(record["scalar_type"], _UNKNOWN)
    pte.check_sizes(sizes)
    require(sorted(record["dim_order"]) == list(range(len(sizes))), "a tensor's order of axes is none")
    require(math.prod(max(size, 1) for size in sizes) <= pte.MAX_ARENA_BYTES, "a tensor is too large")
    tensor = pte.TensorValue(dtype, sizes, bool(record["dynamic"]))
    if not record["constant"] or record["allocation"] or _is_external(record):  # state may have values too
        return tensor
    data = item_at(constants, record["constant"])[: tensor.nbytes]
    require(len(data) == tensor.nbytes, "a constant is cut short")
    return replace(tensor, data=np.frombuffer(data, dtype).reshape(sizes))


def _delegate_call(
    plan: flat.Record, call: flat.Record, payloads: Mapping[int, Sequence[memoryview]]
) -> pte.DelegateCall:
    delegate = item_at(plan["delegates"], call["index"])
    require(delegate["payload"], "a delegate has no payload")
    payload = item_at(payloads.get(delegate["payload"]["location"], ()), delegate["payload"]["segment"])
    specs = {spec["key"]: bytes(spec["value"]) for spec in delegate["specs"]}
    return pte.DelegateCall(delegate["backend"], payload, specs, call["args"])
