"""Which calls of an exported graph write in place, and whose memory they reach."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram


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


def written_constants(exported: ExportedProgram) -> list[str]:
    """The tensors, other than parameters and buffers, that the model holds and writes into."""
    constants = exported.graph_signature.inputs_to_lifted_tensor_constants
    written = (call.args[0] for call in exported.graph.nodes if is_write(call))
    return [constants[node.name] for node in written if isinstance(node, fx.Node) and node.name in constants]
