"""Gathering the report's data from the compiler's stages."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from lowtide.formats import pte
from lowtide.ir import Node, Origin
from lowtide.ir.control import Cond, all_nodes
from lowtide.ir.memory import plan_memory
from lowtide.ir.signature import Signature
from lowtide.ir.text import format_op, op_label
from lowtide.passes.lower import Refusal
from lowtide.passes.partition import Partition
from lowtide.quantize import Accuracy
from lowtide.quantize.accuracy import EXACT
from lowtide.report.schema import Data
from lowtide.targets.base import Payload, Target
from lowtide.targets.layer_figures import Layers, lifetimes
from lowtide.targets.placement import Placement


def _origin(origin: Origin) -> Data:
    return {"operator": origin.operator, "module": origin.module, "source": origin.source}


def _tensors(names: Sequence[str], nodes: Sequence[Node]) -> list[Data]:
    return [
        {
            "name": name,
            "type": str(node.type),
            "scale": float(node.quant.scale) if node.quant else None,
            "zero_point": int(node.quant.zero_point) if node.quant else None,
        }
        for name, node in zip(names, nodes, strict=False)  # the state comes last, and has no such name
    ]


def _accuracy(accuracy: Accuracy, signature: Signature) -> Data:
    outputs = {name: round(snr, 2) for name, snr in zip(signature.output_names, accuracy.snr, strict=True)}
    return {
        "snr_db": min(outputs.values(), default=EXACT),
        "outputs": outputs,
        "samples": accuracy.samples,
        "held_out": accuracy.is_held_out,
        "traced": accuracy.is_traced,
        "widened": [_origin(it.origin) | {"tensor": it.tensor, "dtype": it.dtype} for it in accuracy.widened],
    }


def _total_estimates(payloads: Sequence[Payload]) -> dict[str, int]:
    """Partitions run one after another, so they share their working memory and add up in all else."""
    totals: dict[str, int] = {}
    for payload in payloads:
        for key, value in payload.estimates.items():
            combine = max if "sram" in key or "scratch" in key else sum
            totals[key] = combine([totals.get(key, 0), int(value)])
    return totals


def _fallbacks(placement: Placement) -> Iterator[tuple[Node, Origin, Refusal]]:
    """One inside a branch is given with the node that holds it."""
    for node, refusal in placement.fallbacks.items():
        yield node, node.origin, refusal
        for body in node.op.bodies if isinstance(node.op, Cond) else ():
            yield from ((node, origin, why) for _, origin, why in _fallbacks(placement.branches[body]))


def _host_kernels(target: Target, program: pte.StoredProgram) -> dict[str, int]:
    if target.emit and not target.falls_back:  # it takes the whole graph, and updates its state itself
        return {}
    return dict(Counter(call.operator for call in program.calls if isinstance(call, pte.KernelCall)))


def describe(
    placement: Placement,
    signature: Signature,
    precision: str,
    all_payloads: Mapping[Partition, Payload],
    program: pte.StoredProgram,
    accuracy: Accuracy | None,
) -> Data:
    graph = placement.graph
    delegated = placement.delegate_calls
    payloads = [all_payloads[part] for part in delegated]
    numbers = {node: number for number, part in enumerate(delegated) for node in part.members}
    positions = {node: position for position, node in enumerate([*graph.inputs, *graph.operations])}
    lives = lifetimes(graph)
    layers = Layers(graph, len(signature.input_names), numbers, lives)
    layers.add_steps(step for payload in payloads for step in payload.steps)
    if accuracy:
        layers.add_errors(accuracy)
    return {
        "target": placement.target.name,
        "precision": precision,
        "accuracy": accuracy and _accuracy(accuracy, signature),
        "note": placement.target.note,
        "inputs": _tensors(signature.input_names, graph.inputs),
        "outputs": _tensors(signature.output_names, graph.outputs),
        "state": [
            {"name": it.name, "type": str(node.type), "bytes": it.initial.nbytes, "written": it.is_written}
            for it, node in zip(signature.state, graph.inputs[len(signature.input_names) :], strict=True)
        ],
        "partitions": [
            {
                "backend": payload.backend,
                "operations": len(part.members),
                "payload_bytes": payload.size + sum(array.nbytes for array in payload.named_data.values()),
                "estimates": _total_estimates([payload]),
            }
            for part, payload in zip(delegated, payloads, strict=True)
        ],
        "host_kernels": _host_kernels(placement.target, program),
        "fallbacks": [
            _origin(origin) | {"limit": refusal.limit, "remedy": refusal.remedy, "node": positions[node]}
            for node, origin, refusal in _fallbacks(placement)
        ],
        "rewrites": [
            _origin(rewrite.origin) | {"limit": rewrite.obstacle.limit, "rules": list(rewrite.rules)}
            for part in placement.with_branches()
            for rewrite in part.rewrites
        ],
        "memory": {
            "weight_bytes": sum(node.type.nbytes for node in set(all_nodes(graph)) if node.is_constant),
            "activation_bytes": plan_memory(list(lives.values()))[1],
            "arena_bytes": program.arena_bytes,
        },
        "estimates": _total_estimates(payloads),
        "graph": [
            _origin(node.origin)
            | {
                "op": op_label(node.op),
                "detail": format_op(node.op)[:200],
                "type": str(node.type),
                "inputs": [positions[source] for source in dict.fromkeys(node.inputs) if source in positions],
                "partition": numbers.get(node),
                "layer": layers.numbers.get(node),
            }
            for node in positions
        ],
        "layers": layers.rows,
    }
