"""The emitters, by operator. Each gives the TOSA for one node that is laid out, or raises `Inexpressible`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from lowtide.ir import Node, Quant, ops
from lowtide.targets.tosa.tensors import MAX_RANK, Inexpressible, Tensor

Emitter: TypeAlias = Callable[..., Tensor]
"""Called with the node, its op, and a tensor for each of its inputs."""

EMITTERS: dict[type[ops.Op], Emitter] = {}


def emits(*kinds: type[ops.Op]) -> Callable[[Emitter], Emitter]:
    def register(emitter: Emitter) -> Emitter:
        EMITTERS.update(dict.fromkeys(kinds, emitter))
        return emitter

    return register


def shape_of(node: Node) -> tuple[int, ...]:
    """A tensor with too many axes, or with none, which not every vendor's tool takes, is held as a vector."""
    return node.type.sizes if 0 < node.rank <= MAX_RANK else (math.prod(node.type.sizes),)


def quant_of(node: Node) -> Quant:
    if not node.quant:
        raise Inexpressible("an operator's tensors are all quantized or all float", "quantize the whole layer")
    if node.quant.axis is not None:
        raise Inexpressible("only weights have a scale for each channel", "quantize activations per tensor")
    return node.quant


def is_quantized(node: Node) -> bool:
    return any(x.quant for x in (node, *node.inputs))


def missing(node: Node, detail: Any = "") -> Inexpressible:
    kind = "quantized" if is_quantized(node) else node.inputs[0].dtype.name if node.inputs else node.dtype.name
    return Inexpressible(f"TOSA has no {kind} {detail or node.op.name}")
