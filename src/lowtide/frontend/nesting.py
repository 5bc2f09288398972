"""PyTorch's descriptions of nested arguments and results, as a signature's trees."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from lowtide.errors import UnsupportedError
from lowtide.frontend.aten.complex_table import Complex
from lowtide.ir import Node
from lowtide.ir.signature import COMPLEX, TENSOR, Tree


def dictionary_keys(context: Any, count: int) -> list[str | int] | None:
    """The keys of a dictionary, or the fields of a dataclass, from what PyTorch records beside its items."""
    if isinstance(context, list) and len(context) == 2 and all(isinstance(names, list) for names in context):
        context = context[0]  # a dataclass lists the fields that are None apart
    if isinstance(context, list) and len(context) == count and all(isinstance(key, str | int) for key in context):
        return context
    return None


def tree_of(spec: Any, leaves: Iterator[Any]) -> Tree:
    if spec.is_leaf():
        leaf = next(leaves)
        if isinstance(leaf, Complex):
            return COMPLEX
        if isinstance(leaf, torch.Tensor | Node):
            return TENSOR
        if not isinstance(leaf, bool | int | float | str | None):
            raise UnsupportedError(f"the model takes or returns a {type(leaf).__name__}: use a tensor instead")
        return ["value", leaf]
    children = [tree_of(child, leaves) for child in spec.children()]
    keys = dictionary_keys(spec.context[1] if spec.type is defaultdict else spec.context, len(children))
    if keys is None:
        return ["list" if spec.type is list else "tuple", children]
    return ["dict", [[key, child] for key, child in zip(keys, children, strict=True)]]
