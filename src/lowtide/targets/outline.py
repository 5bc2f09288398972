"""Making the outline of an Ethos-U method, from which `lowtide export` builds firmware."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from lowtide.formats.container import Blob
from lowtide.ir import Graph, Node, ops
from lowtide.ir.control import throughout
from lowtide.ir.rewrite import rewrite
from lowtide.ir.signature import Signature
from lowtide.passes.decompose import conv3d_as_2d, expand_foreign, roi_align_by_lookups
from lowtide.passes.partition import Partition
from lowtide.runtime.outline import DELEGATE, write_outline
from lowtide.targets.base import Payload
from lowtide.targets.placement import Placement

_HOST_RULES = (expand_foreign, conv3d_as_2d, roi_align_by_lookups)  # for what a Cortex-M has no stage for


def outline_blobs(
    method: str, placement: Placement, signature: Signature, payloads: Mapping[Partition, Payload]
) -> dict[str, Blob]:
    """The named data that holds it. Other targets have none."""
    if not placement.target.name.startswith("ethos-u"):
        return {}
    made: dict[Node, Node] = {}
    for part in placement.partitions:
        if not part.delegated:
            for node in part.members:
                made[node] = node.with_inputs([made.get(source, source) for source in node.inputs])
            continue
        arguments = placement.delegate_calls.index(part), payloads[part].estimates["fast_scratch_bytes"]
        reads, results = [made.get(node, node) for node in part.reads], tuple(node.type.real for node in part.writes)
        for index, node in enumerate(part.writes):
            made[node] = Node(ops.Foreign(DELEGATE, arguments, results, index), reads, node.quant, node.origin)
    outputs = tuple(made.get(node, node) for node in placement.graph.outputs)
    graph = Graph(placement.graph.inputs, outputs, len(signature.written))
    return write_outline(method, throughout(graph, partial(rewrite, rules=_HOST_RULES)))
