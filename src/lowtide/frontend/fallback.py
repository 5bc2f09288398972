"""What becomes of an ATen operator that has no importer: a constant, a decomposition, or a foreign node."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._decomp import decomposition_table
from torch.utils import _pytree as pytree

from lowtide.errors import UnsupportedError
from lowtide.frontend.quiet import first_line
from lowtide.frontend.tensors import numpy_dtype, to_numpy, to_torch
from lowtide.ir import Node, TensorType, build, ops
from lowtide.ir.dims import Symbolic


def fold(target: Any, args: Any, kwargs: Any) -> Any:
    """The results as constants, computed by PyTorch, or None unless every argument is known."""
    if target.namespace not in ("aten", "prims"):
        return None
    leaves = pytree.tree_leaves((args, kwargs))
    if any(isinstance(leaf, Symbolic) or (isinstance(leaf, Node) and not leaf.is_constant) for leaf in leaves):
        return None
    args, kwargs = pytree.tree_map_only(Node, lambda node: to_torch(node.data), (args, kwargs))
    try:
        results = target(*args, **kwargs)
    except (RuntimeError, IndexError, ValueError) as error:  # tracing saw no values, so it did not meet this
        raise UnsupportedError(f"it fails on the model's constants: {first_line(error)}") from error
    return pytree.tree_map_only(torch.Tensor, lambda result: build.constant(to_numpy(result)), results)


def is_composite(target: Any) -> bool:
    """Whether PyTorch defines the operator by others, so that no runtime has a kernel for it."""
    return bool(target._can_decompose())


def decomposition_of(target: Any) -> Callable[..., Any] | None:
    return target.decompose if is_composite(target) else decomposition_table.get(target)


def decompose(call: fx.Node, target: Any) -> tuple[fx.GraphModule, list[fx.Node]] | None:
    """PyTorch's decomposition of one call, and the nodes that are its inputs."""
    from torch.fx.experimental.proxy_tensor import make_fx

    function = decomposition_of(target)
    if function is None:
        return None
    sources = call.all_input_nodes

    def on_values(*values: Any) -> Any:
        args, kwargs = fx.map_arg((call.args, call.kwargs), dict(zip(sources, values, strict=True)).__getitem__)
        return function(*args, **kwargs)

    try:
        traced = make_fx(on_values, tracing_mode="symbolic")(*(source.meta["val"] for source in sources))
    except Exception:  # A decomposition may decline its arguments with any error.
        return None
    return None if any(node.target is target for node in traced.graph.nodes) else (traced, sources)


def foreign(target: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Any:
    """A node for each of the operator's results."""
    inputs: list[Node] = []

    def encoded(value: Any) -> Any:
        match value:
            case Node():
                inputs.append(value)
                return ops.Operand(len(inputs) - 1)
            case list() | tuple():
                return tuple(map(encoded, value))
            case torch.dtype():
                return numpy_dtype(value)
            case torch.device() | torch.layout() | torch.memory_format():
                return None
            case bool() | int() | float() | str() | None:
                return value
        raise UnsupportedError("it takes a dynamic size" if isinstance(value, Symbolic) else f"it takes {value!r}")

    rest = [kwargs.get(argument.name, argument.default_value) for argument in target._schema.arguments[len(args) :]]
    arguments = encoded([*args, *rest])
    results = (result,) if isinstance(result, TensorType) else tuple(result) if isinstance(result, list) else ()
    if not results or not all(isinstance(type, TensorType) for type in results):
        raise UnsupportedError("its result is not a tensor")
    nodes = [Node(ops.Foreign(str(target), arguments, results, index), inputs) for index in range(len(results))]
    return nodes[0] if isinstance(result, TensorType) else nodes
