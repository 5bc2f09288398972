"""PyTorch computes an operator on 16-bit floats in float32, and rounds once, at its end.

So does a single node. An importer that chains nodes would round between them, so it is given float32 operands.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch.utils import _pytree as pytree

from lowtide.frontend.counted import Counted
from lowtide.ir import Node, TensorType, build, ops
from lowtide.ir.graph import topological
from lowtide.ir.types import BFLOAT16, FLOAT16, FLOAT32

_EXACT_FUNCTIONS = ("abs", "neg", "sign", "floor", "ceil", "round", "trunc", "maximum", "minimum")


def is_narrow(value: Any) -> bool:
    return isinstance(value, Node | TensorType) and value.dtype in (FLOAT16, BFLOAT16)


def rounding_once(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The importer's results. They may be float32 where PyTorch's are 16-bit."""
    leaves, nesting = pytree.tree_flatten((args, kwargs))

    def call(convert: Callable[[Any], Any]) -> Any:
        args, kwargs = pytree.tree_unflatten(map(convert, leaves), nesting)
        return function(*args, **kwargs)

    has_narrow_operand = any(isinstance(leaf, Node) and is_narrow(leaf) for leaf in leaves)
    if has_narrow_operand and _rounds_midway(pytree.tree_leaves(call(_stand_in))):
        return call(_widened)
    return function(*args, **kwargs)


def _stand_in(value: Any) -> Any:
    """Steps on placeholders do not fold away, and lead back to no earlier operator."""
    is_hidden = isinstance(value, Node) and (is_narrow(value) or not value.is_constant)
    return build.placeholder("", value.type) if is_hidden else value


def _widened(value: Any) -> Any:
    if not is_narrow(value):
        return value
    return build.cast(value, FLOAT32) if isinstance(value, Node) else TensorType(value.shape, FLOAT32)


def _rounds_midway(results: Sequence[Node | Counted]) -> bool:
    inexact: set[Node] = set()
    for node in topological(it.padded if isinstance(it, Counted) else it for it in results):
        sources = inexact.intersection(node.inputs)
        computes = _computes(node)
        if computes and any(map(is_narrow, sources)):
            return True
        if node.type.is_float and (computes or sources):
            inexact.add(node)
    return False


def _computes(node: Node) -> bool:
    """A cast does not: PyTorch's type promotion rounds an operand too."""
    if not node.inputs or node.op.selects or isinstance(node.op, ops.Where | ops.Clamp | ops.Cast):
        return False
    return getattr(node.op, "function", None) not in _EXACT_FUNCTIONS
