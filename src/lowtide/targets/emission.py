"""From placed graphs to a file's methods: payloads, calls of stock kernels, state and the manifest."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from lowtide.errors import naming_method
from lowtide.formats import pte
from lowtide.ir import Graph, Node
from lowtide.ir.control import Cond
from lowtide.ir.serialize import encode_graphs
from lowtide.ir.signature import Signature
from lowtide.passes.partition import Partition
from lowtide.quantize import Accuracy
from lowtide.runtime.delegate import CPU_BACKEND
from lowtide.runtime.manifest import write_manifest
from lowtide.runtime.preprocessing import Preprocessing
from lowtide.targets.base import Payload
from lowtide.targets.describe import describe
from lowtide.targets.outline import outline_blobs
from lowtide.targets.placement import Placement, runs_on_stock_runtime
from lowtide.targets.portable.kernels import call_kernels
from lowtide.targets.portable.plan import Plan, Slot
from lowtide.targets.portable.state import StateArena
from lowtide.targets.portable.updates import put_in_place, suits, updated_in_place


class Placed(NamedTuple):
    placement: Placement
    signature: Signature
    accuracy: Accuracy | None
    preprocessing: Preprocessing | None = None


def emit_methods(methods: Mapping[str, Placed], precision: str) -> list[pte.StoredProgram]:
    """Compile each delegated partition, call stock kernels for the rest, and add the manifests."""
    payloads: dict[Partition, Payload] = {}
    for name, method in methods.items():
        with naming_method(name, methods):
            payloads |= _payloads(method, len(payloads))
    payloads = dict(zip(payloads, _with_graphs_encoded(list(payloads.values())), strict=True))
    is_stock = all(payload.backend != CPU_BACKEND for payload in payloads.values())
    arena = StateArena([method.signature for method in methods.values()], is_stock)
    programs = []
    for name, (placement, signature, accuracy, preprocessing) in methods.items():
        with naming_method(name, methods):
            program = _program(placement, signature, payloads, arena)
        report = describe(placement, signature, precision, payloads, program, accuracy)
        manifest = write_manifest(name, placement.graph, signature, report, preprocessing)
        manifest |= outline_blobs(name, placement, signature, payloads)
        programs.append(replace(program, name=name, named_data={**program.named_data, **manifest}))
    return programs


def _payloads(method: Placed, first_number: int) -> dict[Partition, Payload]:
    target, payloads = method.placement.target, {}
    pairs = 0 if target.falls_back else len(method.signature.written)  # then its one call is the whole method
    for number, part in enumerate(method.placement.delegate_calls, first_number):
        assert target.emit
        payloads[part] = target.emit(replace(part.graph, state_pairs=pairs), number)
    return payloads


def _with_graphs_encoded(payloads: Sequence[Payload]) -> list[Payload]:
    encoded = iter(encode_graphs([payload.data for payload in payloads if isinstance(payload.data, Graph)]))
    return [replace(it, data=next(encoded)) if isinstance(it.data, Graph) else it for it in payloads]


def _program(
    placement: Placement, signature: Signature, payloads: Mapping[Partition, Payload], arena: StateArena
) -> pte.StoredProgram:
    plan, graph = Plan(), placement.graph
    for node in graph.inputs[: len(signature.input_names)]:
        plan.add_input(node)
    written = arena.enter(plan, graph, signature)
    in_place = updated_in_place(graph, len(written)) if runs_on_stock_runtime(placement.target) else set()
    _Calls(plan, placement, payloads, in_place).add()
    count = len(signature.output_names)
    for update, slot in zip(graph.outputs[count:], written, strict=True):
        if plan.slot(update) != slot:
            plan.copy(update, slot)
    return replace(plan.finish(graph.outputs[:count]), state_bytes=arena.size)


@dataclass
class _Calls:
    """Adds a placement's calls to a plan that has its inputs."""

    plan: Plan
    placement: Placement
    payloads: Mapping[Partition, Payload]
    in_place: Collection[Node] = ()  # state inputs
    _branched: dict[Hashable, list[Slot]] = field(default_factory=dict)

    def add(self) -> None:
        for part in self.placement.partitions:
            if part.delegated:
                self.plan.delegate(self.payloads[part], part.reads, part.writes)
            else:
                self.plan.inline(part, self._on_host)

    def _on_host(self, plan: Plan, node: Node) -> Slot:
        if isinstance(node.op, Cond):
            if (key := (node.op.bodies, node.inputs)) not in self._branched:
                self._branched[key] = self._branch(node.op, *map(plan.slot, node.inputs))
            return self._branched[key][node.op.index]
        if node.inputs and node.inputs[0] in self.in_place and suits(node, node.inputs[0]):
            return put_in_place(plan, node)
        return call_kernels(plan, node)

    def _branch(self, op: Cond, flag: Slot, *operands: Slot) -> list[Slot]:
        plan = self.plan
        results = [plan.tensor(node.type) for node in op.bodies[0].outputs]
        for body, condition in zip(op.bodies, (flag, plan.call("logical_not.out", flag, out=flag.type)), strict=True):
            placement = self.placement.branches[body]
            plan.slots.update(zip(placement.graph.inputs, operands, strict=True))
            with plan.only_if(condition):
                _Calls(plan, placement, self.payloads).add()
                for output, result in zip(placement.graph.outputs, results, strict=True):
                    plan.assign(output, result)
        return results
