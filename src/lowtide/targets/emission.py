"""From placed graphs to a file's methods: payloads, calls of stock kernels, state and the manifest."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from lowtide.errors import naming_method
from lowtide.formats import pte
from lowtide.ir import Graph
from lowtide.ir.serialize import encode_graphs
from lowtide.ir.signature import Signature
from lowtide.quantize import Accuracy
from lowtide.runtime.delegate import CPU_BACKEND
from lowtide.runtime.manifest import write_manifest
from lowtide.targets.base import Payload
from lowtide.targets.describe import describe
from lowtide.targets.placement import Placement
from lowtide.targets.portable.kernels import call_kernels
from lowtide.targets.portable.plan import Plan
from lowtide.targets.portable.state import StateArena


class Placed(NamedTuple):
    placement: Placement
    signature: Signature
    accuracy: Accuracy | None


@dataclass(frozen=True)
class Emitted:
    methods: list[pte.StoredProgram]
    stand_ins: list[bytes | None]  # one for each delegate call


def emit_methods(methods: Mapping[str, Placed], precision: str) -> Emitted:
    """Compile each delegated partition, call stock kernels for the rest, and add the manifests."""
    payloads: list[Payload] = []
    for name, method in methods.items():
        with naming_method(name, methods):
            payloads += _payloads(method, len(payloads))
    payloads = _with_graphs_encoded(payloads)
    is_stock = all(payload.backend != CPU_BACKEND for payload in payloads)
    arena = StateArena([method.signature for method in methods.values()], is_stock)
    programs, remaining = [], iter(payloads)
    for name, (placement, signature, accuracy) in methods.items():
        own = [next(remaining) for part in placement.partitions if part.delegated]
        with naming_method(name, methods):
            program = _program(placement, signature, own, arena)
        report = describe(placement, signature, precision, own, program, accuracy)
        manifest = write_manifest(name, placement.graph, signature, report)
        programs.append(replace(program, name=name, named_data={**program.named_data, **manifest}))
    return Emitted(programs, [payload.stand_in for payload in payloads])


def _payloads(method: Placed, first_number: int) -> list[Payload]:
    target = method.placement.target
    graphs = [part.graph for part in method.placement.partitions if part.delegated]
    if not target.falls_back:  # its one call is the whole method
        graphs = [replace(graph, state_pairs=len(method.signature.written)) for graph in graphs]
    return [target.emit(graph, number) for number, graph in enumerate(graphs, first_number)] if target.emit else []


def _with_graphs_encoded(payloads: Sequence[Payload]) -> list[Payload]:
    encoded = iter(encode_graphs([payload.data for payload in payloads if isinstance(payload.data, Graph)]))
    return [replace(it, data=next(encoded)) if isinstance(it.data, Graph) else it for it in payloads]


def _program(
    placement: Placement, signature: Signature, payloads: Sequence[Payload], arena: StateArena
) -> pte.StoredProgram:
    plan, graph, remaining = Plan(), placement.graph, iter(payloads)
    for node in graph.inputs[: len(signature.input_names)]:
        plan.add_input(node)
    written = arena.enter(plan, graph, signature)
    for part in placement.partitions:
        if part.delegated:
            plan.delegate(next(remaining), part.reads, part.writes)
        else:
            plan.inline(part, call_kernels)
    count = len(signature.output_names)
    for update, slot in zip(graph.outputs[count:], written, strict=True):
        plan.copy(update, slot)
    return replace(plan.finish(graph.outputs[:count]), state_bytes=arena.size)
