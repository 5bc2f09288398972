"""An Ethos-U file's methods as graphs, in which each command stream is a call that firmware can make."""

from __future__ import annotations

from collections.abc import Mapping

from lowtide.errors import FormatError, LowtideError
from lowtide.formats import pte, vela
from lowtide.ir import Graph, Node, ops
from lowtide.ir.rewrite import transform
from lowtide.ir.signature import Signature
from lowtide.micro.plan.npu import Invocation, NpuResult
from lowtide.runtime.manifest import read_manifest
from lowtide.runtime.outline import DELEGATE, has_outline, read_outline

_BACKEND = "EthosUBackend"


def is_for_npu(programs: Mapping[str, pte.StoredProgram]) -> bool:
    return any(has_outline(it) or any(call.backend == _BACKEND for call in it.delegates) for it in programs.values())


def _invocation(program: pte.StoredProgram, node: Node, op: ops.Foreign) -> Invocation:
    match op.arguments:
        case (int(number), int(fast_bytes)) if 0 <= number < len(program.delegates) and fast_bytes >= 0:
            call = program.delegates[number]
        case _:
            raise FormatError("the file is damaged: its outline names a call that it lacks")
    stream = vela.read_stream(call.payload)
    if stream.commands[:4] != b"COP1":
        raise LowtideError("this program is for the Ethos-U's Linux driver: for firmware, compile it without --linux")
    stream.require_suits([it.type for it in node.inputs], list(map(program.tensor, call.args[len(node.inputs) :])))
    return Invocation(stream, fast_bytes, op.results)


def read_npu_method(program: pte.StoredProgram) -> tuple[Graph, Signature]:
    invocations: dict[object, Invocation] = {}

    def rebuild(node: Node, inputs: list[Node]) -> Node:
        if not (isinstance(op := node.op, ops.Foreign) and op.operator == DELEGATE):
            return node.with_inputs(inputs)
        if op.arguments not in invocations:
            invocations[op.arguments] = _invocation(program, node, op)
        return Node(NpuResult(invocations[op.arguments], op.index), inputs, node.quant)

    return transform(read_outline(program), rebuild), read_manifest(program).signature
