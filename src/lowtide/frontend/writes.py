"""Which calls of an exported graph write in place, and whose memory they reach."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from lowtide.frontend.aten import describe

_LARGE = 1 << 16  # bytes


def is_write(call: fx.Node) -> bool:
    return isinstance(call.target, torch._ops.OpOverload) and call.target._schema.is_mutable


def shared_arguments(call: fx.Node, target: Any) -> list[Any]:
    """For each of the call's results, the argument that it is a view of, or None. Strides decide, so PyTorch is asked.

    Of several arguments that share one memory, a result belongs to the one at its own position.
    """
    sources = [source for source in _listed(call.args) if isinstance(source.meta["val"], torch.Tensor)]
    if not sources:
        return [None] * len(_listed_results(call.meta["val"]))
    args, kwargs = fx.map_arg((call.args, call.kwargs), lambda source: source.meta["val"])
    with sources[0].meta["val"].fake_mode:
        results = _listed_results(target(*args, **kwargs))

    def base(position: int, result: Any) -> fx.Node | None:
        candidates = sources[position : position + 1] + sources if isinstance(result, torch.Tensor) else []
        return next((source for source in candidates if torch._C._is_alias_of(source.meta["val"], result)), None)

    return [base(position, result) for position, result in enumerate(results)]


def _listed(arguments: Any) -> list[fx.Node]:
    nodes: list[fx.Node] = []
    fx.map_arg(arguments, nodes.append)
    return nodes


def _listed_results(results: Any) -> list[Any]:
    return list(results) if isinstance(results, list | tuple) else [results]


def held_tensors(exported: ExportedProgram) -> dict[str, Any]:
    """The parameters, buffers and constants, by name."""
    return {**exported.state_dict, **exported.constants}


def likely_written(exported: ExportedProgram) -> set[str]:
    """Every name of each held tensor that the graph seems to write.

    Only importing it tells for sure, since `reshape` may or may not copy.
    """
    signature, held = exported.graph_signature, held_tensors(exported)
    names = {spec.arg.name: spec.target for spec in signature.input_specs}
    written = {spec.target for spec in signature.output_specs}
    for call in filter(is_write, exported.graph.nodes):
        base = call.args[0] if call.args else None
        while isinstance(base, fx.Node) and isinstance(base.target, torch._ops.OpOverload):
            base = base.args[0] if describe(base.target).may_alias else None
        written.add(names.get(base.name) if isinstance(base, fx.Node) else None)
    tensors = {id(held[name]) for name in written if name in held}
    return {name for name, tensor in held.items() if id(tensor) in tensors}


def written_constants(exported: ExportedProgram) -> list[str]:
    """The tensors, other than parameters and buffers, that the model holds and writes into."""
    signature, held = exported.graph_signature, held_tensors(exported)
    buffers = {id(held[name]) for name in signature.buffers}
    return sorted(
        it for it in likely_written(exported) & {*signature.lifted_tensor_constants} if id(held[it]) not in buffers
    )


def large_weights(exported: ExportedProgram) -> list[torch.Tensor]:
    """The large parameters that the graph only reads. Copying them for a trial would double the model's memory."""
    written, held = likely_written(exported), held_tensors(exported)
    return [
        held[name] for name in exported.graph_signature.parameters if name not in written and held[name].nbytes > _LARGE
    ]
